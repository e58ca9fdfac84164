"""Casts to FP8 in Triton. With tiles, one pass finds the scales and casts. A whole tensor's scale takes another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import FP8_TILE, Fp8Matrix, Fp8Scaling
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load, tile

_ROWS_OF_A_PROGRAM = 32


@triton.jit
def _scale_for(largest: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    bits = (largest * (1 / LIMIT)).to(tl.int32, bitcast=True)
    return tl.maximum((bits + 0x007FFFFF) & 0x7F800000, 0x00800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "padded_rows", "scale_stride"])
def _cast_kernel(
    x: tl.tensor,
    largest: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.int64,
    padded_rows: tl.int64,
    scale_stride: tl.int64,
    width: int,
    LIMIT: tl.constexpr,
    SCALING: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column, mask = tile(padded_rows, width, ROWS, TILE)
    offsets = row[:, None] * width + column
    wide = load(x + offsets, mask & (row[:, None] < rows))
    across = tl.cdiv(width, TILE)
    tile_row = tl.program_id(0) // across
    tile_column = tl.program_id(0) % across
    if SCALING == "ROW_TILES":
        scale = _scale_for(tl.max(tl.abs(wide), 1), LIMIT)
        tl.store(scales + tile_column * scale_stride + row, scale, mask=row < padded_rows)
        wide *= (1 / scale)[:, None]
    elif SCALING == "SQUARE_TILES":
        scale = _scale_for(tl.max(tl.abs(wide)), LIMIT)
        tl.store(scales + tile_row * scale_stride + tile_column, scale)
        wide *= 1 / scale
    else:
        scale = _scale_for(tl.load(largest).to(tl.float32), LIMIT)
        tl.store(scales, scale, mask=tl.program_id(0) == 0)
        wide *= 1 / scale
    tl.store(values + offsets, wide.to(values.dtype.element_ty), mask=mask)


@triton.jit
def _transpose_kernel(
    source: tl.tensor,
    source_scales: tl.tensor,
    target: tl.tensor,
    target_scales: tl.tensor,
    rows: int,
    width: int,
    source_stride: int,
    target_stride: int,
    TILE: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, TILE, TILE)
    block = tl.load(source + row[:, None] * width + column, mask=mask)
    tl.store(target + column.to(tl.int64) * rows + row[:, None], block, mask=mask)
    if target_scales is not None:
        tile_row = tl.program_id(0) // tl.cdiv(width, TILE)
        tile_column = tl.program_id(0) % tl.cdiv(width, TILE)
        scale = tl.load(source_scales + tile_row * source_stride + tile_column)
        tl.store(target_scales + tile_column * target_stride + tile_row, scale)


def cast_to_fp8(matrix: Tensor, *, dtype: torch.dtype, scaling: Fp8Scaling) -> Fp8Matrix:
    matrix = matrix.contiguous()
    result = Fp8Matrix.empty(matrix, dtype, scaling)
    padded_rows, width = result.values.shape
    largest = torch.linalg.vector_norm(matrix, torch.inf) if scaling is Fp8Scaling.TENSOR else None
    program_rows = FP8_TILE if scaling is Fp8Scaling.SQUARE_TILES else _ROWS_OF_A_PROGRAM
    launch(
        _cast_kernel,
        (count_tiles(padded_rows, program_rows) * count_tiles(width, FP8_TILE),),
        matrix,
        largest,
        result.values,
        result.scales,
        len(matrix),
        padded_rows,
        result.scales.stride(1 if scaling is Fp8Scaling.ROW_TILES else 0),
        width,
        torch.finfo(dtype).max,
        scaling.name,
        program_rows,
        FP8_TILE,
        num_warps=8,
    )
    return result


def transpose_fp8(matrix: Fp8Matrix) -> Fp8Matrix:
    rows, width = matrix.values.shape
    result = Fp8Matrix.empty(matrix.values.t(), matrix.values.dtype, matrix.scaling)
    has_tiles = matrix.scaling is not Fp8Scaling.TENSOR
    launch(
        _transpose_kernel,
        (count_tiles(rows, FP8_TILE) * count_tiles(width, FP8_TILE),),
        matrix.values.view(torch.uint8),
        matrix.scales,
        result.values.view(torch.uint8),
        result.scales if has_tiles else None,
        rows,
        width,
        matrix.scales.stride(0),
        result.scales.stride(0),
        FP8_TILE,
        num_warps=8,
    )
    return result if has_tiles else result._replace(scales=matrix.scales)
