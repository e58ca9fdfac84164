"""Every Triton kernel against the torch back end, and compiled for an H100.

Each case calls one public function on awkward shapes. It runs in Triton's interpreter in fp32, and on a
GPU, where there is one, in every dtype. To cover a new kernel, add a case and a line to `training_step`.
"""

import inspect
import pkgutil
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import pytest
import torch

from megatron_lite import kernels
from megatron_lite.kernels import routing, sorting, torch_backend
from megatron_lite.kernels.activations import KINDS
from megatron_lite.kernels.attention.heads import SplitHeadsFirst
from megatron_lite.kernels.attention.joint_norm import JointlyNormedSplit
from megatron_lite.kernels.attention.sinks import add_sinks_, sinks_gradient
from megatron_lite.kernels.backend import backend_for, force_backend
from megatron_lite.kernels.delta_rule.convolution import causal_convolution
from megatron_lite.kernels.delta_rule.documents import Documents
from megatron_lite.kernels.delta_rule.gated_norm import gated_norm
from megatron_lite.kernels.delta_rule.rule import gated_delta_rule
from megatron_lite.kernels.divergence import Softening, divergence_grad_, divergence_stats
from megatron_lite.kernels.fp8.products import widened
from megatron_lite.kernels.latent_heads import rotate_tails, split_keys_and_values
from megatron_lite.kernels.operands import Fp8Scaling, JointNorm
from megatron_lite.rng import Dropout, derive_key

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from megatron_lite.kernels import triton_backend  # noqa: E402
from megatron_lite.kernels.triton_backend import interpreter  # noqa: E402

