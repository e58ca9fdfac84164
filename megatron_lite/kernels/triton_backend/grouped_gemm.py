"""The grouped products in Triton: one launch for all experts.

One program owns each tile of a result and sums into it in a fixed order, in fp32. An expert's programs are
consecutive, so that they find its operands in the L2 cache.

A tile is 128 x 128, and takes its operands 64 deep through three stages. That is at most 96 KiB of shared memory,
which every GPU from Ampere on has, and on an H100 lets two programs share an SM. One then multiplies while the other
fills its pipeline or writes its tile, which is much of the time when an expert has few rows.
"""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import RowGroups
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

_TILE = 128
_DEPTH = 64
_STAGES = 3
# `tl.dot` takes nothing smaller, so a LoRA rank below this is padded with zeros.
_SMALLEST_SIDE = 16
_BIAS_ROWS = 128
_BIAS_COLUMNS = 64


@triton.jit
def _rows_of(expert: tl.tensor, ends: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An expert's first row (int64), and its number of rows."""
    first = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    return first.to(tl.int64), tl.load(ends + expert) - first


@triton.jit
def _add(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, load(pointer, mask) + values, mask=mask)


@triton.jit
def _grouped_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[row] = x[row] @ weight[expert] + bias[expert]`. The strides are those of an expert's matrix."""
    across = (OUTPUTS + COLUMNS - 1) // COLUMNS
    band = tl.program_id(0) // across
    # Each expert's rows are cut into bands, of which the last may be short. Find whose band this is.
    each = tl.arange(0, EXPERT_BLOCK)
    each_end = tl.load(ends + each, mask=each < EXPERTS, other=0)
    each_start = tl.load(ends + each - 1, mask=(each > 0) & (each < EXPERTS), other=0)
    bands = (each_end - each_start + ROWS - 1) // ROWS
    earlier = tl.cumsum(bands, axis=0) <= band
    expert = tl.sum(earlier.to(tl.int32))
    first, size = _rows_of(expert, ends)

    row = (band - tl.sum(tl.where(earlier, bands, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTH)
    left = x + (first + row) * INPUTS + depth[None, :]
    matrix = weight + expert.to(tl.int64) * INPUTS * OUTPUTS
    right = matrix + depth[:, None].to(tl.int64) * INPUT_STRIDE + column.to(tl.int64) * OUTPUT_STRIDE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        real = start + depth < INPUTS
        x_tile = tl.load(left, mask=(row < size) & real[None, :], other=0.0)
        weight_tile = tl.load(right, mask=real[:, None] & (column < OUTPUTS), other=0.0)
        total = tl.dot(x_tile, weight_tile, total, input_precision="ieee")
        left += DEPTH
        right += DEPTH * INPUT_STRIDE
    if bias is not None:
        total += load(bias + expert.to(tl.int64) * OUTPUTS + column, column < OUTPUTS)
    tl.store(out + (first + row) * OUTPUTS + column, total, mask=(row < size) & (column < OUTPUTS))


@triton.jit
def _grouped_gemm_weight_grad_kernel(
    target: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`target[expert] += grad[rows].T @ x[rows]`. An expert with no rows has its target neither read nor written."""
    across = (INPUTS + COLUMNS - 1) // COLUMNS
    tiles = across * ((OUTPUTS + ROWS - 1) // ROWS)
    expert = tl.program_id(0) // tiles
    first, size = _rows_of(expert, ends)
    # Knowing that the loop runs also lets the assembler overlap its products. Otherwise it waits for each.
    if size <= 0:
        return

    output = tl.program_id(0) % tiles // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTH)
    left = grad + (first + depth[None, :]) * OUTPUTS + output
    right = x + (first + depth[:, None]) * INPUTS + column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, size, DEPTH):
        real = start + depth < size
        grad_tile = tl.load(left, mask=(output < OUTPUTS) & real[None, :], other=0.0)
        x_tile = tl.load(right, mask=real[:, None] & (column < INPUTS), other=0.0)
        total = tl.dot(grad_tile, x_tile, total, input_precision="ieee")
        left += DEPTH * OUTPUTS
        right += DEPTH * INPUTS
    # Added last: tensor cores truncate, and would wear down a large sum of earlier micro-batches at every step.
    # By halves, because a whole tile of the target beside the sums takes the registers of a second program.
    first_half, second_half = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
    row_start = target + (expert.to(tl.int64) * OUTPUTS + output) * INPUTS
    half = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS // 2)[None, :]
    _add(row_start + half, first_half, (output < OUTPUTS) & (half < INPUTS))
    half += COLUMNS // 2
    _add(row_start + half, second_half, (output < OUTPUTS) & (half < INPUTS))


@triton.jit
def _grouped_bias_grad_kernel(
    target: tl.tensor,
    grad: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (OUTPUTS + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // across
    first, size = _rows_of(expert, ends)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, size, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        total += load(grad + (first + row) * OUTPUTS + column[None, :], (row < size) & (column[None, :] < OUTPUTS))
    _add(target + expert.to(tl.int64) * OUTPUTS + column, tl.sum(total, axis=0), column < OUTPUTS)


@cache
def _blocks(rows: int, columns: int, depth: int, element_size: int) -> dict[str, int]:
    """The tile and the launch options, for a `[rows, depth] @ [depth, columns]` product."""

    def side(size: int, longest: int) -> int:
        return min(max(triton.next_power_of_2(size), _SMALLEST_SIDE), longest)

    tile_rows = side(rows, _TILE)
    tile_columns = side(columns, _TILE)
    return {
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
        "DEPTH": side(depth, _DEPTH * 2 // element_size),
        # A thread holds at most 64 sums, which leaves registers for two programs on an SM.
        "num_warps": 8 if tile_rows * tile_columns > 64 * 128 else 4,
        "num_stages": _STAGES,
    }


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups, *, transposed: bool) -> Tensor:
    """Each row times its expert's matrix, or that matrix's transpose."""
    experts, height, width = weight.shape
    inputs, outputs = (width, height) if transposed else (height, width)
    blocks = _blocks(_TILE, outputs, inputs, x.element_size())
    bands = sum([count_tiles(size, _TILE) for size in groups.sizes])
    out = x.new_empty(x.shape[0], outputs)
    launch(
        _grouped_gemm_kernel,
        (bands * count_tiles(outputs, blocks["COLUMNS"]),),
        x.contiguous(),
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        out,
        groups.ends,
        EXPERTS=experts,
        EXPERT_BLOCK=1 << (experts - 1).bit_length(),
        INPUTS=inputs,
        OUTPUTS=outputs,
        INPUT_STRIDE=1 if transposed else width,
        OUTPUT_STRIDE=width if transposed else 1,
        **blocks,
    )
    return out


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups) -> Tensor:
    return _product(x, weight, bias, groups, transposed=True)


def grouped_linear_input_grad(grad: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
    return _product(grad, weight, None, groups, transposed=False)


def accumulate_grouped_weight_grad(target: Tensor, grad: Tensor, x: Tensor, groups: RowGroups) -> None:
    """`target` must be contiguous."""
    experts, outputs, inputs = target.shape
    blocks = _blocks(outputs, inputs, _DEPTH, x.element_size())
    tiles = count_tiles(outputs, blocks["ROWS"]) * count_tiles(inputs, blocks["COLUMNS"])
    tensors = (target, grad.contiguous(), x.contiguous(), groups.ends)
    launch(_grouped_gemm_weight_grad_kernel, (experts * tiles,), *tensors, INPUTS=inputs, OUTPUTS=outputs, **blocks)


def accumulate_grouped_bias_grad(target: Tensor, grad: Tensor, groups: RowGroups) -> None:
    """`target` must be contiguous."""
    experts, outputs = target.shape
    grid = (experts * count_tiles(outputs, _BIAS_COLUMNS),)
    tensors = (target, grad.contiguous(), groups.ends)
    launch(_grouped_bias_grad_kernel, grid, *tensors, OUTPUTS=outputs, ROWS=_BIAS_ROWS, COLUMNS=_BIAS_COLUMNS)
