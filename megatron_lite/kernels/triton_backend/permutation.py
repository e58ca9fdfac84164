"""Permute and combine in Triton. A program holds a tile of tokens, and visits each of their slots."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load, tile, tiling


@triton.jit(do_not_specialize=["tokens"])
def _scatter_kernel(
    x: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    dots: tl.tensor,
    tokens: tl.int64,
    width: int,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[slot] = weight * x[token]`. Given `y`, also this tile's share of `x[token] . y[slot]`."""
    token, column, mask = tile(tokens, width, ROWS, COLUMNS)
    real = token < tokens
    value = load(x + token[:, None] * width + column, mask)
    for copy in tl.static_range(COPIES):
        entry = token * COPIES + copy
        at = tl.load(slots + entry, mask=real, other=0)[:, None] * width + column
        if y is not None:
            across = tl.cdiv(width, COLUMNS)
            share = tl.sum(value * load(y + at, mask), axis=1)
            tl.store(dots + entry * across + tl.program_id(0) % across, share, mask=real)
        scaled = value
        if weights is not None:
            scaled *= load(weights + entry, real)[:, None]
        tl.store(out + at, scaled, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _gather_kernel(
    y: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    width: int,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column, mask = tile(tokens, width, ROWS, COLUMNS)
    real = token < tokens
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for copy in tl.static_range(COPIES):
        entry = token * COPIES + copy
        value = load(y + tl.load(slots + entry, mask=real, other=0)[:, None] * width + column, mask)
        if weights is not None:
            value *= load(weights + entry, real)[:, None]
        total += value
    tl.store(out + token[:, None] * width + column, total, mask=mask)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _scatter(x: Tensor, slots: Tensor, weights: Tensor | None, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
    tokens, copies = slots.shape
    width = x.shape[1]
    grid, blocks = tiling(tokens, width)
    out = x.new_empty(tokens * copies, width)
    across = count_tiles(width, blocks["COLUMNS"])
    dots = None if y is None else x.new_empty(tokens, copies, across, dtype=torch.float32)
    inputs = _contiguous(x, slots, weights, y)
    launch(_scatter_kernel, grid, *inputs, out, dots, tokens, width, copies, **blocks, num_warps=4)
    return out, dots


def permute_forward(x: Tensor, slots: Tensor) -> Tensor:
    return _scatter(x, slots, None, None)[0]


def combine_forward(y: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    tokens, copies = slots.shape
    width = y.shape[1]
    grid, blocks = tiling(tokens, width)
    out = y.new_empty(tokens, width)
    inputs = _contiguous(y, slots, weights)
    launch(_gather_kernel, grid, *inputs, out, tokens, width, copies, **blocks, num_warps=4)
    return out


def combine_backward(grad: Tensor, y: Tensor | None, slots: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    grad_y, dots = _scatter(grad, slots, weights, y)
    return grad_y, None if dots is None else dots.sum(-1, dtype=weights.dtype)