H100 = GPUTarget("cuda", 90, 32)
PLATFORMS = [pytest.param("cpu", torch.float32, id="interpreter")] + [
    pytest.param("cuda", dtype, id=f"gpu-{dtype}", marks=pytest.mark.gpu)
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Relative to a result's largest value. Both sides compute in fp32, so 16-bit results differ by a rounding.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}


class Inputs:
    """Makes the same tensors for each back end, and remembers those that need gradients."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.leaves = device, dtype, []
        self.generator = torch.Generator().manual_seed(0)

    def constant(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def leaf(self, *shape, dtype=None):
        self.leaves.append(self.constant(*shape, dtype=dtype).requires_grad_())
        return self.leaves[-1]

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def slots(self, tokens, copies):
        return torch.randperm(tokens * copies, generator=self.generator).to(self.device).view(copies, tokens).T


def norm_case(make, shape, rms, bias=False, zero_centered=False):
    weight, shift = make.leaf(shape[-1]), make.leaf(shape[-1]) if bias else None
    return [kernels.norm(make.leaf(*shape) + 1, weight, shift, eps=1e-5, rms=rms, zero_centered=zero_centered)]


def strided_norm_case(make, view, rms):
    x = view(make.leaf(5, 3, 7, 12))
    return [kernels.norm(x, make.leaf(x.shape[-1]), None, eps=1e-5, rms=rms)]


def add_norm_case(make, shape, rms, residual=True, stream=None):
    x = make.leaf(*shape, dtype=None if residual else stream)
    before = make.leaf(*shape, dtype=stream) if residual else None
    return kernels.add_norm(x, before, make.leaf(shape[-1]), None if rms else make.leaf(shape[-1]), eps=1e-5, rms=rms)


def activation_case(make, shape, kind, gated, **options):
    return [kernels.activation(4 * make.leaf(*shape), kind, gated, **options)]


def dropout_case(make, shape, bias=True, residual=True, probability=0.3, stream=None, key=2**62 + 12345):
    dropout = Dropout(probability, key, make.integers(0, 2**40, *shape[:-1]))
    shift = make.leaf(shape[-1]) if bias else None
    before = make.leaf(*shape, dtype=stream) if residual else None
    return [kernels.bias_dropout_add(make.leaf(*shape), shift, before, dropout)]


def make_rotary(make, length, batch, half, interleaved):
    angles = make.constant(length, batch, half, dtype=torch.float32)
    return kernels.Rotary(angles.cos(), angles.sin(), interleaved)


def rope_case(make, heads, size, half, table_batch=1, interleaved=False):
    x = make.leaf(2, heads + 1, 3, size).permute(2, 0, 1, 3)[:, :, 1:]
    return [kernels.rope(x, make_rotary(make, 3, table_batch, half, interleaved))]


def split_case(make, heads, kv_heads, size, half, table_batch=1, interleaved=False):
    rotary = make_rotary(make, 3, table_batch, half, interleaved) if half else None
    return kernels.split_qkv(make.leaf(3, 2, (heads + 2 * kv_heads) * size), heads, kv_heads, rotary)


def heads_first_case(make, heads, kv_heads, size, half, table_batch=1, interleaved=False):
    rotary = make_rotary(make, 3, table_batch, half, interleaved) if half else None
    return SplitHeadsFirst.apply(make.leaf(3, 2, (heads + 2 * kv_heads) * size), heads, kv_heads, rotary)


def joint_norm_case(make, heads, kv_heads, size, ranks):
    qkv = make.leaf(3, 2, (heads + 2 * kv_heads) * size)
    weights = make.leaf(heads * size), make.leaf(kv_heads * size)
    norm = JointNorm(heads, kv_heads, ranks, eps=1e-5, zero_centered=False)
    return JointlyNormedSplit.apply(
        qkv, *weights, make_rotary(make, 3, 1, size // 2, False), norm, lambda terms: terms.mul_(ranks)
    )


def latent_heads_case(make, heads, content, half, value, table_batch=1, interleaved=True):
    rotary = make_rotary(make, 3, table_batch, half, interleaved)
    q = rotate_tails(make.leaf(2, heads, 3, content + 2 * half).permute(2, 0, 1, 3), rotary)
    k, v = split_keys_and_values(make.leaf(3, 2, heads, content + value), make.leaf(3, 2, 2 * half), content)
    # Their gradients then come with strides.
    return [q, k.transpose(0, 2), torch.nn.functional.pad(v, (0, 3))]


def entropy_case(make, rows, width, valid, softcap=None):
    logits, labels = 3 * make.constant(rows, width), make.integers(95, 105 + width, rows)
    logits[:, valid:] = torch.nan
    stats = kernels.cross_entropy_stats(logits, labels, 100, valid, softcap=softcap, with_expectation=True)
    scale, terms = make.constant(rows, dtype=torch.float32), make.constant(2, rows, dtype=torch.float32)
    options = {"softcap": softcap, "softmax_terms": terms}
    return [*stats, kernels.cross_entropy_grad_(logits, labels, 100, valid, stats[0] + 0.5, scale, **options)]


def divergence_case(make, rows, width, valid, softcaps=(None, None)):
    student, teacher = 3 * make.constant(rows, width), 3 * make.constant(rows, width)
    student[:, valid:] = teacher[:, valid:] = torch.nan
    softening = Softening(1.5, *softcaps)
    stats = divergence_stats(student, teacher, valid, softening)
    scale = make.constant(rows, dtype=torch.float32)
    return [*stats, divergence_grad_(student, teacher, valid, softening, stats[:2] + 0.5, scale, out=teacher)]


def cross_entropy_case(make, rows, width, valid, smooth=False, softcap=None):
    logits, labels = 3 * make.constant(rows, width), make.integers(95, 105 + width, rows)
    logits[:, valid:] = torch.nan
    stats = kernels.cross_entropy_stats(logits, labels, 100, valid, with_sum=smooth, softcap=softcap)
    scale = make.constant(rows, dtype=torch.float32)
    weights = {"hit": 0.9, "spread": 0.1 / width} if smooth else {}
    return [
        *stats,
        kernels.cross_entropy_grad_(logits, labels, 100, valid, stats[0] + 0.5, scale, softcap=softcap, **weights),
    ]


def sinks_case(make, length, batch, heads, size):
    out, grad, sinks = (
        make.constant(length, batch, heads, size),
        make.constant(length, batch, heads, size),
        make.constant(heads),
    )
    # Far enough apart that an exponential of one would overflow, and in the layouts of two kernels.
    early = 60 * make.constant(batch, heads, 2, dtype=torch.float32).permute(2, 0, 1)
    late = make.constant(heads, batch, length - 2, dtype=torch.float32).permute(2, 1, 0)
    add_sinks_(out, [early, late], sinks)
    return [out, early, late, sinks_gradient(grad, out, [early, late], sinks)]


def permute_case(make, tokens, copies, width):
    return [kernels.permute(make.leaf(tokens, width + 1)[:, 1:], make.slots(tokens, copies))]


def combine_case(make, tokens, copies, width, weights=torch.float32, learned=True):
    y, draw = make.leaf(tokens * copies, width + 1)[:, 1:], make.leaf if learned else make.constant
    scales = None if weights is None else draw(copies, tokens, dtype=weights).T
    return [kernels.combine(y, make.slots(tokens, copies), scales)]


def routing_case(
    make, shape, topk, sigmoid=False, pre_softmax=False, bias=False, counts=None, z_weight=0.0, limit=None
):
    """`counts` is how many rows of counts the balancing loss has. With neither loss, the router is not training."""
    logits = 2 * make.leaf(*shape, dtype=torch.float32)
    shift = make.constant(shape[-1], dtype=torch.float32) / 10 if bias else None
    experts = routing.choose_experts(logits, shift, topk, sigmoid=sigmoid, limit=limit)
    losses = None
    if counts or z_weight:
        sent = make.integers(0, 9, counts or 1, shape[-1])
        loss_scale = torch.tensor(4.0, dtype=torch.float64, device=make.device) if bias else None
        losses = routing.RouterLosses(sent, 0.3, 0.7 if counts else 0.0, 0.2, z_weight, loss_scale)
    weights, values = routing.weigh_experts(logits, experts, routing.Scoring(sigmoid, pre_softmax, 2.5), losses)
    return [weights, experts, *([] if values is None else values)]


def sorting_case(make, shape, bins):
    keys, like = make.integers(0, bins, *shape), make.constant(1)
    counts = make.integers(1, 9, bins)
    places = sorting.sorted_places(keys, counts, like=like)
    return [places, counts, sorting.count_by_sample(keys, bins, like=like)]


def regroup_case(make, sources, experts, most):
    received = make.integers(0, most, sources, experts) * make.integers(0, 2, sources, experts)
    results = sorting.regroup(received, int(received.sum()), like=make.constant(1))
    return [result for result in results if result is not None]


def grouped_case(make, sizes, outputs, inputs):
    x, grad = make.constant(sum(sizes), inputs), make.constant(sum(sizes), outputs)
    weight, bias = make.constant(len(sizes), outputs, inputs), make.constant(len(sizes), outputs)
    groups, backend = kernels.RowGroups(sizes, torch.tensor(sizes, device=make.device)), backend_for(x)
    weight_grad, bias_grad = (make.constant(*like.shape, dtype=torch.float32) for like in (weight, bias))
    backend.accumulate_grouped_weight_grad(weight_grad, grad, x, groups)
    backend.accumulate_grouped_bias_grad(bias_grad, grad, groups)
    products = backend.grouped_linear(x, weight, bias, groups), backend.grouped_linear_input_grad(grad, weight, groups)
    return [*products, weight_grad, bias_grad]


def convolution_case(make, length, channels, taps, packed=False):
    documents = Documents(((0, 1, 3, length), (0, length - 2, length)), torch.device(make.device)) if packed else None
    x = make.leaf(length, 2, channels + 8)[..., 8:]
    return [causal_convolution(x, make.leaf(channels, taps), documents=documents)]


def gated_norm_case(make, length, heads, width):
    gate = make.leaf(length, 2, heads + 1, width)[:, :, 1:]
    return [gated_norm(make.leaf(length, 2, heads, width), gate, make.leaf(width), eps=1e-3)]


def delta_rule_case(make, length, key_width, value_width):
    q, k = make.leaf(2, length, 1, 1, key_width)
    log_decay, beta = make.leaf(2, length, 1, 2, dtype=torch.float32).sigmoid()
    state = make.leaf(1, 2, key_width, value_width, dtype=torch.float32)
    return gated_delta_rule(q, k, make.leaf(length, 1, 2, value_width), -log_decay / 20, beta, state=state)


def fp8_case(make, rows, width, scaling, dtype=torch.float8_e4m3fn):
    # The interpreter rounds ties, carries and subnormal values its own way, so its values are exact in FP8.
    x = make.constant(rows, width)
    if make.device == "cpu":
        x = (x.sign() * (x.abs() + 1).to(dtype).to(x.dtype)) * 2.0 ** make.constant(rows, 1).round()
    backend = backend_for(x)
    casts = [backend.cast_to_fp8(x, dtype=dtype, scaling=scaling)]
    if scaling is not Fp8Scaling.ROW_TILES:
        casts.append(backend.transpose_fp8(casts[0]))
    stored = [cast.values.view(torch.uint8) for cast in casts]
    return [*stored, *(widened(cast, torch.float32) for cast in casts)]


def case(function, *args, **kwargs):
    words = [*(getattr(arg, "__name__", arg) for arg in args), *(f"{k}={v}" for k, v in kwargs.items())]
    name = "-".join(map(str, [function.__name__.removesuffix("_case"), *words])).replace(" ", "")
    return pytest.param(lambda make: function(make, *args, **kwargs), id=name)


def some_heads(x):
    return x[:, :, 2:5]


def batch_first(x):
    return x.transpose(0, 1)


def strided_channels(x):
    return x.transpose(2, 3)


CASES = [
    *(
        variant
        for rms in (True, False)
        for variant in (
            case(norm_case, (37,), rms),
            case(norm_case, (0, 37), rms, bias=True),
            case(norm_case, (7, 5, 300), rms, bias=True, zero_centered=True),
            case(norm_case, (3, 5000), rms),
            case(norm_case, (3, 9001), rms, bias=True, zero_centered=True),
            case(norm_case, (2, 32768), rms),
            case(strided_norm_case, some_heads, rms),
            case(strided_norm_case, batch_first, rms),
            case(strided_norm_case, strided_channels, rms),
            case(add_norm_case, (7, 5, 300), rms),
            case(add_norm_case, (5, 70), rms, stream=torch.float32),
            case(add_norm_case, (5, 70), rms, residual=False, stream=torch.float32),
        )
    ),
    *(case(activation_case, (3, 3, 2 * 1100), kind, gated) for kind in KINDS for gated in (True, False)),
    case(activation_case, (5, 22), "quick_gelu", True, clamp=3.0, offset=1.0),
    case(activation_case, (5, 22), "silu", True, offset=-0.5),
    case(activation_case, (0, 14), "silu", True),
    case(activation_case, (5, 2), "silu", True),
    case(dropout_case, (3, 3, 1100)),
    case(dropout_case, (0, 37)),
    case(dropout_case, (5, 37), bias=False, stream=torch.float32),
    case(dropout_case, (5, 37), bias=False, residual=False),
    case(dropout_case, (5, 37), probability=0.0),
    *(
        variant
        for interleaved in (False, True)
        for variant in (
            case(rope_case, 3, 12, 6, interleaved=interleaved),
            case(rope_case, 1, 2, 1, interleaved=interleaved),
            case(rope_case, 19, 81, 10, table_batch=2, interleaved=interleaved),
            case(split_case, 20, 4, 128, 64, interleaved=interleaved),
            case(split_case, 3, 1, 10, 3, table_batch=2, interleaved=interleaved),
        )
    ),
    case(split_case, 4, 2, 3, 0),
    case(heads_first_case, 20, 4, 128, 64),
    case(heads_first_case, 3, 1, 10, 3, table_batch=2, interleaved=True),
    case(heads_first_case, 4, 2, 3, 0),
    case(cross_entropy_case, 9, 13, 11),
    case(cross_entropy_case, 9, 13, 13, smooth=True),
    case(cross_entropy_case, 5, 9000, 8500, smooth=True),
    case(cross_entropy_case, 9, 13, 11, smooth=True, softcap=2.5),
    case(cross_entropy_case, 3, 8, 1),
    case(sinks_case, 70, 2, 3, 72),
    case(cross_entropy_case, 3, 8, 0, smooth=True),
    case(cross_entropy_case, 0, 8, 8),
    case(entropy_case, 3, 9000, 8500),
    case(entropy_case, 9, 13, 11, softcap=2.5),
    case(entropy_case, 3, 8, 0),
    case(divergence_case, 3, 5000, 4500),
    case(divergence_case, 9, 13, 11, softcaps=(2.5, 4.0)),
    case(divergence_case, 3, 8, 0),
    *(
        variant
        for shape in [(0, 2, 8), (1, 1, 1), (70, 1, 37), (9, 3, 2100)]
        for variant in (
            case(permute_case, *shape),
            case(combine_case, *shape),
            case(combine_case, *shape, weights=None),
        )
    ),
    case(combine_case, 5, 2, 37, weights=torch.float64),
    case(combine_case, 5, 2, 37, learned=False),
    case(routing_case, (7, 3, 70), 6, counts=3, z_weight=0.4),
    case(routing_case, (7, 3, 5), 5, bias=True, counts=1),
    case(routing_case, (7, 3, 70), 3, pre_softmax=True, bias=True, z_weight=0.4),
    case(routing_case, (7, 3, 70), 3, sigmoid=True, bias=True, counts=3, z_weight=0.4),
    case(routing_case, (7, 3, 5), 1, sigmoid=True, pre_softmax=True, counts=1),
    case(routing_case, (7, 3, 30), 4, sigmoid=True, bias=True, limit=routing.GroupLimit(5, 3, 2, by_logit=False)),
    case(routing_case, (7, 3, 16), 4, limit=routing.GroupLimit(4, 1, 4, by_logit=True)),
    case(routing_case, (7, 3, 9), 2, pre_softmax=True, limit=routing.GroupLimit(3, 2, 3, by_logit=False)),
    case(routing_case, (7, 3, 3), 2, sigmoid=True, limit=routing.GroupLimit(3, 2, 1, by_logit=False)),
    case(latent_heads_case, 19, 5, 3, 7, table_batch=2),
    case(latent_heads_case, 2, 1, 1, 1, interleaved=False),
    case(routing_case, (2, 1, 1100), 2),
    case(routing_case, (0, 2, 4), 2, counts=2),
    case(sorting_case, (70, 3, 3), 70),
    case(sorting_case, (300, 1, 1), 1),
    case(sorting_case, (0, 2, 2), 4),
    case(regroup_case, 3, 5, 1200),
    case(regroup_case, 1, 5, 9),
    case(regroup_case, 3, 1, 9),
    case(regroup_case, 2, 2, 1),
    case(grouped_case, [0, 130, 3], 37, 140),
    case(convolution_case, 37, 70, 4, packed=True),
    case(convolution_case, 2, 5, 3),
    case(gated_norm_case, 30, 3, 130),
    case(delta_rule_case, 40, 11, 35),
    case(fp8_case, 37, 144, Fp8Scaling.ROW_TILES),
    case(fp8_case, 144, 272, Fp8Scaling.SQUARE_TILES),
    case(fp8_case, 48, 144, Fp8Scaling.TENSOR, torch.float8_e5m2),
]


def run(function, backend, device, dtype, strided_grads=False):
    """A case's outputs, followed by its gradients."""
    make = Inputs(device, dtype)
    with force_backend(backend):
        outputs = list(function(make))
    if not make.leaves:
        return outputs
    differentiable = [out for out in outputs if out.requires_grad]
    grads = [make.constant(*out.shape, dtype=out.dtype) for out in differentiable]
    if strided_grads:
        grads = [grad.transpose(0, -1).contiguous().transpose(0, -1) for grad in grads]
    return [*outputs, *torch.autograd.grad(differentiable, make.leaves, grads)]


@pytest.mark.parametrize(("device", "dtype"), PLATFORMS)
@pytest.mark.parametrize("strided_grads", [False, True], ids=["dense", "strided"])
@pytest.mark.parametrize("function", CASES)
def test_triton_matches_torch(function, strided_grads, device, dtype):
    results = (run(function, backend, device, dtype, strided_grads) for backend in ("triton", "torch"))
    for actual, expected in zip(*results, strict=True):
        if not expected.is_floating_point():
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            continue
        largest = expected.nan_to_num(neginf=0).abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype] * largest)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", [0, 1, 2**31, 2**32 - 1, 2**63 - 1, derive_key("site", 7)])
