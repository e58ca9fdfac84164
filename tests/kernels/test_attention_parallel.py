"""Attention under context parallelism, on strict ranks: its values, and what runs behind its collectives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.comm import FakeProcessGroup, Work
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.kernels.attention.merge import merge_
from megatron_lite.kernels.backend import force_backend
from megatron_lite.layout import context_spans
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.transformer.context_parallel import KeyValueGather
from tests import jobs
from tests.kernels.test_attention import SCALE, assert_equal, make_inputs, oracle, positions, saved_by


def with_gradients(function, inputs, grad, pattern, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    # Autograd's CUDA thread would run every rank's backward, one after the other.
    with torch.autograd.set_multithreading_enabled(False):
        out = function(*inputs, pattern, scale=SCALE, **options)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)


def on_ranks_and_whole(cp, inputs, fields, **options):
    """Each rank's output and gradients, beside its rows of those of one rank in float64."""
    q = inputs[0]
    length = len(q)
    grad = torch.randn(q.flatten(2).shape, generator=torch.Generator().manual_seed(1)).to(q)
    whole = with_gradients(oracle, [x.double() for x in inputs], grad.double(), Pattern(length, **fields))

    def rank(group):
        pattern = Pattern(length, context_spans(length, cp, group.rank()), **fields)
        rows = positions(pattern)
        # Strided views, as a layer without rotary embeddings has.
        shards = torch.cat(inputs, dim=2)[rows].split([x.shape[2] for x in inputs], dim=2)
        actual = with_gradients(attention, shards, grad[rows], pattern, expand=KeyValueGather(group), **options)
        return actual, tuple(x[rows] for x in whole)

    return run_ranks(rank, cp, device=q.device)


@settings(max_examples=60)
@given(st.data(), st.integers(2, 4), st.integers(1, 4), st.sampled_from(["plain", "packed", "any"]))
def test_ranks_together_match_one_rank(data, cp, run, kind):
    length = 2 * cp * run
    batch = 1 if kind == "packed" else data.draw(st.integers(1, 3))
    cuts = st.lists(st.integers(0, length), min_size=1, max_size=4).map(lambda inner: (0, *sorted(inner), length))
    fields = {}
    if kind == "packed":
        fields["documents"] = (data.draw(cuts),)
    if kind == "any":
        fields["causal"] = data.draw(st.booleans())
        fields["window"] = data.draw(st.none() | st.integers(0, length)) if fields["causal"] else None
        fields["documents"] = data.draw(st.none() | st.tuples(*[cuts] * batch))
    inputs = make_inputs(Pattern(length), batch, data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3)))
    for actual, expected in on_ranks_and_whole(cp, inputs, fields):
        assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("device", "backend", "run"),
    [("cpu", "auto", 8)]
    + [pytest.param("cuda", name, run, marks=pytest.mark.gpu) for name in ("auto", "flash") for run in (137, 256)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["one sample", "two samples", "packed"])
def test_16_bit_ranks_stay_near_float64(kind, dtype, device, backend, run):
    length = 6 * run
    fields = {"documents": ((0, run + 1, 4 * run + 3, length),)} if kind == "packed" else {}
    inputs = make_inputs(Pattern(length), 2 if kind == "two samples" else 1, size=64, dtype=dtype, device=device)
    for actual, expected in on_ranks_and_whole(3, inputs, fields, backend=backend):
        for got, want in zip(actual, expected, strict=True):
            assert got.dtype == dtype
            assert (got - want).norm() <= 2 * torch.finfo(dtype).eps * want.norm()


@pytest.mark.parametrize("packed", [False, True])
def test_an_engine_without_dropout_matches_one_process(packed):
    """With attention dropout, which is the default, a CPU stores the scores and hides no traffic."""
    flags = (
        f"--micro-batch-size 1 {jobs.PACKED}" if packed else "--micro-batch-size 2 --recompute-granularity selective"
    )
    job = jobs.job(jobs.LLAMA, jobs.NO_DROPOUT, "--num-layers 1", flags, jobs.layout(tp=2, cp=2, sp=True))
    assert assert_matches_single_process(job) < 1e-9


class Timeline(TorchDispatchMode):
    """The attention kernels that run, and each collective's start and wait."""

    def __init__(self, rank, size):
        super().__init__()
        self.events = []
        self.group = FakeProcessGroup(rank, size)
        self.group.launch = self.launch

    def launch(self, call):
        self.events.append(call.op)
        return Work(lambda: self.events.append("wait"))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "attention" in function.__name__:
            self.events.append("kernel")
        return function(*args, **(kwargs or {}))


def timeline_of(cp, rank, documents=None):
    pattern = Pattern(64, context_spans(64, cp, rank), documents=documents)
    inputs = [x[: 64 // cp] for x in make_inputs(Pattern(64), batch=1, device="meta")]
    with Timeline(rank, cp) as timeline:
        with_gradients(attention, inputs, inputs[0].flatten(2), pattern, expand=KeyValueGather(timeline.group))
    return " ".join(timeline.events)


@pytest.mark.parametrize(("cp", "rank", "remote"), [(2, 0, 1), (2, 1, 1), (4, 1, 2), (16, 0, 1), (16, 9, 2)])
def test_each_collective_runs_behind_a_kernel_and_more_ranks_add_no_calls(cp, rank, remote):
    gather_then_remote = "all_gather kernel wait " + "kernel " * remote
    assert timeline_of(cp, rank) == 2 * gather_then_remote + "reduce_scatter kernel wait"


@pytest.mark.parametrize("rank", range(4))
def test_packed_documents_hide_each_collective_too(rank):
    events = timeline_of(4, rank, documents=((0, 5, 41, 64),))
    assert events.count("all_gather kernel") == 2
    assert events.count("reduce_scatter kernel") == 1
    assert events.count("wait") == 3


@pytest.mark.parametrize("documents", [None, ((0, 5, 41, 64),)])
def test_saved_bytes_fall_in_proportion_to_the_ranks(documents):
    def saved_bytes(cp):
        pattern = Pattern(64, context_spans(64, cp, cp // 2), documents=documents)
        inputs = [x[: 64 // cp].clone() for x in make_inputs(Pattern(64), batch=1, device="meta")]
        expand = KeyValueGather(FakeProcessGroup(cp // 2, cp)) if cp > 1 else None
        return sum(x.untyped_storage().nbytes() for x in saved_by(attention, inputs, pattern, expand=expand)[1])

    assert saved_bytes(1) == 2 * saved_bytes(2) == 8 * saved_bytes(8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("length", "size"), [(1, 3), (70, 72)])
def test_a_merge_weighs_each_part_by_its_logsumexp(length, size, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    generator = torch.Generator().manual_seed(0)
    out, part = torch.randn(2, length + 2, 3, size, generator=generator).to(device)
    # Wide enough that an exponential of one would overflow.
    lse, part_lse = 60 * torch.randn(2, 3, length + 2, generator=generator).to(device)
    part_lse[0] = lse[0] + 1
    both = torch.stack([lse, part_lse]).double()
    expected_out = (both.softmax(0).mT.unsqueeze(3) * torch.stack([out, part])).sum(0).float()
    expected_lse = both.logsumexp(0).float()
    expected_out[:2], expected_lse[:, :2] = out[:2], lse[:, :2]
    with force_backend(backend):
        merge_(out[2:], lse[:, 2:], part[2:], part_lse.t().contiguous().t()[:, 2:])
    torch.testing.assert_close((out, lse), (expected_out, expected_lse))
