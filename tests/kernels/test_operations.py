"""The autograd operations against their formulas in float64, and what each saves for backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite import kernels
from megatron_lite.kernels import Rotary, activation, add_norm, bias_dropout_add, norm, rope, split_qkv, traceable
from megatron_lite.kernels.activations import KINDS
from megatron_lite.rng import Dropout

FORMULAS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def both(name):
    return pytest.mark.parametrize(name, [False, True], ids=[f"no_{name}", name])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same_function(actual, expected, *inputs):
    """Equal outputs and gradients, and no write to an input or to an incoming gradient."""
    leaves = [tensor for tensor in inputs if tensor is not None]
    wanted = tree_leaves(expected(*inputs))
    grads = [torch.randn_like(out).transpose(0, -1).contiguous().transpose(0, -1) for out in wanted]
    before = [tensor.detach().clone() for tensor in (*leaves, *grads)]
    got = tree_leaves(actual(*inputs))
    results = [(*outs, *torch.autograd.grad(outs, leaves, grads)) for outs in (got, wanted)]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert all(map(torch.equal, before, (*leaves, *grads)))


@pytest.mark.parametrize("function", [activation, traceable.activation])
@pytest.mark.parametrize(("clamp", "offset"), [(0.5, 1.0), (0.5, 0.0), (None, -0.25)])
@pytest.mark.parametrize("kind", ["quick_gelu", "silu"])
def test_a_clamp_limits_the_gate_from_above_and_the_other_half_on_both_sides(kind, clamp, offset, function):
    def formula(x):
        gate, up = x.chunk(2, dim=-1)
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        return FORMULAS[kind](gate) * (up + offset)

    x = leaf(5, 3, 14)
    # In 16 bits many values lie exactly on the limit, where torch lets the gradient through.
    x.data[0, 0], x.data[0, 1] = 0.5, -0.5
    assert_same_function(partial(function, kind=kind, gated=True, clamp=clamp, offset=offset), formula, x)


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def saved_bytes(function, besides=()):
    """Bytes that backward keeps alive, apart from the tensors named, and the function's result."""
    saved = {}

    def pack(tensor):
        saved[storage(tensor)] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function()
    return sum(size for key, size in saved.items() if key not in map(storage, besides)), result


def plain_norm(x, weight, bias, rms, zero_centered=False):
    if not rms:
        x = x - x.mean(-1, keepdim=True)
    y = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (weight + 1 if zero_centered else weight)
    return y if bias is None else y + bias


def make_rotary(length, batch, half, interleaved=False):
    angles = torch.randn(length, batch, half, dtype=torch.float64)
    return Rotary(angles.cos(), angles.sin(), interleaved)


def plain_rope(x, rotary):
    """A rotation is a product of complex numbers."""
    if rotary is None:
        return x
    half = rotary.cos.shape[-1]
    shape, axis = ((half, 2), -1) if rotary.interleaved else ((2, half), -2)
    turned = torch.complex(*x[..., : 2 * half].unflatten(-1, shape).unbind(axis))
    turned = turned * torch.complex(rotary.cos, rotary.sin).unsqueeze(2)
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), x[..., 2 * half :]], -1)


@both("rms")
@both("biased")
@both("zero_centered")
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :, 1:3], lambda x: x[0, 0, 0], lambda x: x[:0]])
def test_norm_matches_its_formula(view, rms, biased, zero_centered):
    assert_same_function(
        lambda x, w, b: norm(view(x), w, b, eps=1e-5, rms=rms, zero_centered=zero_centered),
        lambda x, w, b: plain_norm(view(x), w, b, rms, zero_centered),
        *(leaf(3, 2, 4, 7), leaf(7), leaf(7) if biased else None),
    )


@both("rms")
@both("summed")
@pytest.mark.parametrize("used", [slice(0, 2), slice(0, 1)], ids=["both", "normed"])
def test_add_norm_matches_its_formula(rms, summed, used):
    def expected(x, residual, weight, bias):
        total = x + residual if summed else x
        return (plain_norm(total, weight, bias, rms), total)[used]

    assert_same_function(
        lambda *inputs: add_norm(*inputs, eps=1e-5, rms=rms)[used],
        expected,
        *(leaf(3, 2, 7), leaf(3, 2, 7) if summed else None, leaf(7), leaf(7)),
    )


def test_the_total_of_add_norm_has_a_gradient_when_the_norm_is_unused():
    weight = leaf(7)
    assert_same_function(
        lambda x, y: add_norm(x, y, weight, None, eps=1e-5, rms=True)[1], torch.add, leaf(3, 7), leaf(3, 7)
    )


@both("rms")
@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32])
def test_norm_of_the_total_repeats_add_norm_bit_for_bit(rms, stream):
    x, weight = leaf(5, 3, 70, dtype=torch.bfloat16), leaf(70, dtype=torch.bfloat16)
    normed, total = add_norm(x, leaf(5, 3, 70, dtype=stream), weight, None, eps=1e-5, rms=rms)
    assert (normed.dtype, total.dtype) == (torch.bfloat16, stream)
    assert torch.equal(norm(total, weight, None, eps=1e-5, rms=rms), normed)


