"""LayerNorm and RMSNorm in Triton."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import SHAPES_KEPT, PreparedLaunch, launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

_TILE_ELEMENTS = 4096
# Backward holds five values for each column. Rows wider than this would spill out of the registers.
_WIDEST_BACKWARD = 8192
# The partial sums are few, so narrow tiles spread them over more multiprocessors.
_PARTIALS_TILE = (128, 32)


@triton.jit
def _row_starts(x: tl.tensor, layout: tl.tuple, row: tl.tensor) -> tl.tensor:
    return x + row // layout[0] * layout[1] + row % layout[0] * layout[2]


@triton.jit
def _load_scale(weight: tl.tensor, column: tl.tensor, width: int, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    scale = load(weight + column, column < width)
    if ZERO_CENTERED:
        scale += 1
    return scale


# `adds` is a run-time flag so that a norm with and without the sum is one binary. The compiler orders a
# reduction by the layout it picks, so two binaries need not agree in the last bit, and recompute needs that.
@triton.jit(do_not_specialize=["rows", "adds"])
def _norm_forward_kernel(
    stream: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    layout: tl.tuple,
    rows: tl.int64,
    width: int,
    adds: int,
    eps: float,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    at = row * width + column
    x = tl.load(_row_starts(stream, layout, row) + column, mask=mask, other=0.0)
    if adds != 0:
        x = (x.to(tl.float32) + load(addend + at, mask)).to(x.dtype)
        tl.store(total + at, x, mask=mask)
    centered = x.to(tl.float32)
    if means is not None:
        mean = tl.sum(centered, axis=1, keep_dims=True) / width
        tl.store(means + row, mean, mask=row < rows)
        centered = tl.where(mask, centered - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered, axis=1, keep_dims=True) / width + eps)
    tl.store(rstds + row, rstd, mask=row < rows)
    y = centered * rstd * _load_scale(weight, column, width, ZERO_CENTERED)
    if bias is not None:
        y += load(bias + column, column < width)
    tl.store(normed + at, y, mask=mask)


@triton.jit
def _norm_projections_kernel(
    grad: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    projections: tl.tensor,
    width: int,
    ZERO_CENTERED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The two sums over a row that backward needs, for rows too wide for one of its programs."""
    row = tl.program_id(0).to(tl.int64)
    mean = 0.0 if means is None else tl.load(means + row)
    along_x = tl.zeros([COLUMNS], tl.float32)
    along_ones = tl.zeros([COLUMNS], tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        column = block * COLUMNS + tl.arange(0, COLUMNS)
        x = load(_row_starts(total, layout, row) + column, column < width)
        scaled = load(grad + row * width + column, column < width)
        scaled *= _load_scale(weight, column, width, ZERO_CENTERED)
        along_x += scaled * (x - mean)
        along_ones += scaled
    tl.store(projections + 2 * row, tl.sum(along_x, axis=0) * tl.load(rstds + row))
    tl.store(projections + 2 * row + 1, tl.sum(along_ones, axis=0))


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    grad: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    projections: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    layout: tl.tuple,
    rows: tl.int64,
    width: int,
    HAS_BIAS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With u the standardized row and g = grad * scale: grad_x = rstd * (g - u * mean(g * u) - mean(g)).

    RMSNorm has no last term. Each program takes a fixed share of the rows and writes its own partial sums of
    the parameters' gradients, so the result does not depend on the order in which programs run.
    """
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scale = _load_scale(weight, column, width, ZERO_CENTERED)
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)
        live = row < rows
        mask = live[:, None] & (column < width)
        at = row[:, None] * width + column
        centered = load(_row_starts(total, layout, row[:, None]) + column, mask)
        if means is not None:
            centered -= load(means + row, live)[:, None]
        rstd = load(rstds + row, live)[:, None]
        unit = centered * rstd
        upstream = load(grad + at, mask)
        grad_weight += upstream * unit
        if HAS_BIAS:
            grad_bias += upstream
        scaled = upstream * scale
        if projections is None:
            along_x = tl.sum(scaled * unit, axis=1, keep_dims=True)
            along_ones = tl.sum(scaled, axis=1, keep_dims=True)
        else:
            along_x = load(projections + 2 * row, live)[:, None]
            along_ones = load(projections + 2 * row + 1, live)[:, None]
        result = scaled - unit * (along_x / width)
        if means is not None:
            result -= along_ones / width
        result *= rstd
        if grad_total is not None:
            result += load(grad_total + at, mask)
        tl.store(grad_x + at, result, mask=mask)
    if partials is not None:
        mine = partials + tl.program_id(0).to(tl.int64) * width * (2 if HAS_BIAS else 1) + column
        tl.store(mine, tl.sum(grad_weight, axis=0, keep_dims=True), mask=column < width)
        if HAS_BIAS:
            tl.store(mine + width, tl.sum(grad_bias, axis=0, keep_dims=True), mask=column < width)


@triton.jit(do_not_specialize=["programs"])
def _sum_partials_kernel(
    partials: tl.tensor,
    targets: tl.tuple,
    programs: int,
    width: int,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums `[programs, len(targets), width]` over its first dimension, in a fixed order, into the targets."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for index in tl.static_range(len(targets)):
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_row in range(0, programs, ROWS):
            row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
            at = (row * len(targets) + index) * width + column[None, :]
            sums += load(partials + at, (row < programs) & (column[None, :] < width))
        total = tl.sum(sums, axis=0)
        if ADDS:
            total += load(targets[index] + column, column < width)
        tl.store(targets[index] + column, total, mask=column < width)


def add_partial_sums(partials: Tensor, targets: tuple[Tensor, ...]) -> None:
    """Add the sums of `[programs, len(targets), width]` to the targets."""
    programs, _, width = partials.shape
    grid = (count_tiles(width, _PARTIALS_TILE[1]),)
    launch(_sum_partials_kernel, grid, partials, targets, programs, width, True, *_PARTIALS_TILE, num_warps=8)


def _as_rows(x: Tensor, width: int) -> tuple[Tensor, tuple[int, int, int]]:
    """`x`, copied only if it must be, and where its rows lie: (rows in a run, run stride, row stride).

    Two strides reach the heads of Q or K inside the fused `[s, b, Q|K|V]`.
    """
    if x.is_contiguous():
        return x, (1, width, 0)
    if x.dim() == 1 or x.stride(-1) != 1:
        return x.contiguous(), (1, width, 0)
    runs = x.reshape(-1, *x.shape[-2:])
    return runs, (runs.shape[1], runs.stride(0), runs.stride(1))


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


@cache
def _tile(width: int) -> _Tile:
    """For a program that holds whole rows of this width."""
    columns = triton.next_power_of_2(width)
    return _Tile(max(_TILE_ELEMENTS // columns, 1), columns, 8 if columns <= _TILE_ELEMENTS else 16)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _is_plain(x: Tensor) -> bool:
    """Whether Triton specializes a kernel for `x` as it would for a new tensor."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


_Layout = tuple[int, int, int]


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare_forward(
    shape: torch.Size, layout: _Layout, adds: bool, eps: float, zero_centered: bool
) -> tuple[tuple[int, ...], PreparedLaunch]:
    """The statistics' shape, and the launch."""
    *leading, width = shape
    rows = math.prod(leading)
    tile = _tile(width)
    rest = (layout, rows, width, int(adds), float(eps), zero_centered, tile.rows, tile.columns)
    grid = (count_tiles(rows, tile.rows),)
    return (*leading, 1), PreparedLaunch(_norm_forward_kernel, grid, *rest, num_warps=tile.warps)


def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    if residual is not None and not (x.dtype == weight.dtype and _is_plain(x) and _is_plain(residual)):
        # Fusing this sum would take another binary than the one that recomputes the norm from the total.
        x = (x + residual).to(residual.dtype)
        residual = None
    shape = x.shape
    normed = weight.new_empty(shape)
    if residual is None:
        total = x
        stream, layout = _as_rows(x, shape[-1])
        # Without a sum the kernel touches neither of these, so any tensors of the same types will do.
        addend = normed
        sums = stream
    else:
        total = torch.empty_like(residual)
        stream = residual
        layout = (1, shape[-1], 0)
        addend = x
        sums = total
    by_row, forward = _prepare_forward(shape, layout, residual is not None, eps, zero_centered)
    rstd = x.new_empty(by_row, dtype=torch.float32)
    mean = None if rms else torch.empty_like(rstd)
    forward(stream, addend, weight.contiguous(), None if bias is None else bias.contiguous(), sums, normed, mean, rstd)
    return normed, total, mean, rstd


class _Backward(NamedTuple):
    """`projects` says that rows are too wide for one program. `partials` is the shape of the programs' sums."""

    projects: bool
    partials: tuple[int, int, int]
    gradients: PreparedLaunch
    sums: PreparedLaunch


@lru_cache(maxsize=SHAPES_KEPT)
def _prepare_backward(
    shape: torch.Size, layout: _Layout, device: int, has_bias: bool, zero_centered: bool, adds: bool
) -> _Backward:
    *leading, width = shape
    rows = math.prod(leading)
    projects = _tile(width).columns > _WIDEST_BACKWARD
    tile = _tile(_TILE_ELEMENTS if projects else width)
    across = count_tiles(width, tile.columns)
    # At up to 128 registers a thread, 16 warps fill a multiprocessor. More would only add partial sums.
    resident = multiprocessors(torch.device("cpu" if device < 0 else device)) * 16 // tile.warps
    programs = min(count_tiles(rows, tile.rows), max(resident // across, 1))
    rest = (layout, rows, width, has_bias, zero_centered, tile.rows, tile.columns)
    gradients = PreparedLaunch(_norm_backward_kernel, (programs, across), *rest, num_warps=tile.warps)
    sums = PreparedLaunch(
        _sum_partials_kernel,
        (count_tiles(width, _PARTIALS_TILE[1]),),
        *(programs, width, adds, *_PARTIALS_TILE),
        num_warps=8,
        group=lambda tensors: (tensors[0], tensors[1:]),
    )
    return _Backward(projects, (programs, 2 if has_bias else 1, width), gradients, sums)


def norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    zero_centered: bool,
    *,
    targets: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape = total.shape
    width = shape[-1]
    grad, weight = grad.contiguous(), weight.contiguous()
    stream, layout = _as_rows(total, width)
    plan = _prepare_backward(shape, layout, grad.get_device(), bias is not None, zero_centered, targets is not None)
    projections = None
    if plan.projects:
        projections = rstd.new_empty(rstd.numel(), 2)
        inputs = (grad, stream, layout, weight, mean, rstd, projections, width, zero_centered, _TILE_ELEMENTS)
        launch(_norm_projections_kernel, (rstd.numel(),), *inputs, num_warps=8)

    grad_weight = grad_bias = None
    if targets is None:
        grad_weight = weight.new_empty(width)
        grad_bias = None if bias is None else bias.new_empty(width)
        targets = (grad_weight,) if grad_bias is None else (grad_weight, grad_bias)
    if grad_total is not None:
        grad_total = grad_total.contiguous()
    grad_x = total.new_empty(shape)
    partials = rstd.new_empty(plan.partials) if targets else None
    plan.gradients(grad, grad_total, stream, weight, mean, rstd, projections, grad_x, partials)
    if partials is not None:
        plan.sums(partials, *targets)
    return grad_x, grad_weight, grad_bias
