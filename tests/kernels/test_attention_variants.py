"""Sinks, a soft cap and values of another width, on every path that attention takes."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.kernels import traceable
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.kernels.attention.blockwise import CpuFlashBlocks, MatmulBlocks
from megatron_lite.kernels.attention.decode import decode_attention
from megatron_lite.kernels.attention.dense import CpuDense
from megatron_lite.kernels.attention.flash import Flash
from megatron_lite.kernels.attention.function import KernelAttention
from megatron_lite.kernels.attention.padded_values import PaddedValues
from megatron_lite.kernels.attention.varlen import VarlenFlash
from megatron_lite.kernels.attention.zigzag import Zigzag
from megatron_lite.kernels.backend import force_backend
from megatron_lite.layout import context_spans
from megatron_lite.testing import run_ranks
from megatron_lite.transformer.context_parallel import KeyValueGather
from tests.kernels.test_attention import (
    SCALE,
    assert_equal,
    each_kind,
    examples,
    make_dropout,
    make_inputs,
    oracle,
    patterns,
    positions,
    saved_by,
    through,
)

HEADS, HEAD_SIZE = 4, 5


def make_leaves(pattern, batch=2, *, value_size=HEAD_SIZE, sinks=True, size=HEAD_SIZE, **placement):
    q, k, _ = make_inputs(pattern, batch, size=size, **placement)
    generator = torch.Generator().manual_seed(3)
    leaves = {"q": q, "k": k, "v": torch.randn(*k.shape[:3], value_size, generator=generator).to(q)}
    if sinks:
        leaves["sinks"] = 2 * torch.randn(HEADS, generator=generator).to(q)
    return leaves


def run(function, leaves, pattern, rows=slice(None), **options):
    """The output and each leaf's gradient. `rows` are the queries' among all of the sequence's."""
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    with torch.autograd.set_multithreading_enabled(False):
        out = function(**leaves, pattern=pattern, scale=SCALE, **options)
        grad = torch.randn(pattern.seq_length, *out.shape[1:], generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(out, list(leaves.values()), grad[rows][: len(out)].to(out))
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


value_sizes = st.sampled_from([HEAD_SIZE, 1, 3, 7])
softcaps = st.sampled_from([None, None, 0.8])


@settings(max_examples=150)
@given(
    patterns(), value_sizes, st.booleans(), softcaps, st.sampled_from(["fused", "fused", "unfused", "mask", "dropout"])
)
def test_every_mixture_matches_the_formula(problem, value_size, sinks, softcap, path):
    pattern, batch = problem
    leaves = make_leaves(pattern, batch, value_size=value_size, sinks=sinks)
    options = {"softcap": softcap}
    if path == "mask":
        shape = pattern.query_length, pattern.seq_length
        options["mask"] = torch.rand(shape, generator=torch.Generator().manual_seed(2)) < 0.3
    if path == "dropout":
        options["dropout"] = make_dropout(leaves["q"])
    actual = run(attention, leaves, pattern, fused=path != "unfused", **options)
    assert_equal(actual, run(oracle, leaves, pattern, **options))


@each_kind
def test_a_row_of_many_blocks_meets_its_sink_once(kind):
    pattern = examples(24)[kind]
    leaves = make_leaves(pattern)
    assert_equal(run(through(CpuFlashBlocks, tile=3, limit=5), leaves, pattern), run(oracle, leaves, pattern))
    leaves = make_leaves(pattern, value_size=3)
    options = {"softcap": 0.8, "dropout": make_dropout(leaves["q"])}
    actual = run(through(MatmulBlocks, tile=3, limit=5), leaves, pattern, **options)
    assert_equal(actual, run(oracle, leaves, pattern, **options))


def each_sequence(query_bounds, key_bounds, causal, options):
    """The variable-length kernel's sequences, whose diagonals end at their last keys."""
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = queries[1] - queries[0], keys[1] - keys[0]
        pattern = Pattern(columns, ((columns - rows, columns),), causal, options.get("window_size_left"))
        yield slice(*queries), slice(*keys), MatmulBlocks(pattern, options["scale"])


def varlen_forward(q, k, v, query_bounds, key_bounds, max_queries, max_keys, probability, causal, _, **options):
    """A model of FlashAttention, with its logsumexp as `[heads, tokens]`."""
    assert k.shape == v.shape
    results = [
        kernel.forward(q[rows, None], k[keys, None], v[keys, None])[1]
        for rows, keys, kernel in each_sequence(query_bounds, key_bounds, causal, options)
    ]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs)[:, 0], torch.cat(lses, dim=2)[0], torch.empty(2), torch.empty(()), None


