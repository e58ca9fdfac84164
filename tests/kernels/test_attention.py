import math
from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import TransformerConfig
from megatron_lite.kernels.attention import Pattern, attention, dropout_is_hashed
from megatron_lite.kernels.attention.blockwise import CpuFlashBlocks, MatmulBlocks
from megatron_lite.kernels.attention.function import KernelAttention
from megatron_lite.layout.sequence import context_spans
from megatron_lite.rng import Dropout

SCALE = 0.37


def positions(pattern):
    return [p for start, stop in pattern.spans or [(0, pattern.seq_length)] for p in range(start, stop)]


def visible(pattern, batch):
    """The pattern's definition, token by token, as [b, 1, s_q, s_k]."""
    keys = torch.arange(pattern.seq_length)
    queries = torch.tensor(positions(pattern))
    distance = queries[:, None] - keys
    seen = torch.ones(batch, 1, *distance.shape, dtype=torch.bool)
    if pattern.causal:
        seen &= distance >= 0
    if pattern.window is not None:
        seen &= distance <= pattern.window
    for sample, bounds in enumerate(pattern.documents or ()):
        document = torch.tensor([bisect_right(bounds, p) for p in range(pattern.seq_length)])
        seen[sample] &= document[queries, None] == document
    return seen


def oracle(q, k, v, pattern, *, scale, mask=None, dropout=None, softcap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(mask, -10000)
    scores = scores.masked_fill(~visible(pattern, q.shape[1]).to(q.device), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(-1)[..., : len(k)]
    if dropout is not None:
        weights = weights * dropout.keep(pattern.seq_length) / (1 - dropout.probability)
    return torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2)


def make_inputs(pattern, batch=2, kv_heads=2, group=2, size=3, dtype=torch.float64, device="cpu"):
    """Strided views, like the parts of a fused projection's output."""
    generator = torch.Generator().manual_seed(0)
    heads = [kv_heads * group, kv_heads, kv_heads]
    fused = torch.randn(pattern.seq_length, batch, sum(heads), size, generator=generator).to(device, dtype)
    q, k, v = fused.split(heads, dim=2)
    return q[: len(positions(pattern))], k, v


def make_dropout(q, key=7):
    length, batch, heads, _ = q.shape
    return Dropout(0.3, key, torch.arange(batch * heads * length, device=q.device).view(batch, heads, length))


def run(function, inputs, pattern, **options):
    """The output and the three gradients."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs, pattern, scale=SCALE, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def saved_by(function, inputs, pattern, **options):
    """The output, and the tensors that backward needs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        out = function(*(x.detach().requires_grad_() for x in inputs), pattern, scale=SCALE, **options)
    return out, saved


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def assert_near_oracle(function, inputs, pattern, **options):
    """Within a few roundings of the inputs' dtype, measured over each whole tensor."""
    expected = run(oracle, [x.double() for x in inputs], pattern)
    bound = max(16 * torch.finfo(torch.float32).eps, 2 * torch.finfo(inputs[0].dtype).eps)
    for got, want in zip(run(function, inputs, pattern, **options), expected, strict=True):
        assert got.dtype == inputs[0].dtype
        assert (got - want).norm() <= bound * want.norm()


def through(kernel, **settings):
    """`attention`, forced onto one kernel."""

    def function(q, k, v, pattern, *, scale, expand=None, sinks=None, **options):
        return KernelAttention.apply(q, k, v, kernel(pattern, scale, **settings, **options), expand, sinks).flatten(2)

    return function


def unfused(*arguments, **options):
    return attention(*arguments, fused=False, **options)


@st.composite
def patterns(draw):
    """A pattern and its batch size."""
    length, batch = draw(st.integers(1, 24)), draw(st.integers(1, 3))
    cuts = st.lists(st.integers(0, length), max_size=4).map(lambda inner: (0, *sorted(inner), length))
    spans = None
    if draw(st.booleans()):
        runs = draw(st.permutations([run for run in pairwise(draw(cuts)) if run[0] < run[1]]))
        spans = tuple(runs[: draw(st.integers(1, 3))])
    causal = draw(st.sampled_from([True, True, True, False]))
    window = draw(st.none() | st.integers(0, length) | st.integers(0, length // 2)) if causal else None
    documents = draw(st.none() | st.tuples(*[cuts] * batch) | cuts.map(lambda bounds: (bounds,) * batch))
    return Pattern(length, spans, causal, window, documents), batch


@st.composite
def problems(draw):
    pattern, batch = draw(patterns())
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    return pattern, make_inputs(pattern, batch, kv_heads, group, size=draw(st.sampled_from([1, 3, 8])))


def examples(length):
    """One pattern of each kind, for a batch of two."""
    spans = context_spans(length, 2, 1)
    documents = ((0, length // 3, length), (0, 1, length // 2 + 1, length))
    return {
        "plain": Pattern(length),
        "bidirectional": Pattern(length, causal=False),
        "spans": Pattern(length, spans),
        "documents": Pattern(length, documents=documents),
        "narrow window": Pattern(length, window=5),
        "wide window": Pattern(length, window=length // 2),
        "everything": Pattern(length, spans, window=length // 4, documents=documents),
    }


each_kind = pytest.mark.parametrize("kind", examples(32))


# Values and gradients


@pytest.mark.parametrize("function", [attention, unfused])
@settings(max_examples=100)
@given(problems())
def test_outputs_and_gradients_match_a_dense_mask(function, problem):
    pattern, inputs = problem
    assert_equal(run(function, inputs, pattern), run(oracle, inputs, pattern))


@pytest.mark.parametrize("kernel", [CpuFlashBlocks, MatmulBlocks])
@settings(max_examples=80)
@given(problems(), st.integers(1, 5), st.none() | st.integers(2, 7))
def test_the_block_size_changes_nothing(kernel, problem, tile, limit):
    pattern, inputs = problem
    actual = run(through(kernel, tile=tile, limit=limit), inputs, pattern)
    assert_equal(actual, run(oracle, inputs, pattern))


@each_kind
def test_sequences_longer_than_the_kernels_own_tiles_match(kind):
    pattern = examples(1100)[kind]
    inputs = make_inputs(pattern, kv_heads=1, group=1)
    assert_equal(run(attention, inputs, pattern), run(oracle, inputs, pattern))


@pytest.mark.parametrize("function", [attention, unfused, through(MatmulBlocks, tile=4, limit=8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@each_kind
def test_narrow_dtypes_stay_near_float64(kind, dtype, function):
    pattern = examples(32)[kind]
    assert_near_oracle(function, make_inputs(pattern, size=8, dtype=dtype), pattern)


@each_kind
def test_a_strided_last_dimension_and_a_broadcast_gradient_are_accepted(kind):
    pattern = examples(16)[kind]
    inputs = [x[..., ::2].requires_grad_() for x in make_inputs(pattern, size=6)]
    actual, expected = (
        torch.autograd.grad(function(*inputs, pattern, scale=SCALE).sum(), inputs) for function in (attention, oracle)
    )
    assert_equal(actual, expected)


@pytest.mark.parametrize("function", [attention, unfused, through(MatmulBlocks)])
@pytest.mark.parametrize("spans", [None, context_spans(16, 2, 0), context_spans(16, 2, 1)])
@pytest.mark.parametrize("window", [None, 3])
def test_editing_one_document_leaves_the_next_unchanged(function, spans, window):
    pattern = Pattern(16, spans, window=window, documents=((0, 6, 16),) * 2)
    q, k, v = make_inputs(pattern)
    first = torch.tensor(positions(pattern)) < 6
    before = function(q, k, v, pattern, scale=SCALE)
    q[first] += 1
    k[:6] *= 100
    v[:6] += 100
    after = function(q, k, v, pattern, scale=SCALE)
    assert torch.equal(after[~first], before[~first])
    assert not torch.equal(after[first], before[first])


# Masks and dropout


@settings(max_examples=60)
@given(problems(), st.lists(st.booleans(), min_size=4, max_size=4), st.sampled_from([0.3, 1.0]), st.booleans())
def test_a_mask_applies_on_top_of_the_pattern(problem, broadcast, hidden_share, with_dropout):
    pattern, inputs = problem
    length, batch, heads, _ = inputs[0].shape
    shape = [1 if one else n for one, n in zip(broadcast, (batch, heads, length, pattern.seq_length), strict=True)]
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(2)) < hidden_share
    options = {"mask": mask, "dropout": make_dropout(inputs[0]) if with_dropout else None}
    assert_equal(run(attention, inputs, pattern, **options), run(oracle, inputs, pattern, **options))


def test_a_mask_that_hides_everything_gives_uniform_attention_and_no_score_gradient():
    pattern = Pattern(5, causal=False)
    inputs = make_inputs(pattern, group=1)
    out, grad_q, grad_k, _ = run(attention, inputs, pattern, mask=torch.ones(5, 5, dtype=torch.bool))
    assert_equal(out, inputs[2].mean(0).flatten(1).expand_as(out))
    assert not grad_q.any() and not grad_k.any()


@pytest.mark.parametrize("function", [attention, through(MatmulBlocks, tile=3, limit=5)])
@settings(max_examples=40)
@given(problems())
def test_dropout_drops_what_the_hash_says(function, problem):
    pattern, inputs = problem
    dropout = make_dropout(inputs[0])
    assert_equal(run(function, inputs, pattern, dropout=dropout), run(oracle, inputs, pattern, dropout=dropout))


@pytest.mark.parametrize("cp_rank", [0, 1])
@pytest.mark.parametrize("tp_rank", [0, 1])
def test_dropout_is_the_same_however_heads_and_queries_are_split(tp_rank, cp_rank):
    whole, part = Pattern(16), Pattern(16, context_spans(16, 2, cp_rank))
    q, k, v = make_inputs(whole)
    dropout, rows = make_dropout(q), positions(part)
    expected = attention(q, k, v, whole, scale=SCALE, dropout=dropout)[rows].chunk(2, dim=2)[tp_rank]
    local = replace(dropout, rows=dropout.rows[:, :, rows].chunk(2, dim=1)[tp_rank])
    shards = (x.chunk(2, dim=2)[tp_rank] for x in (q[rows], k, v))
    assert_equal(attention(*shards, part, scale=SCALE, dropout=local), expected)


def test_only_a_fused_cuda_kernel_leaves_the_hash():
    cuda = torch.device("cuda")
    assert not dropout_is_hashed(cuda, fused=True, has_mask=False)
    assert dropout_is_hashed(cuda, fused=False) and dropout_is_hashed(cuda, has_mask=True)
    assert dropout_is_hashed(torch.device("cpu")) and dropout_is_hashed(torch.device("meta"))


@pytest.mark.parametrize(("dropout", "fused"), [(0.0, True), (0.1, False)])
def test_deterministic_mode_stores_the_scores_only_with_dropout(dropout, fused):
    assert TransformerConfig(deterministic_mode=True, attention_dropout=dropout).fused_attention == fused


# Bad arguments


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"spans": ((4, 9),)}, "spans"),
        ({"spans": ()}, "spans"),
        ({"window": -1}, "window"),
        ({"window": 2, "causal": False}, "causal"),
        ({"documents": ((0, 4),)}, "boundaries"),
        ({"documents": ((0, 5, 3, 8),)}, "boundaries"),
    ],
)
def test_an_impossible_pattern_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Pattern(8, **fields)


def test_tensors_that_do_not_fit_the_pattern_are_refused():
    q, k, v = make_inputs(Pattern(8))
    with pytest.raises(ValueError, match="kv_heads divides"):
        attention(q[:, :, :3], k, v, Pattern(8), scale=SCALE)
    with pytest.raises(ValueError, match="4 queries and 8 keys"):
        attention(q, k, v, Pattern(8, ((0, 4),)), scale=SCALE)
    with pytest.raises(ValueError, match="backend is 'cudnn'"):
        attention(q, k, v, Pattern(8), scale=SCALE, backend="cudnn")
    with pytest.raises(ValueError, match="documents for 1 samples"):
        attention(q, k, v, Pattern(8, documents=((0, 8),)), scale=SCALE)
