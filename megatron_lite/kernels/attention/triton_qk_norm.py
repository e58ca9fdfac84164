"""RMSNorm of each query and key head, and then RoPE on its two halves, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.triton_backend.half_heads import head_start, load_halves, load_scales, tokens_per_angle
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.norms import add_partial_sums, multiprocessors
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

# Of half a head. Backward holds ten such tiles in registers.
_TILE_ELEMENTS = 1024
_WARPS = 4
_PROGRAMS_PER_MULTIPROCESSOR = 4


@triton.jit
def _standardize(
    start: tl.tensor, mask: tl.tensor, eps: float, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Both halves of some heads at a root mean square of 1, and the factor that took them there."""
    first, second = load_halves(start, mask, HALF)
    rstd = tl.rsqrt(tl.sum(first * first + second * second, axis=1, keep_dims=True) / (2 * HALF) + eps)
    # With an epsilon of 0, the rows beyond the end would be 0 times infinity.
    return tl.where(mask, first * rstd, 0.0), tl.where(mask, second * rstd, 0.0), rstd


@triton.jit(do_not_specialize=["tokens"])
def _qk_norm_forward_kernel(
    qkv: tl.tensor,
    weights: tl.tuple,
    outs: tl.tuple,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    tokens: tl.int64,
    tokens_per_angle: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A row is one head of one token. A program takes a tile of Q's rows, and one of K's if there are so many."""
    pair = tl.arange(0, PAIRS)[None, :]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for part in tl.static_range(2):
        count = HEADS if part == 0 else KV_HEADS
        if tl.program_id(0).to(tl.int64) * ROWS < tokens * count:
            token = row // count
            mask = (token < tokens) & (pair < HALF)
            head = token * (HEADS + 2 * KV_HEADS) + part * HEADS + row % count
            first, second, _ = _standardize(qkv + head * 2 * HALF + pair, mask, eps, HALF)
            first_scale, second_scale = load_scales(weights[part] + pair, pair < HALF, HALF, ZERO_CENTERED)
            first *= first_scale
            second *= second_scale
            angle = token // tokens_per_angle * HALF + pair
            cos = load(cos_table + angle, mask)
            sin = load(sin_table + angle, mask)
            out = outs[part] + row * 2 * HALF + pair
            tl.store(out, first * cos - second * sin, mask=mask)
            tl.store(out + HALF, second * cos + first * sin, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _qk_norm_backward_kernel(
    qkv: tl.tensor,
    weights: tl.tuple,
    grads: tl.tuple,
    grad_strides: tl.tuple,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    grad_qkv: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int64,
    batch: int,
    tokens_per_angle: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """With u the standardized head and g its gradient: grad_x = rstd * (g - u * mean(g * u)).

    Each program takes a fixed share of the rows and writes its own partial sums of the weights' gradients, so the
    result does not depend on the order in which programs run.
    """
    pair = tl.arange(0, PAIRS)[None, :]
    offset = tl.arange(0, ROWS).to(tl.int64)[:, None]
    start = tl.program_id(0).to(tl.int64) * ROWS
    step = tl.num_programs(0).to(tl.int64) * ROWS
    for part in tl.static_range(2):
        count = HEADS if part == 0 else KV_HEADS
        first_scale, second_scale = load_scales(weights[part] + pair, pair < HALF, HALF, ZERO_CENTERED)
        first_sum = tl.zeros([ROWS, PAIRS], tl.float32)
        second_sum = tl.zeros([ROWS, PAIRS], tl.float32)
        for first_row in range(start, tokens * count, step):
            token = (first_row + offset) // count
            head = (first_row + offset) % count
            mask = (token < tokens) & (pair < HALF)
            at = (token * (HEADS + 2 * KV_HEADS) + part * HEADS + head) * 2 * HALF + pair
            first, second, rstd = _standardize(qkv + at, mask, eps, HALF)
            grad = head_start(grads[part], grad_strides[part], token, batch, head) + pair
            turned_first, turned_second = load_halves(grad, mask, HALF)
            angle = token // tokens_per_angle * HALF + pair
            cos = load(cos_table + angle, mask)
            sin = load(sin_table + angle, mask)
            grad_first = turned_first * cos + turned_second * sin
            grad_second = turned_second * cos - turned_first * sin
            first_sum += grad_first * first
            second_sum += grad_second * second
            grad_first *= first_scale
            grad_second *= second_scale
            along = tl.sum(grad_first * first + grad_second * second, axis=1, keep_dims=True) / (2 * HALF)
            tl.store(grad_qkv + at, (grad_first - first * along) * rstd, mask=mask)
            tl.store(grad_qkv + at + HALF, (grad_second - second * along) * rstd, mask=mask)
            if part == 1:
                # V has as many heads as K, and its gradient only moves.
                grad_v = head_start(grads[2], grad_strides[2], token, batch, head) + pair
                target = grad_qkv + at + KV_HEADS * 2 * HALF
                tl.store(target, tl.load(grad_v, mask=mask), mask=mask)
                tl.store(target + HALF, tl.load(grad_v + HALF, mask=mask), mask=mask)
        if partials is not None:
            mine = partials + (tl.program_id(0).to(tl.int64) * 2 + part) * 2 * HALF + pair
            tl.store(mine, tl.sum(first_sum, axis=0, keep_dims=True), mask=pair < HALF)
            tl.store(mine + HALF, tl.sum(second_sum, axis=0, keep_dims=True), mask=pair < HALF)


def _tile(head_size: int) -> tuple[int, int]:
    """ROWS and PAIRS."""
    pairs = 1 << (head_size // 2 - 1).bit_length()
    return max(_TILE_ELEMENTS // pairs, 1), pairs


def forward(
    qkv: Tensor, weights: tuple[Tensor, Tensor], heads: int, rotary: Rotary, eps: float, *, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """Q and K, from a contiguous `[s, b, Q|K|V heads, d]`."""
    length, batch, all_heads, size = qkv.shape
    kv_heads = (all_heads - heads) // 2
    outs = qkv.new_empty((length, batch, heads, size)), qkv.new_empty((length, batch, kv_heads, size))
    rows, pairs = _tile(size)
    launch(
        _qk_norm_forward_kernel,
        (count_tiles(length * batch * max(heads, kv_heads), rows),),
        *(qkv, weights, outs, rotary.cos.contiguous(), rotary.sin.contiguous()),
        *(length * batch, tokens_per_angle(rotary, batch), eps),
        *(heads, kv_heads, size // 2, zero_centered, rows, pairs),
        num_warps=_WARPS,
    )
    return outs


def backward(
    grads: tuple[Tensor, ...],
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    rotary: Rotary,
    eps: float,
    targets: tuple[Tensor, ...],
    *,
    zero_centered: bool,
) -> Tensor:
    """The gradient of `qkv`, flattened as `[s, b, Q|K|V]`. Those of the weights are added to `targets`, if any."""
    length, batch, all_heads, size = qkv.shape
    heads, kv_heads = grads[0].shape[2], grads[1].shape[2]
    grads = tuple(grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads)
    rows, pairs = _tile(size)
    resident = multiprocessors(qkv.device) * _PROGRAMS_PER_MULTIPROCESSOR
    programs = min(count_tiles(length * batch * heads, rows), resident)
    grad_qkv = qkv.new_empty((length, batch, all_heads * size))
    partials = qkv.new_empty((programs, 2, size), dtype=torch.float32) if targets else None
    launch(
        _qk_norm_backward_kernel,
        (programs,),
        *(qkv, weights, grads, tuple(grad.stride() for grad in grads)),
        *(rotary.cos.contiguous(), rotary.sin.contiguous(), grad_qkv, partials),
        *(length * batch, batch, tokens_per_angle(rotary, batch), eps),
        *(heads, kv_heads, size // 2, zero_centered, rows, pairs),
        num_warps=_WARPS,
    )
    if partials is not None:
        add_partial_sums(partials, targets)
    return grad_qkv
