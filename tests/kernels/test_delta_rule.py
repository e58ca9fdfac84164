"""The gated delta net's kernels against their definitions, token by token."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.kernels.delta_rule import chunked
from megatron_lite.kernels.delta_rule.convolution import causal_convolution
from megatron_lite.kernels.delta_rule.documents import Documents
from megatron_lite.kernels.delta_rule.gated_norm import gated_norm
from megatron_lite.kernels.delta_rule.rule import gated_delta_rule, gated_delta_rule_outputs

CPU = torch.device("cpu")


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def rule_inputs(length, batch=2, key_heads=2, shared=3, dk=5, dv=7, rate=0.1, dtype=torch.float64):
    keys, heads = (length, batch, key_heads, dk), (length, batch, key_heads * shared)
    q, k, v, a, b, state = leaves(keys, keys, (*heads, dv), heads, heads, (*heads[1:], dk, dv), dtype=dtype)
    return [q, k, v, -rate * (1 + a.sigmoid()), b.sigmoid()], state


def token_by_token(q, k, v, log_decay, beta, state, boundaries=None):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q / q.shape[-1] ** 0.5, k))
    outs = []
    for t in range(len(v)):
        if boundaries is not None:
            state = state * torch.tensor([t not in sample for sample in boundaries]).view(-1, 1, 1, 1)
        state = state * log_decay[t].exp()[..., None, None]
        error = v[t] - torch.einsum("bhk,bhkv->bhv", k[t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[t], k[t], error)
        outs.append(torch.einsum("bhk,bhkv->bhv", q[t], state))
    return torch.stack(outs), state


def assert_same(ours, expected, inputs, tolerance=1e-11):
    """The outputs and every gradient, each relative to its largest value."""
    weights = [torch.randn_like(out) for out in expected]
    grads = (torch.autograd.grad(outs, inputs, weights, retain_graph=True) for outs in (ours, expected))
    for got, wanted in [*zip(ours, expected, strict=True), *zip(*grads, strict=True)]:
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * max(wanted.abs().max().item(), 1e-3))


@st.composite
def packings(draw):
    """Two samples. One may go on with a document that began earlier."""
    length = draw(st.integers(1, 100))
    inner = st.sets(st.integers(1, length), max_size=4).map(lambda edges: sorted(edges | {length}))
    return tuple((draw(st.sampled_from([0, -1, -40])), *draw(inner)) for _ in range(2))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(packings(), st.booleans(), st.sampled_from([1, 3]), st.sampled_from([1, 1 << 20]))
def test_the_chunked_rule_equals_the_recurrence(boundaries, packed, shared, segment):
    inputs, state = rule_inputs(boundaries[0][-1], shared=shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked, "_SEGMENT_ON_CPU", segment)
        ours = gated_delta_rule(*inputs, state=state, documents=Documents(boundaries, CPU) if packed else None)
        assert_same(ours, token_by_token(*inputs, state, boundaries if packed else None), [*inputs, state])


def test_a_head_that_forgets_at_once_still_gets_its_tiny_gradient_in_fp32():
    grads = []
    for dtype, function in ((torch.float32, gated_delta_rule), (torch.float64, token_by_token)):
        inputs, state = rule_inputs(70, rate=12.0)
        inputs = [x.to(dtype) for x in inputs]
        out, _ = function(*inputs, state=state.to(dtype))
        grads.append(torch.autograd.grad(out.square().sum(), inputs[3])[0].double())
    assert grads[1].abs().max() < 1e-4
    torch.testing.assert_close(*grads, rtol=0, atol=1e-3 * grads[1].abs().max().item())


def test_a_prompt_and_then_single_tokens_equal_one_pass():
    inputs, _ = rule_inputs(40)
    outs, state = [], None
    for start, stop in pairwise([0, 37, 38, 39, 40]):
        out, state = gated_delta_rule(*(x[start:stop] for x in inputs), state=state)
        outs.append(out)
    assert_same([torch.cat(outs), state], gated_delta_rule(*inputs), inputs)


def test_sixteen_bits_keep_the_state_in_fp32():
    inputs, _ = rule_inputs(70, dtype=torch.bfloat16)
    out, state = gated_delta_rule(*inputs)
    wide_out, wide_state = gated_delta_rule(*(x.float() for x in inputs))
    assert torch.equal(out, wide_out.bfloat16())
    assert torch.equal(state, wide_state)


@pytest.mark.gpu
@pytest.mark.parametrize("boundaries", [None, ((0, 3, 130, 200), (0, 200))])
def test_flash_linear_attention_agrees_with_our_rule(boundaries):
    pytest.importorskip("fla")
    inputs = [x.cuda() for x in rule_inputs(200, dk=128, dv=128, dtype=torch.float32)[0]]
    inputs[:3] = [x.bfloat16() for x in inputs[:3]]
    documents = boundaries and Documents(boundaries, inputs[0].device)
    theirs, ours = (
        gated_delta_rule_outputs(*inputs, documents=documents),
        gated_delta_rule(*inputs, documents=documents),
    )
    assert_same([theirs], ours[:1], inputs, tolerance=2**-5)


def test_operations_and_saved_bytes_grow_no_faster_than_the_sequence():
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += 1
            return function(*args, **kwargs or {})

    def cost(length):
        inputs, saved = rule_inputs(length, batch=1, key_heads=1)[0], []
        with Count() as count, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            gated_delta_rule(*inputs)[0].sum().backward()
        return count.operations, sum(x.nbytes for x in saved)

    (_, few_bytes), (operations, many_bytes) = cost(256), cost(2560)
    assert operations < 2560
    assert many_bytes <= 10 * few_bytes


@settings(max_examples=15, derandomize=True, deadline=None)
@given(packings(), st.integers(1, 5), st.integers(0, 100))
def test_the_convolution_equals_conv1d_of_each_document_and_resumes_from_a_history(boundaries, taps, cut):
    boundaries = tuple((0, *sample[1:]) for sample in boundaries)
    length, documents = boundaries[0][-1], Documents(boundaries, CPU)
    x, weight = leaves((length, 2, 3), (3, taps))

    def alone(document):
        return F.silu(F.conv1d(F.pad(document.T, (taps - 1, 0)), weight.unsqueeze(1), groups=3)).T

    samples = [torch.cat([alone(x[a:b, index]) for a, b in pairwise(edges)]) for index, edges in enumerate(boundaries)]
    expected = torch.stack(samples, dim=1)
    assert_same([causal_convolution(x, weight, documents=documents)], [expected], [x, weight])
    cut %= length
    rest = causal_convolution(x[cut:], weight, documents=documents.within([(cut, length)]), history=x[:cut][-4:])
    assert_same([rest], [expected[cut:]], [x, weight])


def test_the_gated_norm_equals_its_formula():
    x, gate, weight = inputs = leaves((5, 2, 3, 7), (5, 2, 3, 7), (7,))
    assert_same([gated_norm(x, gate, weight, eps=0.1)], [F.rms_norm(x, [7], weight, 0.1) * F.silu(gate)], inputs)
