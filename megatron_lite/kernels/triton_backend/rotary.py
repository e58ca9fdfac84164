"""Rotary position embeddings in Triton. One launch moves Q, K and V, with one program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.rotary import Rotary
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import load

_TILE_ELEMENTS = 2048


@triton.jit
def _head_starts(x: tl.tensor, strides: tl.tuple, batch: int, head: tl.tensor) -> tl.tensor:
    token = tl.program_id(0).to(tl.int64)
    return x + token // batch * strides[0] + token % batch * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    step: int,
    target: tl.tensor,
    live: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    if INTERLEAVED:
        # Loading whole heads and splitting them in registers keeps the accesses contiguous.
        channel = tl.arange(0, CHANNELS)[None, :]
        mask = live & (channel < 2 * HALF)
        x = load(source + channel.to(tl.int64) * step, mask)
        first, second = tl.split(tl.reshape(x, [x.shape[0], CHANNELS // 2, 2]))
        turned = tl.interleave(first * cos - second * sin, second * cos + first * sin)
        tl.store(target + channel, turned, mask=mask)
    else:
        channel = tl.arange(0, CHANNELS // 2)[None, :]
        mask = live & (channel < HALF)
        first = load(source + channel.to(tl.int64) * step, mask)
        second = load(source + (channel + HALF).to(tl.int64) * step, mask)
        tl.store(target + channel, first * cos - second * sin, mask=mask)
        tl.store(target + channel + HALF, second * cos + first * sin, mask=mask)


@triton.jit
def _rotate_kernel(
    sources: tl.tuple,
    source_strides: tl.tuple,
    targets: tl.tuple,
    target_strides: tl.tuple,
    head_counts: tl.tuple,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    batch: int,
    tokens_per_angle: int,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    if HALF > 0:
        pair = tl.arange(0, CHANNELS // 2)[None, :]
        angle = (tl.program_id(0) // tokens_per_angle).to(tl.int64) * HALF + pair
        cos = load(cos_table + angle, pair < HALF)
        sin = load(sin_table + angle, pair < HALF) * (-1.0 if INVERSE else 1.0)
    channel = tl.arange(0, CHANNELS)[None, :]
    for part in tl.static_range(len(sources)):
        for first_head in range(0, head_counts[part], HEADS):
            head = first_head + tl.arange(0, HEADS)[:, None]
            live = head < head_counts[part]
            source = _head_starts(sources[part], source_strides[part], batch, head)
            target = _head_starts(targets[part], target_strides[part], batch, head)
            step = source_strides[part][3]
            # The third part is V, which never turns.
            if part < 2 and HALF > 0:
                _rotate_heads(source, step, target, live, cos, sin, HALF, INTERLEAVED, CHANNELS)
            if part == 2 or 2 * HALF < HEAD_SIZE:
                mask = live & (channel >= (2 * HALF if part < 2 else 0)) & (channel < HEAD_SIZE)
                kept = tl.load(source + channel.to(tl.int64) * step, mask=mask)
                tl.store(target + channel, kept, mask=mask)


def _move(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    heads: tuple[int, ...],
    rotary: Rotary | None,
    inverse: bool,
) -> None:
    """Copy up to three `[s, b, n, d]` tensors, rotating the first two. Each target's heads are contiguous."""
    length, batch, _, head_size = sources[0].shape
    channels = 1 << max(head_size - 1, 1).bit_length()
    launch(
        _rotate_kernel,
        (length * batch,),
        sources,
        tuple(map(Tensor.stride, sources)),
        targets,
        tuple(map(Tensor.stride, targets)),
        heads,
        None if rotary is None else rotary.cos.contiguous(),
        None if rotary is None else rotary.sin.contiguous(),
        batch,
        batch if rotary is None or rotary.cos.shape[1] == 1 else 1,
        HEAD_SIZE=head_size,
        HALF=0 if rotary is None else rotary.cos.shape[2],
        INTERLEAVED=rotary is not None and rotary.interleaved,
        INVERSE=inverse,
        HEADS=max(_TILE_ELEMENTS // channels, 1),
        CHANNELS=channels,
        num_warps=4,
    )


def rotate(x: Tensor, rotary: Rotary, inverse: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _move((x,), (out,), (x.shape[2],), rotary, inverse)
    return out


def rotate_qkv(q: Tensor, k: Tensor, v: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    outs = q.new_empty(q_shape), k.new_empty(k_shape), v.new_empty(v_shape)
    _move((q, k, v), outs, (q_shape[2], k_shape[2], v_shape[2]), rotary, inverse=False)
    return outs


def split_qkv_backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, rotary: Rotary | None) -> Tensor:
    length, batch, heads, head_size = grad_q.shape
    counts = (heads, grad_k.shape[2], grad_v.shape[2])
    grad = grad_q.new_empty((length, batch, sum(counts), head_size))
    _move((grad_q, grad_k, grad_v), grad.split_with_sizes(counts, 2), counts, rotary, inverse=True)
    return grad.flatten(2)