def test_a_zero_centered_weight_is_not_lost_to_16_bit_rounding():
    x, weight = torch.randn(4, 64), torch.full((64,), 2.0**-9, dtype=torch.bfloat16)
    expected = plain_norm(x.double(), weight.double(), None, rms=True, zero_centered=True)
    assert torch.equal(norm(x, weight, None, eps=1e-5, rms=True, zero_centered=True), expected.bfloat16())


@both("rms")
def test_norms_save_one_activation_and_the_row_statistics(rms):
    x, residual, weight = leaf(6, 32), leaf(6, 32), leaf(32)
    statistics = 6 * 8 * (1 if rms else 2)
    assert saved_bytes(lambda: norm(x, weight, None, eps=1e-5, rms=rms), [x, weight])[0] == statistics
    assert saved_bytes(lambda: add_norm(x, None, weight, None, eps=1e-5, rms=rms), [x, weight])[0] == statistics
    size, (_, total) = saved_bytes(lambda: add_norm(x, residual, weight, None, eps=1e-5, rms=rms), [weight])
    assert size == total.nbytes + statistics


@both("biased")
@both("summed")
@both("dropped")
def test_bias_dropout_add_matches_its_formula_and_saves_nothing(biased, summed, dropped):
    dropout = Dropout(0.3, 11, torch.arange(6).view(3, 2) * 5) if dropped else None

    def expected(x, bias, residual):
        y = x + bias if biased else x
        y = y * dropout.keep(7) / 0.7 if dropped else y
        return y + residual if summed else y

    inputs = leaf(3, 2, 7), leaf(7) if biased else None, leaf(3, 2, 7) if summed else None
    assert_same_function(partial(bias_dropout_add, dropout=dropout), expected, *inputs)
    assert saved_bytes(lambda: bias_dropout_add(*inputs, dropout))[0] == 0


def test_bias_dropout_add_keeps_an_fp32_residual_stream():
    x, residual = leaf(3, 7, dtype=torch.bfloat16), leaf(3, 7, dtype=torch.float32)
    torch.testing.assert_close(bias_dropout_add(x, None, residual, None), residual + x, rtol=0, atol=0)


@both("gated")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_activation_matches_its_formula_and_saves_only_its_input(rows, kind, gated):
    def expected(x):
        return FORMULAS[kind](x[..., :19]) * x[..., 19:] if gated else FORMULAS[kind](x)

    x = leaf(rows, 38)
    assert_same_function(partial(activation, kind=kind, gated=gated), expected, x)
    assert saved_bytes(lambda: activation(x, kind, gated), [x])[0] == 0


@both("interleaved")
@pytest.mark.parametrize(("size", "half", "table_batch"), [(8, 4, 1), (9, 2, 2)])
def test_rope_matches_complex_multiplication(size, half, table_batch, interleaved):
    rotary = make_rotary(5, table_batch, half, interleaved)
    assert_same_function(
        lambda x: rope(x[:, :, 1:], rotary), lambda x: plain_rope(x[:, :, 1:], rotary), leaf(5, 2, 4, size)
    )


@both("interleaved")
@pytest.mark.parametrize(("size", "half"), [(8, 4), (8, 1), (3, 0)])
def test_split_qkv_matches_slicing_and_saves_nothing(size, half, interleaved):
    rotary = make_rotary(5, 1, half, interleaved) if half else None

    def expected(qkv):
        q, k, v = qkv.view(5, 2, 8, size).split([4, 2, 2], dim=2)
        return plain_rope(q, rotary), plain_rope(k, rotary), v

    qkv = leaf(5, 2, 8 * size)
    assert_same_function(lambda x: split_qkv(x, 4, 2, rotary), expected, qkv)
    size, parts = saved_bytes(lambda: split_qkv(qkv, 4, 2, rotary))
    assert size == 0
    assert sum({storage(part): part.untyped_storage().nbytes() for part in parts}.values()) == qkv.nbytes


def make_slots(tokens, copies):
    return torch.randperm(tokens * copies).view(copies, tokens).T


ROUTES = pytest.mark.parametrize(("tokens", "copies"), [(0, 2), (1, 1), (7, 1), (7, 3)])