def test_dropout_draws_the_reference_mask_bit_for_bit(key, device):
    dropout = Dropout(0.5, key, torch.tensor([0, 1, 2**31, 2**32 + 1, 2**62], device=device))
    with force_backend("triton"):
        out = kernels.bias_dropout_add(torch.ones(5, 1500, device=device), None, None, dropout)
    assert torch.equal(out != 0, dropout.keep(1500))


@pytest.mark.parametrize(("device", "dtype"), PLATFORMS)
@pytest.mark.parametrize("rms", [True, False])
@pytest.mark.parametrize("stream", [None, torch.float32])
@pytest.mark.parametrize("view", [torch.clone, batch_first])
def test_norm_of_the_total_repeats_add_norm_bit_for_bit(view, stream, rms, device, dtype):
    make = Inputs(device, dtype)
    x, residual, weight = make.leaf(3, 2, 1536), make.leaf(3, 2, 1536, dtype=stream), make.leaf(1536)
    with force_backend("triton"):
        normed, total = kernels.add_norm(view(x), view(residual), weight, None, eps=1e-5, rms=rms)
        assert torch.equal(kernels.norm(total, weight, None, eps=1e-5, rms=rms), normed)


@pytest.mark.parametrize("device", DEVICES)
def test_logsumexp_survives_huge_and_infinite_logits(device):
    logits = torch.tensor([[1e30, -1e30, 0], [-torch.inf, 2, -torch.inf], [-torch.inf] * 3, [0, torch.nan, 1]])
    with force_backend("triton"):
        stats = kernels.cross_entropy_stats(logits.to(device), torch.zeros(4, device=device).long(), 0, 3)
    torch.testing.assert_close(stats[0].cpu(), logits.logsumexp(1), equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("sigmoid", "biased"), [(False, False), (False, True), (True, True)])