def varlen_backward(grad, q, k, v, out, lse, query_bounds, key_bounds, *arguments, **options):
    results = [
        kernel.backward(
            grad[rows, None], q[rows, None], k[keys, None], v[keys, None], (out[rows, None], lse[None, :, rows])
        )
        for rows, keys, kernel in each_sequence(query_bounds, key_bounds, arguments[3], options)
    ]
    return [torch.cat(parts)[:, 0] for parts in zip(*results, strict=True)]


@each_kind
def test_the_packed_batch_takes_sinks_and_narrow_values(kind):
    def kernel(pattern, scale):
        return PaddedValues(VarlenFlash(pattern, scale, flash=Flash(varlen_forward, varlen_backward)))

    pattern = examples(24)[kind]
    leaves = make_leaves(pattern, value_size=3)
    assert_equal(run(through(kernel), leaves, pattern), run(oracle, leaves, pattern))


def assert_ranks_match_one(function, cp, leaves, fields, **options):
    length = len(leaves["q"])
    whole = run(oracle, leaves, Pattern(length, **fields), **options)

    def rank(group):
        pattern = Pattern(length, context_spans(length, cp, group.rank()), **fields)
        rows = positions(pattern)
        shards = {name: x if name == "sinks" else x[rows] for name, x in leaves.items()}
        return rows, run(function, shards, pattern, rows, expand=KeyValueGather(group), **options)

    results = run_ranks(rank, cp)
    if "sinks" in leaves:
        assert_equal(sum(actual.pop("sinks") for _, actual in results), whole.pop("sinks"))
    for rows, actual in results:
        assert_equal(actual, {name: x[rows] for name, x in whole.items()})


@settings(max_examples=60)
@given(st.integers(2, 3), st.sampled_from(["plain", "packed", "window"]), value_sizes, st.booleans(), softcaps)
def test_context_parallel_ranks_together_match_one(cp, kind, value_size, sinks, softcap):
    length = 6 * cp
    fields = {"plain": {}, "packed": {"documents": ((0, 2, length - 4, length),)}, "window": {"window": 4}}[kind]
    leaves = make_leaves(Pattern(length), 1 if kind == "packed" else 2, value_size=value_size, sinks=sinks)
    assert_ranks_match_one(attention, cp, leaves, fields, softcap=softcap)


class NarrowDense(CpuDense):
    """Takes narrower values as they are, as cuDNN does."""

    def forward(self, q, k, v, *, causal):
        out, lse, state = super().forward(q, k, torch.cat([v, k[..., v.shape[3] :]], dim=3), causal=causal)
        return out[..., : v.shape[3]].contiguous(), lse, state

    def backward(self, grad, q, k, v, out, **options):
        grad, wide, out = (torch.nn.functional.pad(x, (0, k.shape[3] - v.shape[3])) for x in (grad, v, out))
        grad_q, grad_k, grad_v = super().backward(grad, q, k, wide, out, **options)
        return grad_q, grad_k, grad_v[..., : v.shape[3]]


def test_zigzag_sends_narrow_values_unpadded_to_a_kernel_that_takes_them():
    def function(q, k, v, sinks, pattern, scale, expand):
        return KernelAttention.apply(q, k, v, Zigzag(NarrowDense(scale), expand), None, sinks).flatten(2)

    assert_ranks_match_one(function, 3, make_leaves(Pattern(12), value_size=3), {})


