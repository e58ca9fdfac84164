"""Rotary position embeddings in Triton. One launch moves Q, K and V, with one program for each token."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.triton_backend.launch import SHAPES_KEPT, PreparedLaunch
from megatron_lite.kernels.triton_backend.tiles import load

_TILE_ELEMENTS = 2048

_Sizes = tuple[int, ...]


@triton.jit
def _head_starts(x: tl.tensor, strides: tl.tuple, batch: int, head: tl.tensor) -> tl.tensor:
    token = tl.program_id(0).to(tl.int64)
    x += strides[4]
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
    targets: tl.tuple,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    head_counts: tl.tuple,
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


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare(
    shape: _Sizes,
    heads: _Sizes,
    sources: tuple[_Sizes, ...],
    targets: tuple[_Sizes, ...],
    tables: torch.Size | None,
    interleaved: bool,
    inverse: bool,
) -> PreparedLaunch:
    """Copies up to three tensors, rotating the first two. Each target's heads are contiguous.

    Args:
        shape: Their length, batch size and head size.
        sources, targets: Each one's strides along `[s, b, heads, d]`, and then the offset of its first element.
        tables: The shape of the rotary tables, if there are any.
    """
    length, batch, head_size = shape
    channels = triton.next_power_of_2(max(head_size, 2))
    parts = len(heads)
    return PreparedLaunch(
        _rotate_kernel,
        (length * batch,),
        *(sources, targets, heads, batch),
        batch if tables is None or tables[1] == 1 else 1,
        *(head_size, 0 if tables is None else tables[2], interleaved, inverse),
        *(max(_TILE_ELEMENTS // channels, 1), channels),
        num_warps=4,
        group=lambda tensors: (tensors[:parts], tensors[parts : 2 * parts], *tensors[2 * parts :]),
    )


def _tables(rotary: Rotary | None) -> tuple[Tensor | None, Tensor | None, torch.Size | None, bool]:
    if rotary is None:
        return None, None, None, False
    return rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.cos.shape, rotary.interleaved


def _move(sources: Sequence[Tensor], targets: Sequence[Tensor], rotary: Rotary | None, inverse: bool) -> None:
    """Between tensors of shape `[s, b, n, d]`."""
    length, batch, _, head_size = sources[0].shape
    cos, sin, *tables = _tables(rotary)
    strides = [tuple((*x.stride(), 0) for x in side) for side in (sources, targets)]
    heads = tuple(x.shape[2] for x in sources)
    _prepare((length, batch, head_size), heads, *strides, *tables, inverse)(*sources, *targets, cos, sin)


def rotate(x: Tensor, rotary: Rotary, inverse: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _move([x], [out], rotary, inverse)
    return out


def rotate_qkv(q: Tensor, k: Tensor, v: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    outs = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    _move([q, k, v], outs, rotary, inverse=False)
    return outs


def split_qkv_backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, rotary: Rotary | None) -> Tensor:
    grad_q, grad_k, grad_v = (grad.permute(1, 2, 0, 3) for grad in (grad_q, grad_k, grad_v))
    return join_heads_first(grad_q, grad_k, grad_v, rotary)


# Every layer runs the next two, so they make no view: the kernel is told where each part lies.


def _within_fused(batch: int, heads: _Sizes, head_size: int) -> tuple[_Sizes, ...]:
    """Where Q, K and V lie in a contiguous `[s, b, Q|K|V]`."""
    width = sum(heads) * head_size
    return tuple((batch * width, width, head_size, 1, first * head_size) for first in (0, heads[0], sum(heads[:2])))


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare_split(
    shape: torch.Size, heads: int, kv_heads: int, tables: torch.Size, interleaved: bool
) -> tuple[tuple[_Sizes, _Sizes], tuple[_Sizes, _Sizes], PreparedLaunch]:
    """The shape and strides of Q, those of K and V, and the launch."""
    length, batch, width = shape
    counts = (heads, kv_heads, kv_heads)
    size = width // (heads + 2 * kv_heads)
    targets = tuple((batch * count * size, count * size, size, 1, 0) for count in counts)
    move = _prepare(
        (length, batch, size), counts, _within_fused(batch, counts, size), targets, tables, interleaved, False
    )
    query, key = (((batch, n, length, size), (n * size, size, batch * n * size, 1)) for n in (heads, kv_heads))
    return query, key, move


def split_heads_first(qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    qkv = qkv.contiguous()
    cos = rotary.cos.contiguous()
    query, key, move = _prepare_split(qkv.shape, heads, kv_heads, cos.shape, rotary.interleaved)
    q, k = qkv.new_empty_strided(*query), qkv.new_empty_strided(*key)
    v = qkv.new_empty_strided(*key)
    move(qkv, qkv, qkv, q, k, v, cos, rotary.sin.contiguous())
    return q, k, v


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare_join(
    shape: torch.Size, kv_heads: int, strides: tuple[_Sizes, ...], tables: torch.Size | None, interleaved: bool
) -> tuple[_Sizes, PreparedLaunch]:
    """The result's shape, and the launch."""
    batch, heads, length, size = shape
    counts = (heads, kv_heads, kv_heads)
    sources = tuple((by_token, by_sample, by_head, step, 0) for by_sample, by_head, by_token, step in strides)
    move = _prepare(
        (length, batch, size), counts, sources, _within_fused(batch, counts, size), tables, interleaved, True
    )
    return (length, batch, sum(counts) * size), move


def join_heads_first(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, rotary: Rotary | None) -> Tensor:
    cos, sin, tables, interleaved = _tables(rotary)
    strides = grad_q.stride(), grad_k.stride(), grad_v.stride()
    shape, move = _prepare_join(grad_q.shape, grad_k.shape[1], strides, tables, interleaved)
    grad = grad_q.new_empty(shape)
    move(grad_q, grad_k, grad_v, grad, grad, grad, cos, sin)
    return grad