def test_logits_that_overflowed_choose_distinct_experts_and_spoil_the_gradient(sigmoid, biased, backend, device):
    rows = [[torch.nan] * 5, [-torch.inf] * 5, [torch.inf] * 5, [0, torch.nan, -torch.inf, torch.inf, 1]]
    logits = torch.tensor(rows, device=device).unsqueeze(1).requires_grad_()
    with force_backend(backend):
        experts = routing.choose_experts(logits, logits.new_zeros(5) if biased else None, 3, sigmoid=sigmoid)
        weights, _ = routing.weigh_experts(logits, experts, routing.Scoring(sigmoid, False, 1.0), None)
    assert [len(set(chosen) & set(range(5))) for chosen in experts.squeeze(1).tolist()] == [3] * 4
    (grad,) = torch.autograd.grad(weights.square().sum(), logits)
    assert grad[[0, 3]].isnan().any(-1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_keys_of_more_spans_than_a_tile_holds_sort_stably(device, monkeypatch):
    if device == "cpu":  # The interpreter is slow, so it gets small tiles and few keys.
        for name, value in {"_TILE_ELEMENTS": 32, "_SHORTEST_SPAN": 8, "_MOST_SPANS": 10}.items():
            monkeypatch.setattr(triton_backend.sorting, name, value)
        monkeypatch.setattr(triton_backend.sorting, "_blocks", triton_backend.sorting._blocks.__wrapped__)
    shape, bins = ((25, 2, 3), 7) if device == "cpu" else ((8200, 2, 8), 384)
    function = partial(sorting_case, shape=shape, bins=bins)
    results = [run(function, backend, device, torch.float32) for backend in ("triton", "torch")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_logits_may_pass_two_to_the_31_elements():
    rows, width = 2**14 + 4, 2**17
    if torch.cuda.mem_get_info()[0] < 3 * rows * width:
        pytest.skip("needs 6 GiB of free GPU memory")
    logits = torch.zeros(rows, width, device="cuda", dtype=torch.bfloat16)
    labels = torch.arange(rows, device="cuda")
    logits[-1, rows - 1] = 100
    stats = kernels.cross_entropy_stats(logits, labels, 0, width)
    assert stats[:2, -1].tolist() == pytest.approx([100, 100])
    kernels.cross_entropy_grad_(logits, labels, 0, width, stats[0], torch.ones(rows, device="cuda"))
    assert logits[-2, rows - 2].item() == -1


@pytest.mark.gpu
def test_expert_rows_may_pass_two_to_the_31_elements():
    tokens, copies, width = 2**15 + 4, 8, 2**13
    if torch.cuda.mem_get_info()[0] < 3 * tokens * copies * width:
        pytest.skip("needs 6 GiB of free GPU memory")
    make = Inputs("cuda", torch.bfloat16)
    x, slots = make.constant(tokens, 1).expand(-1, width), make.slots(tokens, copies)
    weights = torch.full(slots.shape, 1 / copies, device="cuda")
    assert torch.equal(kernels.combine(kernels.permute(x, slots), slots, weights), x)


@pytest.mark.gpu
def test_gpu_tensors_go_to_triton_unless_they_are_float64():
    assert backend_for(torch.ones(1, device="cuda")) is triton_backend
    assert backend_for(torch.ones(1, device="cuda", dtype=torch.float64)) is torch_backend


def test_threaded_ranks_can_share_the_interpreter():
    inputs = torch.randn(4, 40, 1024)
    with force_backend("triton"), ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(partial(kernels.activation, kind="relu", gated=False), inputs))
    assert torch.equal(torch.stack(outputs), inputs.relu())


def test_forcing_triton_refuses_float64_and_ends_with_its_block():
    x = torch.ones(2, dtype=torch.float64)
    with pytest.raises(ValueError, match="float64"), force_backend("triton"):
        backend_for(x)
    assert backend_for(x) is torch_backend


def test_the_back_ends_offer_the_same_functions():
    assert triton_backend.__all__ == torch_backend.__all__
    for name in torch_backend.__all__:
        ours, reference = (inspect.signature(getattr(one, name)) for one in (triton_backend, torch_backend))
        assert list(ours.parameters) == list(reference.parameters)


def training_step():
    """Calls that reach every kernel and each of its branches, at the widths of real models."""
    yield partial(add_norm_case, shape=(4, 4096), rms=True)
    yield partial(add_norm_case, shape=(4, 768), rms=False, stream=torch.float32)
    yield partial(norm_case, shape=(4, 20480), rms=False, bias=True, zero_centered=True)
    yield partial(strided_norm_case, view=some_heads, rms=True)
    for kind in KINDS:
        yield partial(activation_case, shape=(4, 2 * 14336), kind=kind, gated=kind == "silu")
    yield partial(dropout_case, shape=(4, 4096))
    yield partial(rope_case, heads=8, size=96, half=24, table_batch=2, interleaved=True)
    yield partial(split_case, heads=32, kv_heads=8, size=128, half=64)
    yield partial(split_case, heads=12, kv_heads=1, size=64, half=0)
    yield partial(cross_entropy_case, rows=4, width=50304, valid=50257, smooth=True)
    yield partial(cross_entropy_case, rows=4, width=50304, valid=50257, softcap=30.0)
    yield partial(entropy_case, rows=4, width=50304, valid=50257)
    yield partial(divergence_case, rows=4, width=50304, valid=50257, softcaps=(30.0, None))
    yield partial(activation_case, shape=(4, 2 * 2880), kind="quick_gelu", gated=True, clamp=7.0, offset=1.0)
    yield partial(sinks_case, length=4, batch=1, heads=8, size=64)
    yield partial(permute_case, tokens=4, copies=8, width=7168)
    yield partial(combine_case, tokens=4, copies=2, width=4096)
    yield partial(combine_case, tokens=4, copies=6, width=2048, weights=torch.float64, learned=False)
    yield partial(routing_case, shape=(4, 2, 128), topk=8, counts=2)
    yield partial(routing_case, shape=(4, 1, 384), topk=6, sigmoid=True, bias=True, counts=1, z_weight=0.1)
    yield partial(routing_case, shape=(4, 1, 8), topk=1, pre_softmax=True, bias=True)
    yield partial(routing_case, shape=(4, 1, 256), topk=8, sigmoid=True, limit=routing.GroupLimit(8, 4, 2, False))
    yield partial(latent_heads_case, heads=16, content=128, half=32, value=128)
    yield partial(joint_norm_case, heads=5, kv_heads=1, size=128, ranks=8)
    yield partial(sorting_case, shape=(4, 2, 8), bins=128)
    yield partial(regroup_case, sources=8, experts=16, most=9)
    yield partial(grouped_case, sizes=[3, 1], outputs=16, inputs=2048)
    yield partial(convolution_case, length=8, channels=8192, taps=4, packed=True)
    yield partial(gated_norm_case, length=2, heads=32, width=128)
    yield partial(delta_rule_case, length=8, key_width=128, value_width=128)
    for scaling in Fp8Scaling:
        yield partial(fp8_case, rows=128, width=4096, scaling=scaling)


@pytest.fixture
def launches(monkeypatch):
    """Instead of running, each launch adds the (kernel, source, options) that an H100 would compile."""
    if triton.knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET=1 turns Triton's compiler off")
    backend, recorded = make_backend(H100), []

    def record(kernel, grid, args, options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, *source = kernel._pack_args(backend, options, *bind(*args, **options))
        recorded.append((kernel, ASTSource(kernel, *source), parsed))

    monkeypatch.setattr(interpreter, "interpret", record)
    return recorded


@pytest.mark.parametrize("function", list(training_step()), ids=lambda function: function.func.__name__)
def test_kernels_compile_for_an_h100(function, launches):
    run(function, "triton", "cpu", torch.bfloat16)
    assert launches
    for _, source, options in launches:
        assert triton.compile(source, target=H100, options=options.__dict__).asm["cubin"]


@pytest.mark.parametrize(
    ("capability", "instruction", "shared_kib"),
    [(90, "wgmma.mma_async", 113), (86, "mma.sync", 99)],
    ids=["two programs on an H100's SM", "one on the smallest Ampere's"],
)
def test_grouped_gemms_feed_tensor_cores_through_a_pipeline_that_fits(capability, instruction, shared_kib, launches):
    run(partial(grouped_case, sizes=[3, 1], outputs=1536, inputs=2048), "triton", "cpu", torch.bfloat16)
    target = GPUTarget("cuda", capability, 32)
    gemms = [(source, options) for kernel, source, options in launches if "gemm" in kernel.__name__]
    assert len(gemms) == 3
    for source, options in gemms:
        binary = triton.compile(
            source, target=target, options={"num_warps": options.num_warps, "num_stages": options.num_stages}
        )
        assert instruction in binary.asm["ptx"]
        assert "cp.async.cg" in binary.asm["ptx"]
        assert binary.metadata.shared <= shared_kib * 1024


def test_an_h100_overlaps_the_grouped_gemms_products_and_has_registers_for_two_programs(launches, tmp_path):
    run(partial(grouped_case, sizes=[3, 1], outputs=1536, inputs=2048), "triton", "cpu", torch.bfloat16)
    path = tmp_path / "kernel.cubin"
    for source, options in [(source, options) for kernel, source, options in launches if "gemm" in kernel.__name__]:
        path.write_bytes(triton.compile(source, target=H100, options=options.__dict__).asm["cubin"])
        dump = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
        assert 2 * registers * options.num_warps * 32 <= 65536
        assert spilled == 0
        # The loop leaves one product in flight. Where the assembler cannot prove that safe, it waits for each.
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in dump


def test_no_kernel_escapes_the_compiler(launches):
    for function in training_step():
        run(function, "triton", "cpu", torch.bfloat16)
    defined = {
        value
        for module in pkgutil.iter_modules(triton_backend.__path__, f"{triton_backend.__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, JITFunction)
    }
    launched = {kernel for kernel, _, _ in launches}
    helpers = {one for one in defined for other in defined - {one} if f"{one.__name__}(" in other.src}
    assert defined - helpers == {kernel for kernel in launched if kernel.__module__.startswith(triton_backend.__name__)}


def test_new_keys_and_token_counts_compile_nothing(launches):
    for rows, key in [(1, 0), (16, 1), (5, 16), (7, 2**31), (32, 2**63 - 1)]:
        with force_backend("triton"):
            dropout_case(Inputs("cpu", torch.bfloat16), (rows, 64), key=key)
            activation_case(Inputs("cpu", torch.bfloat16), (rows, 64), "silu", True)
    assert len({source.hash() for _, source, _ in launches}) == 2


def test_new_expert_loads_compile_nothing(launches):
    for tokens in (1, 5, 16):
        run(partial(combine_case, tokens=tokens, copies=2, width=64), "triton", "cpu", torch.bfloat16)
    assert len({source.hash() for _, source, _ in launches}) == 2


def test_new_lengths_and_loads_compile_no_routing_or_grouped_gemm(launches):
    def binaries_after(length):
        run(partial(routing_case, shape=(length, 2, 8), topk=2, counts=2), "triton", "cpu", torch.bfloat16)
        run(partial(sorting_case, shape=(length, 2, 2), bins=8), "triton", "cpu", torch.bfloat16)
        run(partial(regroup_case, sources=2, experts=4, most=length + 4), "triton", "cpu", torch.bfloat16)
        run(partial(grouped_case, sizes=[length, 0], outputs=16, inputs=16), "triton", "cpu", torch.bfloat16)
        return {source.hash() for _, source, _ in launches}

    assert binaries_after(1) == binaries_after(16) == binaries_after(40001)


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("branch", [torch.bfloat16, torch.float32])
def test_add_norm_and_its_recomputation_are_one_binary(branch, stream, launches):
    make = Inputs("cpu", torch.bfloat16)
    x, residual, weight = (make.leaf(4, 2, 768, dtype=branch), make.leaf(4, 2, 768, dtype=stream), make.leaf(768))
    with force_backend("triton"):
        _, total = kernels.add_norm(x, residual, weight, None, eps=1e-5, rms=True)
        kernels.norm(total, weight, None, eps=1e-5, rms=True)
    (_, fused, _), (_, alone, _) = launches
    assert fused.hash() == alone.hash()