@ROUTES
def test_permute_fills_every_slot_and_saves_only_the_slots(tokens, copies):
    x, slots = leaf(5, tokens).T, make_slots(tokens, copies)
    assert_same_function(partial(kernels.permute, slots=slots), lambda x: x[slots.flatten().argsort() // copies], x)
    assert saved_bytes(lambda: kernels.permute(x, slots), besides=[slots])[0] == 0


@ROUTES
@both("weighted")
def test_combine_matches_its_formula(tokens, copies, weighted):
    def formula(y, weights):
        return (y[slots] if weights is None else y[slots] * weights.unsqueeze(-1)).sum(1)

    slots, weights = make_slots(tokens, copies), leaf(tokens, 1).expand(-1, copies) if weighted else None
    y = leaf(500, tokens * copies).T
    assert_same_function(lambda y, weights: kernels.combine(y, slots, weights), formula, y, weights)


@both("learned")
def test_combine_saves_its_rows_only_for_the_gradient_of_the_weights(learned):
    y, slots, weights = leaf(6, 5), make_slots(3, 2), leaf(3, 2).requires_grad_(learned)
    size, out = saved_bytes(lambda: kernels.combine(y, slots, weights), besides=[slots, weights])
    assert size == learned * y.nbytes
    out.sum().backward()
    assert torch.equal(y.grad[slots][..., 0], weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_combine_rounds_neither_its_weights_nor_its_sums_to_16_bits(dtype):
    y = torch.ones(2, 257, dtype=torch.bfloat16)
    weights = torch.tensor([[257, -256]], dtype=dtype, requires_grad=True)
    out = kernels.combine(y, make_slots(1, 2), weights)
    torch.testing.assert_close(out, y[:1], rtol=0, atol=0)
    out.sum().backward()
    assert weights.grad.tolist() == [[257, 257]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: norm(leaf(2, 4), leaf(5), None, eps=1e-5, rms=True), "weight has shape"),
        (lambda: add_norm(leaf(2, 4), leaf(1, 4), leaf(4), None, eps=1e-5, rms=True), "residual has shape"),
        (lambda: bias_dropout_add(leaf(2, 4), None, None, Dropout(0.1, 0, torch.arange(3))), "rows has shape"),
        (lambda: activation(leaf(2, 4), "swish", False), "unknown activation"),
        (lambda: activation(leaf(2, 5), "silu", True), "equal halves"),
        (lambda: rope(leaf(5, 2, 1, 4), make_rotary(4, 1, 2)), "5 positions"),
        (lambda: rope(leaf(5, 2, 1, 4), make_rotary(5, 1, 3)), "6 rotary channels"),
        (lambda: split_qkv(leaf(5, 2, 10), 2, 1, None), "does not split"),
        (lambda: kernels.permute(leaf(4, 5), make_slots(3, 2)), "matrix of 3 rows"),
        (lambda: kernels.permute(leaf(3, 5), make_slots(3, 2).int()), "must be int64"),
        (lambda: kernels.combine(leaf(3, 5), make_slots(3, 2), None), "matrix of 6 rows"),
        (lambda: kernels.combine(leaf(6, 5), make_slots(3, 2), leaf(3, 1)), "weights have shape"),
    ],
)
def test_shapes_that_would_send_a_kernel_out_of_bounds_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class OnlyMetaTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            assert not isinstance(value, torch.Tensor) or value.is_meta, func
        return result


@both("rms")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_kernel_runs_on_the_meta_device_without_the_host(rms, dtype):
    def meta(*shape, dtype=dtype):
        return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)

    with OnlyMetaTensors():
        x, total = add_norm(meta(5, 2, 32), meta(5, 2, 32), meta(32), meta(32), eps=1e-5, rms=rms)
        x = bias_dropout_add(x, meta(32), total, Dropout(0.1, 3, meta(5, 2, dtype=torch.int64)))
        rotary = Rotary(*torch.empty(2, 5, 1, 2, device="meta"))
        q, k, v = split_qkv(x, 2, 1, rotary)
        q = rope(norm(q, meta(8), None, eps=1e-5, rms=rms, zero_centered=True), rotary)
        sum(activation(q + k + v, kind, True) for kind in KINDS).sum().backward()

        weight, labels = meta(11, 32), meta(10, dtype=torch.int64)
        logits = kernels.linear(x.flatten(0, 1), weight)
        stats = kernels.cross_entropy_stats(logits, labels, 11, 9, with_sum=True)
        kernels.cross_entropy_grad_(logits, labels, 11, 9, stats[0], stats[1], hit=0.9, spread=0.01)
        kernels.accumulate_weight_grad(meta(11, 32, dtype=torch.float32), logits, x)
        assert kernels.linear_input_grad(logits, weight).shape == (10, 32)

        slots, experts = meta(10, 2, dtype=torch.int64), meta(3, 8, 32)
        groups = kernels.RowGroups([15, 0, 5], meta(3, dtype=torch.int64))
        rows = kernels.permute(meta(10, 32), slots)
        kernels.combine(rows, slots, meta(10, 2, dtype=torch.float32)).sum().backward()
        out = kernels.grouped_linear(rows, experts, meta(3, 8), groups)
        kernels.accumulate_grouped_weight_grad(meta(3, 8, 32, dtype=torch.float32), out, rows, groups)
        assert kernels.grouped_linear_input_grad(out, experts, groups).shape == (20, 32)
