from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import TransformerConfig
from megatron_lite.kernels.backend import force_backend
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from megatron_lite.transformer import MoELayer
from megatron_lite.transformer.moe import logits as router_product
from tests import jobs
from tests.jobs import MOE, ZERO, layout

LOSSES = "--moe-aux-loss-coeff 1 --moe-z-loss-coeff 1"


def matches(*flags, world_size=None):
    return assert_matches_single_process(jobs.job(MOE, *flags), world_size) < 1e-9


def plain_moe(layer, x, config):
    """Every expert on every token, and the losses from their definitions."""
    logits = x @ layer.router.weight.t()
    scores = logits.sigmoid() if config.moe_router_score_function == "sigmoid" else logits.softmax(-1)
    topk = config.moe_router_topk
    bias = 0 if layer.router.expert_bias is None else layer.router.expert_bias
    chosen = F.one_hot((scores + bias).topk(topk).indices, 4).sum(-2)
    weights = scores * chosen
    if not config.moe_router_pre_softmax and topk > 1:
        weights = weights / weights.sum(-1, keepdim=True)
    first, second = layer.experts.linear_fc1, layer.experts.linear_fc2
    each = [
        F.linear(F.gelu(F.linear(x, first.weight[n], first.bias[n])), second.weight[n], second.bias[n])
        for n in range(4)
    ]
    output = (torch.stack(each, -1) * weights.unsqueeze(-2)).sum(-1) * (config.moe_router_topk_scaling_factor or 1)
    if shared := layer.shared_experts:
        output = (
            output
            + F.gelu(F.linear(x, shared.linear_fc1.weight, shared.linear_fc1.bias)) @ shared.linear_fc2.weight.t()
        )

    tokens = (0,) if config.moe_router_load_balancing_type == "seq_aux_loss" else (0, 1)
    shares = (scores / scores.sum(-1, keepdim=True)).mean(tokens)
    balancing = (4 / topk * (shares * chosen.double().mean(tokens)).sum(-1)).mean()
    return output, 0.7 * balancing + 0.3 * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"moe_router_pre_softmax": True, "moe_router_load_balancing_type": "aux_loss"},
        {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
        {"moe_shared_expert_intermediate_size": 6, "moe_router_topk_scaling_factor": 2.5},
        {"moe_router_score_function": "sigmoid", "moe_router_topk": 1},
    ],
    ids=["softmax after", "softmax before, per micro-batch", "sigmoid and bias", "shared and scaled", "one sigmoid"],
)
def test_the_layer_and_its_losses_match_their_definitions(settings):
    losses = {"moe_aux_loss_coeff": 0.7, "moe_z_loss_coeff": 0.3}
    config = TransformerConfig(
        1, 8, 2, num_moe_experts=4, params_dtype="float64", use_cpu_initialization=True, **losses, **settings
    )
    torch.manual_seed(0)
    layer = MoELayer(config)
    for tensor in layer.state_dict().values():
        tensor.normal_(std=0.4)
    x = torch.randn(7, 3, 8, dtype=torch.float64, requires_grad=True)
    leaves = [x, *(p for name, p in layer.named_parameters() if name != "shared_experts.linear_fc2.bias")]
    (output, _), (expected, loss) = layer(x), plain_moe(layer, x, config)
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-12)
    ours, theirs = (torch.autograd.grad(total, leaves) for total in (output.sin().sum(), expected.sin().sum() + loss))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11)


@pytest.mark.parametrize("ep", [1, 2, 4])
def test_expert_gradients_are_not_scaled_by_ep(ep):
    assert matches("--optimizer sgd --clip-grad 0", layout(ep=ep), world_size=4)


def test_the_router_keeps_the_main_losss_gradient_through_the_exchange():
    assert matches("--moe-aux-loss-coeff 0", layout(ep=2))
    job = jobs.job(MOE, "--moe-aux-loss-coeff 0", layout(ep=2))
    grads, _ = jobs.on_engines(job, lambda engine: engine.compute_gradients(jobs.batch()) and engine.gradients())
    assert grads["decoder.layers.0.mlp.router.weight"].abs().max() > 1e-4


@pytest.mark.parametrize("tp", [2, 4])
def test_experts_under_tp_without_ep_are_reduced(tp):
    assert matches("--no-disable-bias-linear", layout(tp=tp))


@pytest.mark.parametrize("parallel", [layout(tp=2, sp=True), layout(cp=2)], ids=["tp2+sp", "cp2"])
def test_router_losses_do_not_depend_on_the_layout(parallel):
    assert matches(LOSSES, parallel)


def test_router_losses_do_not_depend_on_the_micro_batch():
    def gradients(micro_batch):
        engine = Engine(jobs.job(MOE, LOSSES, f"--global-batch-size 8 --micro-batch-size {micro_batch}"))
        result = engine.compute_gradients(jobs.batch(size=8))
        return engine.gradients(), result.balancing_loss, result.z_loss

    for micro_batch in (1, 2):
        torch.testing.assert_close(gradients(micro_batch), gradients(8), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "recompute", ["", "--recompute-granularity full", "--recompute-activations --recompute-modules moe"]
)
def test_loads_count_each_token_once_and_move_the_bias(recompute):
    engine = Engine(jobs.job(MOE, "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.25", recompute))
    loads = engine.train_step(jobs.batch()).expert_loads
    assert [sum(load) for load in loads.values()] == [4 * 16 * 2] * 3
    for layer, load in loads.items():
        bias = engine.weights()[f"decoder.layers.{layer}.mlp.router.expert_bias"]
        assert bias.tolist() == [0.25 * ((n < 32) - (n > 32)) for n in load]