@pytest.mark.parametrize("value_size", [3, 7])
def test_the_traced_formula_takes_values_of_another_width(value_size):
    def function(q, k, v, pattern, scale):
        return traceable.attention(q, k, v, True, scale, None)

    leaves = make_leaves(Pattern(9), value_size=value_size, sinks=False)
    assert_equal(run(function, leaves, Pattern(9)), run(oracle, leaves, Pattern(9)))


@pytest.mark.parametrize("softcap", [None, 0.8])
@pytest.mark.parametrize("sinks", [False, True])
def test_a_decoding_step_is_the_last_row_of_attention(sinks, softcap):
    leaves = make_leaves(Pattern(9), value_size=3, sinks=sinks)
    expected = oracle(**leaves, pattern=Pattern(9), scale=SCALE, softcap=softcap)[-1:]
    q, k, v = (leaves.pop(name) for name in "qkv")
    cached = k.permute(1, 2, 0, 3), v.permute(1, 2, 0, 3)
    assert_equal(decode_attention(q[-1:], *cached, scale=SCALE, softcap=softcap, **leaves), expected)


@pytest.mark.parametrize("softcap", [None, 30.0])
@each_kind
def test_neither_scores_nor_padding_are_saved(kind, softcap):
    pattern = examples(64)[kind]
    q, k, v, sinks = make_leaves(pattern, value_size=3, device="meta").values()
    out, saved = saved_by(attention, (q, k, v), pattern, softcap=softcap, sinks=sinks)
    logsumexps = q.shape[:3].numel()
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in (q, k, v, sinks, out)) + logsumexps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (192, 128)])
@each_kind
def test_bf16_stays_near_float64(kind, size, value_size, device):
    pattern = examples(32 if device == "cpu" else 1024)[kind]
    leaves = make_leaves(pattern, size=size, value_size=value_size, dtype=torch.bfloat16, device=device)
    expected = run(oracle, {name: x.double() for name, x in leaves.items()}, pattern)
    for name, got in run(attention, leaves, pattern).items():
        assert got.dtype == torch.bfloat16
        assert (got - expected[name]).norm() <= 2 * torch.finfo(torch.bfloat16).eps * expected[name].norm(), name


@pytest.mark.parametrize(
    ("device", "dtype", "size"),
    [("cpu", torch.float32, 5), *(pytest.param("cuda", torch.bfloat16, n, marks=pytest.mark.gpu) for n in (64, 256))],
)
@pytest.mark.parametrize(
    "pattern",
    [Pattern(140, ((100, 140), (0, 30)), window=70, documents=((0, 9, 140),)), Pattern(70, causal=False)],
    ids=["causal", "bidirectional"],
)
def test_the_triton_kernel_with_a_cap_matches_the_formula(pattern, device, dtype, size):
    pytest.importorskip("triton")
    leaves = make_leaves(pattern, 1, size=size, value_size=size - 2, dtype=dtype, device=device)
    expected = run(oracle, {name: x.double() for name, x in leaves.items()}, pattern, softcap=0.8)
    with force_backend("triton"):
        actual = run(attention, leaves, pattern, softcap=0.8)
    bound = max(16 * torch.finfo(torch.float32).eps, 2 * torch.finfo(dtype).eps)
    for name, got in actual.items():
        assert (got - expected[name]).norm() <= bound * expected[name].norm(), name


def test_a_bad_cap_or_a_wrong_number_of_sinks_is_refused():
    q, k, v = make_inputs(Pattern(8))
    with pytest.raises(ValueError, match="softcap is 0"):
        attention(q, k, v, Pattern(8), scale=SCALE, softcap=0)
    with pytest.raises(ValueError, match="one sink for each head"):
        attention(q, k, v, Pattern(8), scale=SCALE, sinks=torch.zeros(2))
