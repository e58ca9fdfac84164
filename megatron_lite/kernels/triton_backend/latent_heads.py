"""Latent attention's heads in Triton, with one program for each token. Results are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.rotary import _rotate_heads
from megatron_lite.kernels.triton_backend.tiles import load

_HEADS_AT_ONCE = 16


@triton.jit
def _strided_heads(x: tl.tensor, strides: tl.tuple, batch: int, head: tl.tensor) -> tl.tensor:
    token = tl.program_id(0).to(tl.int64)
    return x + token // batch * strides[0] + token % batch * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def _contiguous_heads(x: tl.tensor, heads: int, head: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return x + (tl.program_id(0).to(tl.int64) * heads + head) * SIZE


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    channel = tl.arange(0, BLOCK)[None, :]
    mask = live & (channel < WIDTH)
    tl.store(target + channel, tl.load(source + channel, mask=mask), mask=mask)


@triton.jit
def _rotate_tails_kernel(
    x: tl.tensor,
    out: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    strides: tl.tuple,
    batch: int,
    heads: int,
    tokens_per_angle: int,
    CONTENT: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    HEADS: tl.constexpr,
    CONTENT_BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
) -> None:
    pair = tl.arange(0, TAIL_BLOCK // 2)[None, :]
    angle = (tl.program_id(0) // tokens_per_angle).to(tl.int64) * HALF + pair
    cos = load(cos_table + angle, pair < HALF)
    sin = load(sin_table + angle, pair < HALF) * (-1.0 if INVERSE else 1.0)
    for first_head in range(0, heads, HEADS):
        head = first_head + tl.arange(0, HEADS)[:, None]
        source = _strided_heads(x, strides, batch, head)
        target = _contiguous_heads(out, heads, head, CONTENT + 2 * HALF)
        _copy(source, target, head < heads, CONTENT, CONTENT_BLOCK)
        _rotate_heads(source + CONTENT, 1, target + CONTENT, head < heads, cos, sin, HALF, INTERLEAVED, TAIL_BLOCK)


@triton.jit
def _split_keys_kernel(
    by_head: tl.tensor,
    shared_key: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    heads: int,
    CONTENT: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    HEADS: tl.constexpr,
    CONTENT_BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    channel = tl.arange(0, TAIL_BLOCK)[None, :]
    shared = tl.load(shared_key + tl.program_id(0).to(tl.int64) * TAIL + channel, mask=channel < TAIL)
    for first_head in range(0, heads, HEADS):
        head = first_head + tl.arange(0, HEADS)[:, None]
        live = head < heads
        source = _contiguous_heads(by_head, heads, head, CONTENT + VALUE)
        key = _contiguous_heads(k, heads, head, CONTENT + TAIL)
        _copy(source, key, live, CONTENT, CONTENT_BLOCK)
        tl.store(key + CONTENT + channel, shared, mask=live & (channel < TAIL))
        _copy(source + CONTENT, _contiguous_heads(v, heads, head, VALUE), live, VALUE, VALUE_BLOCK)


@triton.jit
def _join_keys_kernel(
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    grad_by_head: tl.tensor,
    grad_shared: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    batch: int,
    heads: int,
    CONTENT: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    HEADS: tl.constexpr,
    CONTENT_BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    channel = tl.arange(0, TAIL_BLOCK)
    total = tl.zeros((HEADS, TAIL_BLOCK), tl.float32)
    for first_head in range(0, heads, HEADS):
        head = first_head + tl.arange(0, HEADS)[:, None]
        live = head < heads
        key = _strided_heads(grad_k, key_strides, batch, head)
        target = _contiguous_heads(grad_by_head, heads, head, CONTENT + VALUE)
        _copy(key, target, live, CONTENT, CONTENT_BLOCK)
        _copy(_strided_heads(grad_v, value_strides, batch, head), target + CONTENT, live, VALUE, VALUE_BLOCK)
        total += load(key + CONTENT + channel[None, :], live & (channel[None, :] < TAIL))
    tl.store(grad_shared + tl.program_id(0).to(tl.int64) * TAIL + channel, tl.sum(total, axis=0), mask=channel < TAIL)


def _block(width: int) -> int:
    return 1 << (width - 1).bit_length()


def _sizes(content: int, tail: int, value: int) -> dict[str, int]:
    blocks = {"CONTENT_BLOCK": _block(content), "TAIL_BLOCK": _block(tail), "VALUE_BLOCK": _block(value)}
    return {"CONTENT": content, "TAIL": tail, "VALUE": value, "HEADS": _HEADS_AT_ONCE, **blocks}


def _with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def rotate_tails(x: Tensor, rotary: Rotary, inverse: bool) -> Tensor:
    length, batch, heads, size = x.shape
    _, table_batch, half = rotary.cos.shape
    x = _with_adjacent_channels(x)
    out = x.new_empty(x.shape)
    launch(
        _rotate_tails_kernel,
        (length * batch,),
        *(x, out, rotary.cos.contiguous(), rotary.sin.contiguous()),
        *(x.stride()[:3], batch, heads, batch // table_batch),
        CONTENT=size - 2 * half,
        HALF=half,
        INTERLEAVED=rotary.interleaved,
        INVERSE=inverse,
        HEADS=_HEADS_AT_ONCE,
        CONTENT_BLOCK=_block(size - 2 * half),
        TAIL_BLOCK=_block(2 * half),
    )
    return out


def split_keys_and_values(by_head: Tensor, shared_key: Tensor, content: int) -> tuple[Tensor, Tensor]:
    length, batch, heads, size = by_head.shape
    tail = shared_key.shape[2]
    k = by_head.new_empty(length, batch, heads, content + tail)
    v = by_head.new_empty(length, batch, heads, size - content)
    sizes = _sizes(content, tail, size - content)
    launch(_split_keys_kernel, (length * batch,), by_head.contiguous(), shared_key.contiguous(), k, v, heads, **sizes)
    return k, v


def join_keys_and_values(grad_k: Tensor, grad_v: Tensor, content: int) -> tuple[Tensor, Tensor]:
    length, batch, heads, key_size = grad_k.shape
    value = grad_v.shape[3]
    grad_k, grad_v = _with_adjacent_channels(grad_k), _with_adjacent_channels(grad_v)
    grad_by_head = grad_k.new_empty(length, batch, heads, content + value)
    grad_shared = grad_k.new_empty(length, batch, key_size - content)
    launch(
        _join_keys_kernel,
        (length * batch,),
        *(grad_k, grad_v, grad_by_head, grad_shared),
        *(grad_k.stride()[:3], grad_v.stride()[:3], batch, heads),
        **_sizes(content, key_size - content, value),
    )
    return grad_by_head, grad_shared
