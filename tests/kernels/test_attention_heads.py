"""The shortcuts from `[Q|K|V]` to heads, against `split_qkv`, `norm` and `rope`."""

from types import SimpleNamespace

import pytest
import torch

from megatron_lite import kernels
from megatron_lite.kernels.attention.heads import SplitHeadsFirst
from megatron_lite.kernels.attention.joint_norm import JointlyNormedSplit, fuses_joint_norm
from megatron_lite.kernels.attention.qk_norm import NormedSplit, fuses_qk_norm
from megatron_lite.kernels.backend import force_backend
from megatron_lite.kernels.operands import JointNorm

pytest.importorskip("triton")

HEADS, KV_HEADS = 6, 2
PLATFORMS = [("cpu", torch.float32)] + [
    pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16, torch.float16)
]


def make_case(length, batch, angles_per_token, size, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    angles = torch.randn(length, angles_per_token, size // 2, device=device)
    shapes = (length, batch, (HEADS + 2 * KV_HEADS) * size), (size,), (size,)
    leaves = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    return leaves, kernels.Rotary(1.1 * angles.cos(), 1.1 * angles.sin())


def in_turn(qkv, q_weight, k_weight, heads, rotary, eps, zero_centered):
    q, k, v = kernels.split_qkv(qkv, heads, KV_HEADS, None)
    options = {"eps": eps, "rms": True, "zero_centered": zero_centered}
    q, k = kernels.norm(q, q_weight, None, **options), kernels.norm(k, k_weight, None, **options)
    return kernels.rope(q, rotary), kernels.rope(k, rotary), v


def with_gradients(outs, leaves):
    # Batch-major, as some attention kernels' are. The values are exact in every dtype.
    generator = torch.Generator().manual_seed(1)
    shapes = [out.transpose(0, 1).shape for out in outs]
    grads = [torch.randint(-8, 9, shape, generator=generator).to(outs[0]).transpose(0, 1) / 8 for shape in shapes]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return *outs, *torch.autograd.grad(outs, wanted, grads, allow_unused=True)


@pytest.mark.parametrize(("device", "dtype"), PLATFORMS)
@pytest.mark.parametrize(
    ("shape", "eps", "zero_centered"),
    [((7, 3, 1, 128), 1e-6, False), ((5, 2, 2, 12), 0.5, True), ((1, 1, 1, 4), 0.0, False)],
)
def test_the_fused_norms_and_rotation_match_the_separate_kernels(shape, eps, zero_centered, device, dtype):
    leaves, rotary = make_case(*shape, device, dtype)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = with_gradients(in_turn(*wide, HEADS, rotary, eps, zero_centered), wide)
    actual = with_gradients(NormedSplit.apply(*leaves, HEADS, rotary, eps, zero_centered), leaves)
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == dtype
        assert (got - want).norm() <= max(1e-6, torch.finfo(dtype).eps) * want.norm()


@pytest.mark.parametrize(("device", "dtype"), PLATFORMS)
@pytest.mark.parametrize(("shape", "ranks", "zero_centered"), [((9, 2, 1, 16), 1, False), ((3, 2, 2, 12), 2, True)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_fused_norms_over_all_heads_match_the_separate_kernels(shape, ranks, zero_centered, backend, device, dtype):
    (qkv, _, _), rotary = make_case(*shape, device, dtype)
    size = shape[3]
    weights = [torch.randn(heads * size).to(qkv).requires_grad_() for heads in (HEADS, KV_HEADS)]
    leaves = [qkv, *weights]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    q, k, v = wide[0].split([HEADS * size, KV_HEADS * size, KV_HEADS * size], dim=2)
    options = {"eps": 0.5, "rms": True, "zero_centered": zero_centered}
    normed = torch.cat([kernels.norm(q, wide[1], None, **options), kernels.norm(k, wide[2], None, **options), v], dim=2)
    expected = with_gradients(kernels.split_qkv(normed, HEADS, KV_HEADS, rotary), wide)

    # Ranks that all hold the same heads have the means of one rank.
    norm = JointNorm(HEADS, KV_HEADS, ranks, 0.5, zero_centered)
    with force_backend(backend):
        outs = JointlyNormedSplit.apply(*leaves, rotary, norm, lambda terms: terms.mul_(ranks))
    actual = with_gradients(outs, leaves)
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == dtype
        assert (got - want).norm() <= max(1e-6, torch.finfo(dtype).eps) * want.norm()


def test_a_norm_over_all_heads_is_fused_only_while_a_program_can_hold_a_token():
    (qkv, _, _), rotary = make_case(1, 1, 1, 128)
    assert fuses_joint_norm(qkv, torch.empty(64 * 128), 64, rotary)
    assert not fuses_joint_norm(qkv, torch.empty(65 * 128), 65, rotary)


def test_the_fused_norms_add_to_their_sinks_or_skip_frozen_weights():
    (qkv, *weights), rotary = make_case(5, 2, 1, 8)

    def gradients(*parameters):
        return with_gradients(NormedSplit.apply(qkv, *parameters, HEADS, rotary, 1e-6, False), [qkv, *parameters])[3:]

    grad_qkv, *grad_weights = gradients(*weights)
    torch.testing.assert_close(gradients(*(weight.detach() for weight in weights)), (grad_qkv,))
    torch.testing.assert_close(gradients(weights[0].detach(), weights[1]), (grad_qkv, grad_weights[1]))
    for weight in weights:
        weight.grad_sink = SimpleNamespace(target=torch.full((8,), 2.0))
    assert gradients(*weights)[1:] == (None, None)
    torch.testing.assert_close([weight.grad_sink.target - 2 for weight in weights], grad_weights)


def test_only_whole_heads_in_halves_are_fused_and_only_with_triton():
    (qkv, weight, _), rotary = make_case(5, 2, 1, 8)
    assert not fuses_qk_norm(qkv, weight, rotary)
    with force_backend("triton"):
        assert fuses_qk_norm(qkv, weight, rotary)
        assert not fuses_qk_norm(qkv, weight, kernels.Rotary(rotary.cos, rotary.sin, interleaved=True))
        assert not fuses_qk_norm(qkv, weight, kernels.Rotary(rotary.cos[..., :2], rotary.sin[..., :2]))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("rotates", [False, True])
def test_the_heads_first_split_is_the_usual_one_permuted(rotates, backend):
    (qkv, _, _), rotary = make_case(5, 2, 1, 8)
    arguments = qkv, HEADS, KV_HEADS, rotary if rotates else None
    expected = with_gradients([x.permute(1, 2, 0, 3) for x in kernels.split_qkv(*arguments)], [qkv])
    with force_backend(backend):
        torch.testing.assert_close(with_gradients(SplitHeadsFirst.apply(*arguments), [qkv]), expected)


def test_the_heads_first_split_refuses_angles_for_another_length():
    (qkv, _, _), rotary = make_case(5, 2, 1, 8)
    with pytest.raises(ValueError, match="do not fit 4 positions"):
        SplitHeadsFirst.apply(qkv[:4], HEADS, KV_HEADS, rotary)
