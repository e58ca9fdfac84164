import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite.errors import ConfigError
from megatron_lite.planner import (
    apply_plan,
    enumerate_shardings,
    load_hardware,
    plan_module,
    propagate_shardings,
    trace_module,
)
from megatron_lite.testing import run_ranks


class FeedForward(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x)))).unsqueeze(1).reshape(len(x), 2, -1)


class Decoder(nn.Module):
    """A tied table, fused heads, a broadcast, a running mean, and operators with no rule."""

    def __init__(self):
        super().__init__()
        self.table, self.qkv, self.out = nn.Embedding(12, 8, padding_idx=7), nn.Linear(8, 24), nn.Linear(8, 8)
        self.position, self.mix = nn.Parameter(torch.randn(1, 6, 8)), nn.Parameter(torch.randn(8, 8))
        self.norm, self.batch_norm, self.conv = nn.RMSNorm(8), nn.BatchNorm1d(6), nn.Conv1d(6, 6, 1)

    def forward(self, ids):
        x = self.table(ids) + self.position
        q, k, v = (part.view(len(x), 6, 4, 2).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = self.conv(self.batch_norm(x)).logcumsumexp(-1).flip(0) @ self.mix
        return {"logits": F.linear(x.softmax(-1), self.table.weight), "mean": x.mean((1, 2))}


def loss_of(outputs):
    tensors = outputs.values() if isinstance(outputs, dict) else [outputs]
    return sum((tensor * torch.linspace(-1, 2, tensor.numel()).view_as(tensor)).sin().sum() for tensor in tensors)


def assert_runs_like_the_module(module, x, plan):
    def rank(_):
        sharded = apply_plan(module, plan)
        outputs = sharded(x)
        loss_of(outputs).backward()
        elements = sum(parameter.numel() for parameter in sharded.parameters())
        return outputs, sharded.whole_state_dict(gradients=True), sharded.whole_state_dict(), elements

    results = run_ranks(rank, torch.Size(plan.mesh).numel())
    module.zero_grad()
    outputs = module(x)
    loss_of(outputs).backward()
    expected = outputs, {name: p.grad for name, p in module.named_parameters()}, dict(module.state_dict())
    for result in results:
        torch.testing.assert_close(result[:3], expected, rtol=1e-9, atol=1e-9)
    return [result[3] for result in results]


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_search_finds_column_then_row_and_its_gradients_are_the_modules(ranks):
    module, x = FeedForward().double(), torch.randn(4, 1024, dtype=torch.float64)
    plan = plan_module(module, x, ranks)
    assert (plan.mesh, plan.pipelined) == ((ranks,), False)
    assert (plan.mappings["up.weight"], plan.mappings["down.weight"]) == ((0, -1), (-1, 0))
    assert max(assert_runs_like_the_module(module, x, plan)) < 8.5e6 / ranks


def test_a_large_batch_of_a_small_module_is_split_by_samples():
    with torch.device("meta"):
        plan = plan_module(FeedForward(64), torch.empty(1 << 20, 64), 4)
    assert plan.mappings["up.weight"] == (-1, -1)
    assert plan.mappings["gelu"][0] == 0


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    module, ids = Decoder().double(), torch.randint(12, (4, 6))
    with pytest.warns(UserWarning, match=r"replicated: .*batch_norm.*aten\.flip"):
        return module, ids, plan_module(module, ids, (2, 2), pipelined=False)


def test_the_batch_default_is_taken_only_where_it_is_right(decoder):
    bases = {op.kind: op.basis for op in decoder[2].graph.operators}
    assert (bases["logcumsumexp"], bases["flip"], bases["linear"]) == ("batch", "none", "rule")
    assert "no rule: replicated" in str(decoder[2])


@pytest.mark.parametrize("seed", range(12))
def test_any_enumerated_sharding_of_each_operator_gives_the_modules_gradients(decoder, seed):
    module, ids, plan = decoder
    chance, pipelined = random.Random(seed), seed % 2 == 1
    mesh = (3, 2) if pipelined else (2, 2)
    options, shardings = enumerate_shardings(plan.graph, mesh, pipelined), {}
    for index, (name, some) in enumerate(options.items()):
        stage = index * mesh[0] // len(options) if pipelined else 0
        shardings[name] = chance.choice([option for option in some if option.stage == stage])
    assert_runs_like_the_module(module, ids, replace(plan, mesh=mesh, pipelined=pipelined, shardings=shardings))


def test_a_pipeline_of_micro_batches_wins_on_a_slow_network_and_is_right():
    module, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).double(), torch.randn(8, 512).double()
    slow = replace(load_hardware("h100-sxm"), intra_node_latency_us=2000, memory_gib=0.05)
    plan = plan_module(module, x, 2, slow, microbatches=2)
    assert plan.pipelined
    assert assert_runs_like_the_module(module, x, plan) == [4 * 513 * 512] * 2


