"""Bias, dropout and residual sum in Triton, with the mask of `rng.Dropout.keep`, bit for bit."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import load, tile, tiling
from megatron_lite.rng import Dropout
from megatron_lite.rng.counter import MIX_FIRST, MIX_SECOND

_MIX_FIRST = tl.constexpr(MIX_FIRST)
_MIX_SECOND = tl.constexpr(MIX_SECOND)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 15)) * _MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def _random_bits(key: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`rng.random_bits`, for int64 rows and columns that broadcast against each other."""
    low = key.to(tl.uint32)
    high = (key.to(tl.uint64) >> 32).to(tl.uint32)
    by_row = _mix(_mix(row.to(tl.uint32) ^ low) + (row >> 32).to(tl.uint32) + high)
    by_column = _mix(_mix(column.to(tl.uint32) ^ high) + low)
    return _mix(by_row ^ by_column).to(tl.int32, bitcast=True)


# The annotation fixes the key's type, which Triton would otherwise choose by the size of each value.
@triton.jit(do_not_specialize=["rows", "key", "threshold"])
def _bias_dropout_add_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    global_rows: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    width: int,
    key: tl.uint64,
    threshold: int,
    scale: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    at = row[:, None] * width + column
    value = load(x + at, mask)
    if bias is not None:
        value += load(bias + column, column < width)
    if global_rows is not None:
        bits = _random_bits(key, tl.load(global_rows + row, mask=row < rows, other=0)[:, None], column)
        value *= tl.where(bits >= threshold, scale, 0.0)
    if residual is not None:
        value += load(residual + at, mask)
    tl.store(out + at, value, mask=mask)


def _apply(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None, dtype: torch.dtype
) -> Tensor:
    *leading, width = shape = x.shape
    rows = math.prod(leading)
    out = x.new_empty(shape, dtype=dtype)
    optional = bias, residual, None if dropout is None else dropout.rows
    draw = (0, 0, 1.0) if dropout is None else (dropout.key % 2**64, dropout.threshold, dropout.scale)
    grid, blocks = tiling(rows, width)
    launch(
        _bias_dropout_add_kernel,
        grid,
        x.contiguous(),
        *(None if tensor is None else tensor.contiguous() for tensor in optional),
        out,
        rows,
        width,
        *draw,
        **blocks,
        num_warps=4,
    )
    return out


def bias_dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    return _apply(x, bias, residual, dropout, x.dtype if residual is None else residual.dtype)


def dropout_backward(grad: Tensor, dropout: Dropout, dtype: torch.dtype) -> Tensor:
    return _apply(grad, None, None, dropout, dtype)
