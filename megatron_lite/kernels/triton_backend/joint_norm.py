"""One RMSNorm over all of a token's query heads, another over its key heads, and then RoPE, in Triton.

A program holds a whole token: its heads are the rows of a tile. `part` is 0 for Q and 1 for K. Where other ranks hold
further heads, each direction has a first kernel that writes this rank's terms of the sums, as `[tokens, Q|K]`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import JointNorm, Rotary
from megatron_lite.kernels.triton_backend.half_heads import head_start, load_halves, load_scales, tokens_per_angle
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.norms import add_partial_sums, multiprocessors
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

_CHANNELS_PER_WARP = 512
_WARPS_PER_MULTIPROCESSOR = 16


@triton.jit
def _tile(COUNT: tl.constexpr, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The heads, the channels of their first halves, and which of those exist."""
    head = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    return head, pair, (head < COUNT) & (pair < HALF)


@triton.jit
def _load_angles(
    cos_table: tl.tensor, sin_table: tl.tensor, row: tl.tensor, pair: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return load(cos_table + row * HALF + pair, pair < HALF), load(sin_table + row * HALF + pair, pair < HALF)


@triton.jit
def _joint_forward_kernel(
    qkv: tl.tensor,
    weights: tl.tuple,
    outs: tl.tuple,
    squares: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    tokens_per_angle: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    RANKS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    """On one rank it writes `squares`. On several, a launch without `outs` does, and a second one reads their sums."""
    token = tl.program_id(0).to(tl.int64)
    for part in tl.static_range(2):
        head, pair, mask = _tile(KV_HEADS if part else HEADS, HALF)
        width = (KV_HEADS if part else HEADS) * 2 * HALF
        channel = head * 2 * HALF + pair
        at = (token * (HEADS + 2 * KV_HEADS) + part * HEADS) * 2 * HALF + channel
        first, second = load_halves(qkv + at, mask, HALF)
        if RANKS == 1 or outs is None:
            total = tl.sum(first * first + second * second)
            tl.store(squares + 2 * token + part, total)
        else:
            total = tl.load(squares + 2 * token + part)
        if outs is not None:
            rstd = tl.rsqrt(total / (RANKS * width) + eps)
            first_scale, second_scale = load_scales(weights[part] + channel, mask, HALF, ZERO_CENTERED)
            first *= rstd * first_scale
            second *= rstd * second_scale
            cos, sin = _load_angles(cos_table, sin_table, token // tokens_per_angle, pair, HALF)
            out = outs[part] + token * width + channel
            tl.store(out, first * cos - second * sin, mask=mask)
            tl.store(out + HALF, second * cos + first * sin, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _joint_backward_kernel(
    qkv: tl.tensor,
    weights: tl.tuple,
    grads: tl.tuple,
    grad_strides: tl.tuple,
    squares: tl.tensor,
    projections: tl.tensor,
    grad_qkv: tl.tensor,
    partials: tl.tuple,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    tokens: tl.int64,
    batch: int,
    tokens_per_angle: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    RANKS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    """With u the standardized heads and g their gradient: grad_x = rstd * (g - u * mean(g * u)).

    On several ranks, a launch without `grad_qkv` writes the `projections`, g . u, and a second one reads their sums.
    Each program takes a fixed share of the tokens and writes its own partial sums of the weights' gradients.
    """
    program = tl.program_id(0).to(tl.int64)
    for part in tl.static_range(2):
        head, pair, mask = _tile(KV_HEADS if part else HEADS, HALF)
        width = (KV_HEADS if part else HEADS) * 2 * HALF
        channel = head * 2 * HALF + pair
        first_scale, second_scale = load_scales(weights[part] + channel, mask, HALF, ZERO_CENTERED)
        first_sum = tl.zeros(mask.shape, tl.float32)
        second_sum = tl.zeros(mask.shape, tl.float32)
        for token in range(program, tokens, tl.num_programs(0)):
            at = (token * (HEADS + 2 * KV_HEADS) + part * HEADS) * 2 * HALF + channel
            rstd = tl.rsqrt(tl.load(squares + 2 * token + part) / (RANKS * width) + eps)
            first, second = load_halves(qkv + at, mask, HALF)
            first *= rstd
            second *= rstd
            grad = head_start(grads[part], grad_strides[part], token, batch, head.to(tl.int64)) + pair
            turned_first, turned_second = load_halves(grad, mask, HALF)
            cos, sin = _load_angles(cos_table, sin_table, token // tokens_per_angle, pair, HALF)
            grad_first = turned_first * cos + turned_second * sin
            grad_second = turned_second * cos - turned_first * sin
            first_sum += grad_first * first
            second_sum += grad_second * second
            grad_first *= first_scale
            grad_second *= second_scale
            if RANKS == 1 or grad_qkv is None:
                projection = tl.sum(grad_first * first + grad_second * second)
            else:
                projection = tl.load(projections + 2 * token + part)
            if grad_qkv is None:
                tl.store(projections + 2 * token + part, projection)
            else:
                along = projection / (RANKS * width)
                tl.store(grad_qkv + at, (grad_first - first * along) * rstd, mask=mask)
                tl.store(grad_qkv + at + HALF, (grad_second - second * along) * rstd, mask=mask)
                if part == 1:
                    # V has as many heads as K, and its gradient only moves.
                    grad_v = head_start(grads[2], grad_strides[2], token, batch, head.to(tl.int64)) + pair
                    tl.store(grad_qkv + at + width, tl.load(grad_v, mask=mask), mask=mask)
                    tl.store(grad_qkv + at + width + HALF, tl.load(grad_v + HALF, mask=mask), mask=mask)
        if partials is not None:
            tl.store(partials[part] + program * width + channel, first_sum, mask=mask)
            tl.store(partials[part] + program * width + channel + HALF, second_sum, mask=mask)


def _warps(qkv: Tensor, norm: JointNorm) -> int:
    return triton.next_power_of_2(count_tiles(norm.heads * qkv.shape[3], _CHANNELS_PER_WARP))


def _constants(qkv: Tensor, norm: JointNorm) -> tuple[float, ...]:
    """The arguments of both kernels from `eps` on."""
    return float(norm.eps), norm.heads, norm.kv_heads, qkv.shape[3] // 2, norm.ranks, norm.zero_centered


def _new_sums(qkv: Tensor) -> Tensor:
    return qkv.new_empty((qkv.shape[:2].numel(), 2), dtype=torch.float32)


def joint_norm_squares(qkv: Tensor, norm: JointNorm) -> Tensor:
    squares = _new_sums(qkv)
    tensors = qkv, None, None, squares, None, None
    launch(_joint_forward_kernel, (len(squares),), *tensors, 1, *_constants(qkv, norm), num_warps=_warps(qkv, norm))
    return squares


def joint_norm_forward(
    qkv: Tensor, weights: tuple[Tensor, Tensor], squares: Tensor | None, rotary: Rotary, norm: JointNorm
) -> tuple[Tensor, Tensor, Tensor]:
    length, batch, _, size = qkv.shape
    q = qkv.new_empty((length, batch, norm.heads, size))
    k = qkv.new_empty((length, batch, norm.kv_heads, size))
    if squares is None:
        squares = _new_sums(qkv)
    launch(
        _joint_forward_kernel,
        (length * batch,),
        *(qkv, weights, (q, k), squares, rotary.cos.contiguous(), rotary.sin.contiguous()),
        *(tokens_per_angle(rotary, batch), *_constants(qkv, norm)),
        num_warps=_warps(qkv, norm),
    )
    return q, k, squares


def _backward_programs(qkv: Tensor, norm: JointNorm) -> int:
    return min(qkv.shape[:2].numel(), multiprocessors(qkv.device) * _WARPS_PER_MULTIPROCESSOR // _warps(qkv, norm))


def _launch_backward(
    grads: tuple[Tensor, ...], qkv: Tensor, weights: tuple[Tensor, Tensor], rotary: Rotary, norm: JointNorm, *rest: Any
) -> None:
    """`rest` are the kernel's arguments from `squares` to `partials`."""
    length, batch = qkv.shape[:2]
    grads = tuple(grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads)
    launch(
        _joint_backward_kernel,
        (_backward_programs(qkv, norm),),
        *(qkv, weights, grads, tuple(grad.stride() for grad in grads), *rest),
        *(rotary.cos.contiguous(), rotary.sin.contiguous(), length * batch, batch, tokens_per_angle(rotary, batch)),
        *_constants(qkv, norm),
        num_warps=_warps(qkv, norm),
    )


def joint_norm_projections(
    grads: tuple[Tensor, ...],
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    squares: Tensor,
    rotary: Rotary,
    norm: JointNorm,
) -> Tensor:
    projections = _new_sums(qkv)
    _launch_backward(grads, qkv, weights, rotary, norm, squares, projections, None, None)
    return projections


def joint_norm_backward(
    grads: tuple[Tensor, ...],
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    squares: Tensor,
    projections: Tensor | None,
    rotary: Rotary,
    norm: JointNorm,
    targets: tuple[Tensor, ...],
) -> Tensor:
    grad_qkv = torch.empty_like(qkv)
    partials = tuple(squares.new_empty((_backward_programs(qkv, norm), 1, len(target))) for target in targets)
    _launch_backward(grads, qkv, weights, rotary, norm, squares, projections, grad_qkv, partials or None)
    for sums, target in zip(partials, targets, strict=True):
        add_partial_sums(sums, (target,))
    return grad_qkv.flatten(2)