def test_one_annotation_spreads_to_a_fixed_point():
    graph, mappings = trace_module(FeedForward(8), torch.randn(4, 8)), {"up.weight": (1, -1), "x": (0, -1)}
    assert propagate_shardings(graph, (2, 2), mappings)
    assert (mappings["gelu"], mappings["up.bias"], mappings["down.weight"]) == ((0, 1), (1,), (-1, 1))
    assert (mappings["norm.weight"], mappings[graph.results[0]]) == ((-1,), (0, -1, -1))
    assert not propagate_shardings(graph, (2, 2), mappings)
    with pytest.raises(ConfigError, match="no dims mapping of x"):
        propagate_shardings(graph, (3,), {"x": (0, -1)})


def test_dropout_is_alike_on_copies_and_differs_between_shards():
    module, x = nn.Dropout(0.5), torch.ones(2, 256)
    for mapping in ((-1, -1), (0, -1)):
        plan = plan_module(module, x, (2,), fixed={"input": mapping})
        first, second = run_ranks(lambda world, p=plan: torch.manual_seed(world.rank()) and apply_plan(module, p)(x), 2)
        assert torch.equal(first, second)
        assert not torch.equal(first[0], first[1])


def test_other_shapes_and_untraceable_modules_are_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(ConfigError, match="cannot trace Branching"):
        plan_module(Branching(), torch.ones(2), 2)
    module = FeedForward(8)
    with pytest.raises(ConfigError, match=r"shapes \[\[4, 8\]\]"):
        apply_plan(module, plan_module(module, torch.ones(4, 8), 1))(torch.ones(2, 8))


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in (parts or {"linear": nn.Linear(8, 8)}).items():
            self.add_module(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def scaled_without_grad(self, x):
    with torch.no_grad():
        scale = self.linear(x).abs().amax(1, keepdim=True)
    return self.linear(x) / scale


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: -grad)


def tied():
    module = Calls(lambda self, x: self.plan(self.first(x)), first=nn.Linear(8, 8), plan=nn.Linear(8, 8))
    module.plan.weight = module.first.weight
    module.first.register_buffer("shared", torch.ones(8))
    module.plan.register_buffer("shared", module.first.shared)
    module.register_buffer("unsaved", torch.ones(8), persistent=False)
    return module


def images():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.Conv2d(4, 4, 1),
        nn.MaxPool2d(2),
    )


@pytest.mark.filterwarnings("ignore:These operators")
@pytest.mark.parametrize("make", [lambda: Calls(scaled_without_grad), tied, images])
def test_no_grad_blocks_ties_and_convolutions_survive_any_sharding(make):
    module, x = make().double(), torch.randn(4, 8, dtype=torch.float64)
    plan = plan_module(module, x, (2,), pipelined=False)
    for chance in map(random.Random, range(6)):
        shardings = {name: chance.choice(some) for name, some in enumerate_shardings(plan.graph, (2,)).items()}
        assert_runs_like_the_module(module, x, replace(plan, shardings=shardings))


def test_an_example_given_twice_is_two_inputs():
    module, (x, y) = Calls(lambda self, x, y: self.linear(x) - y), torch.randn(2, 4, 8)
    torch.testing.assert_close(apply_plan(module, plan_module(module, (x, x), 1))(x, y), module(x, y))


@pytest.mark.parametrize(("mesh", "pipelined"), [((4,), False), ((2, 2), True)])
def test_clipping_goes_by_the_whole_modules_norm(mesh, pipelined):
    module, x = FeedForward().double(), torch.randn(4, 1024, dtype=torch.float64)
    plan = plan_module(module, x, mesh, pipelined=pipelined)

    def rank(_):
        sharded = apply_plan(module, plan)
        loss_of(sharded(x)).backward()
        return sharded.clip_grad_norm_(0.1), sharded.whole_state_dict(gradients=True)

    loss_of(module(x)).backward()
    expected = nn.utils.clip_grad_norm_(module.parameters(), 0.1), {n: p.grad for n, p in module.named_parameters()}
    torch.testing.assert_close(run_ranks(rank, 4), [expected] * 4, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("module", "microbatches", "message"),
    [
        (Calls(lambda self, x: Reversal.apply(self.linear(x))), 1, "autograd.Function Reversal"),
        (Calls(lambda self, x: self.linear(x) * x.sum().item()), 1, "item"),
        (Calls(lambda self, x: self.linear(x).t()), 2, "cannot be joined"),
        (nn.BatchNorm1d(8), 2, "mixes the samples"),
    ],
)
def test_what_a_plan_would_compute_wrongly_is_refused(module, microbatches, message):
    with pytest.raises(ConfigError, match=message):
        plan_module(module, torch.randn(4, 8), 2, microbatches=microbatches)


def test_a_plan_holds_for_its_own_module_and_mode():
    x, modal = torch.randn(4, 8), Calls(lambda self, x: self.linear(x) * (1 + self.training))
    plan = plan_module(modal, x, 1)
    with pytest.raises(ConfigError, match="mode"):
        apply_plan(modal.eval(), plan)(x)
    with pytest.raises(ConfigError, match=r"linear\.weight is not as it was planned"):
        apply_plan(modal.requires_grad_(False), plan)
    plain = nn.Linear(8, 8)
    plan = plan_module(plain, x, 1)
    torch.testing.assert_close(apply_plan(plain, plan).eval()(x), plain(x))
    with pytest.raises(ConfigError, match="meta device"):
        apply_plan(plain.to("meta"), plan)
