"""Activation functions in Triton."""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import SHAPES_KEPT, PreparedLaunch
from megatron_lite.kernels.triton_backend.tiles import load, tile, tiling


@triton.jit
def _value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "gelu":
        # x * Phi(x), with the constants 1 / sqrt(2) and 1 / sqrt(2 pi).
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * cdf
        slope = cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        cdf = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * cdf
        slope = cdf + value * (1 - cdf) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif KIND == "silu":
        cdf = tl.sigmoid(x)
        value = x * cdf
        slope = cdf + value * (1 - cdf)
    elif KIND == "quick_gelu":
        cdf = tl.sigmoid(1.702 * x)
        value = x * cdf
        slope = cdf + 1.702 * value * (1 - cdf)
    else:
        # Not tl.maximum, which would swallow a NaN that loss scaling needs to see.
        positive = tl.where(x <= 0, 0.0, x)
        if KIND == "relu":
            value = positive
            slope = tl.where(x <= 0, 0.0, 1.0)
        else:
            tl.static_assert(KIND == "squared_relu")
            value = positive * positive
            slope = 2 * positive
    return value, slope


@triton.jit
def _gate_value_and_slope(x: tl.tensor, KIND: tl.constexpr, CLAMP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if CLAMP is None:
        value, slope = _value_and_slope(x, KIND)
    else:
        value, slope = _value_and_slope(tl.where(x > CLAMP, CLAMP, x), KIND)
        slope = tl.where(x > CLAMP, 0.0, slope)
    return value, slope


@triton.jit
def _up_value(x: tl.tensor, CLAMP: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    if CLAMP is not None:
        x = tl.where(x > CLAMP, CLAMP, tl.where(x < -CLAMP, -CLAMP, x))
    if OFFSET != 0:
        x += OFFSET
    return x


@triton.jit(do_not_specialize=["rows"])
def _activation_forward_kernel(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    width: int,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    source = row[:, None] * width * (2 if GATED else 1) + column
    value, _ = _gate_value_and_slope(load(x + source, mask), KIND, CLAMP)
    if GATED:
        value *= _up_value(load(x + source + width, mask), CLAMP, OFFSET)
    tl.store(out + row[:, None] * width + column, value, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _activation_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    rows: tl.int64,
    width: int,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    source = row[:, None] * width * (2 if GATED else 1) + column
    upstream = load(grad + row[:, None] * width + column, mask)
    value, slope = _gate_value_and_slope(load(x + source, mask), KIND, CLAMP)
    if GATED:
        up = load(x + source + width, mask)
        slope *= _up_value(up, CLAMP, OFFSET)
        if CLAMP is not None:
            value = tl.where(tl.abs(up) > CLAMP, 0.0, value)
        tl.store(grad_x + source + width, upstream * value, mask=mask)
    tl.store(grad_x + source, upstream * slope, mask=mask)


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare(
    shape: torch.Size, kind: str, gated: bool, clamp: float | None, offset: float
) -> tuple[tuple[int, ...], PreparedLaunch, PreparedLaunch]:
    """For an input of this shape: the output's, and the launches of forward and backward."""
    *leading, inputs = shape
    rows = math.prod(leading)
    width = inputs // 2 if gated else inputs
    grid, blocks = tiling(rows, width)
    rest = (rows, width, kind, gated, clamp, offset, blocks["ROWS"], blocks["COLUMNS"])
    forward = PreparedLaunch(_activation_forward_kernel, grid, *rest, num_warps=8)
    return (*leading, width), forward, PreparedLaunch(_activation_backward_kernel, grid, *rest, num_warps=8)


def activation_forward(x: Tensor, kind: str, gated: bool, clamp: float | None = None, offset: float = 0.0) -> Tensor:
    shape, forward, _ = _prepare(x.shape, kind, gated, clamp, offset)
    out = x.new_empty(shape)
    forward(x.contiguous(), out)
    return out


def activation_backward(
    grad: Tensor, x: Tensor, kind: str, gated: bool, clamp: float | None = None, offset: float = 0.0
) -> Tensor:
    _, _, backward = _prepare(x.shape, kind, gated, clamp, offset)
    x = x.contiguous()
    grad_x = torch.empty_like(x)
    backward(grad.contiguous(), x, grad_x)
    return grad_x