def test_ranks_whose_experts_get_no_token_keep_in_step():
    def force_one_expert(shard):
        if shard.name.endswith("expert_bias"):
            shard.tensor[2] = 100

    def train(engine):
        engine.state.edit_weights(force_one_expert)
        loads = [engine.train_step(jobs.batch(seed=step)).expert_loads[0] for step in range(2)]
        return loads, engine.weights()

    flags = "--moe-router-topk 1 --moe-router-pre-softmax --moe-router-enable-expert-bias --no-disable-bias-linear"
    (alone,), spread = (jobs.on_engines(jobs.job(MOE, flags, more), train) for more in ("", f"{layout(ep=4)} {ZERO}"))
    assert spread[0][0] == [[0, 0, 64, 0]] * 2
    torch.testing.assert_close(spread[0][1], alone[1], rtol=0, atol=1e-10)


def test_a_stage_with_no_moe_layer_keeps_in_step():
    flags = "--moe-layer-freq [0,1,1] --pipeline-split 1 2 --moe-router-enable-expert-bias"
    assert matches(flags, LOSSES, layout(pp=2, ep=2), ZERO)


@pytest.mark.parametrize(
    "flags",
    [
        f"--moe-router-pre-softmax --moe-router-load-balancing-type aux_loss --no-disable-bias-linear {layout(ep=2)}",
        "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5 "
        f"--num-experts 5 {layout(tp=2, sp=True)}",
    ],
    ids=["ep2", "etp2"],
)
def test_tritons_layers_match_torchs(flags):
    pytest.importorskip("triton")
    sizes = "--num-layers 1 --num-experts 10 --moe-router-topk 3 --micro-batch-size 2"
    job = jobs.job(MOE, LOSSES, sizes, flags, dtype="float32")

    def step(engine):
        result = engine.compute_gradients(jobs.batch(size=2 * engine.context.layout.dp, length=4))
        return engine.gradients(), result.balancing_loss, result.z_loss, result.expert_loads

    with force_backend("triton"):
        interpreted = jobs.on_engines(job, step)
    torch.testing.assert_close(interpreted[0], jobs.on_engines(job, step)[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_step_whose_logits_overflow_is_skipped(backend):
    if backend == "triton":
        pytest.importorskip("triton")

    def spoil(shard):
        if shard.name.endswith("router.weight"):
            shard.tensor[1:] = torch.inf

    engine = Engine(jobs.job(MOE, "--num-layers 1 --num-experts 5 --global-batch-size 1", dtype="float32"))
    engine.state.edit_weights(spoil)
    with force_backend(backend):
        result = engine.train_step(jobs.batch(size=1))
    assert result.skipped
    assert sum(result.expert_loads[0]) == 16 * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_routers_product_keeps_its_precision_with_16_bit_operands(dtype, device, monkeypatch):
    if device == "cpu" and dtype == torch.bfloat16:  # Take a GPU's way through backward.
        monkeypatch.setattr(router_product, "_splits_gradient", lambda x, weight: True)
    torch.manual_seed(0)
    x = torch.randn(32, 2, 64).to(device, dtype).requires_grad_()
    # The experts have much in common, and each token's gradients cancel: the worst case for a rounded gradient.
    weight = (torch.randn(16, 64) + 30).to(device, dtype).requires_grad_()
    grad = torch.randn(32, 2, 16, device=device)
    grad -= grad.mean(-1, keepdim=True)
    target = torch.zeros(16, 64, device=device)
    weight.grad_sink = SimpleNamespace(target=target, deferring=False, submit=lambda add: add(target))
    logits = router_product.router_logits(x, weight)
    logits.backward(grad)

    def error(actual, exact):
        return ((actual - exact).abs().max() / exact.abs().max()).item()

    assert error(logits, x.double() @ weight.double().t()) < 2**-19
    assert error(target, grad.double().flatten(0, 1).t() @ x.double().flatten(0, 1)) < 2**-16
    # Its own rounding to 16 bits, and no more.
    assert error(x.grad, grad.double() @ weight.double()) < torch.finfo(dtype).eps


def test_forced_balancing_loads_the_experts_evenly_and_still_trains_the_router():
    config = TransformerConfig(1, 8, 2, num_moe_experts=4, moe_router_force_load_balancing=True, params_dtype="float64")
    layer = MoELayer(config)
    x = torch.ones(500, 4, 8, dtype=torch.float64)  # Left to the router, all would go to the same two experts.
    weights, experts = layer.router(x, layer.frame_for(x))
    assert experts.flatten().bincount().tolist() == pytest.approx([1000] * 4, rel=0.1)

    # The weights are a softmax over the chosen two, whose slope is their product.
    (gradient,) = torch.autograd.grad(weights[..., 0].sum(), layer.router.weight)
    slopes = weights.prod(-1, keepdim=True) * (F.one_hot(experts[..., 0], 4) - F.one_hot(experts[..., 1], 4))
    torch.testing.assert_close(gradient, slopes.sum((0, 1)).unsqueeze(1).expand(4, 8), rtol=0, atol=1e-10)


def test_forced_balancing_does_not_depend_on_the_layout():
    assert matches(
        LOSSES, "--moe-router-force-load-balancing", layout(tp=2, cp=2, ep=2), "--recompute-granularity full"
    )
