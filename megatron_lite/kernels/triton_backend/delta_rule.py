"""The parts of a gated delta net in Triton: the convolution, the chunks' inverse and scan, and the gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels import torch_backend
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

# The convolution's tile. Its backward leaves one partial sum of the weight's gradient for each tile of rows.
_ROWS, _CHANNELS = 64, 64
# The gated norm's tile, and how many of them a program of its backward sums over.
_NORM_ELEMENTS, _NORM_TILES = 2048, 16
# The columns of a state that one program of the scan holds. With more rows, its factors outgrow shared memory.
_STATE_COLUMNS, _MOST_STATE_ROWS = 32, 128


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Three TF32 products give fp32's precision on tensor cores."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _silu_slope(x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def _convolution_tile(channels: int, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, of the s x b, and its channels."""
    across = tl.cdiv(channels, CHANNELS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, (tl.program_id(0) % across) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _reach(places: tl.tensor, row: tl.tensor, rows: tl.int64, batch_size: int) -> tl.tensor:
    """How many tokens before it each row may see: -1 for rows past the end."""
    reach = row // batch_size
    if places is not None:
        reach = tl.minimum(reach, tl.load(places + row, mask=row < rows, other=0))
    return tl.where(row < rows, reach, -1)


@triton.jit(do_not_specialize=["rows"])
def _convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.int64,
    batch_size: int,
    channels: int,
    stride: int,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Forward; or, given `grad`, the gradient before the SiLU and this tile's share of the weight's."""
    row, channel = _convolution_tile(channels, ROWS, CHANNELS)
    real = channel < channels
    reach = _reach(places, row, rows, batch_size)[:, None]
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for lag in tl.static_range(TAPS):
        earlier = load(x + (row[:, None] - lag * batch_size) * stride + channel, (reach >= lag) & real)
        total += earlier * load(weight + channel * TAPS + TAPS - 1 - lag, real)
    here = row[:, None] * channels + channel
    mask = (reach >= 0) & real
    if grad is None:
        tl.store(out + here, total * tl.sigmoid(total), mask=mask)
    else:
        upstream = load(grad + here, mask) * _silu_slope(total)
        tl.store(out + here, upstream, mask=mask)
        sums = partial_sums + ((tl.min(row) // ROWS) * channels + channel) * TAPS
        for lag in tl.static_range(TAPS):
            earlier = load(x + (row[:, None] - lag * batch_size) * stride + channel, (reach >= lag) & real)
            tl.store(sums + TAPS - 1 - lag, tl.sum(upstream * earlier, 0), mask=real)


@triton.jit(do_not_specialize=["rows"])
def _convolution_input_grad_kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    grad_x: tl.tensor,
    rows: tl.int64,
    batch_size: int,
    channels: int,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, channel = _convolution_tile(channels, ROWS, CHANNELS)
    real = channel < channels
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for lag in tl.static_range(TAPS):
        later = row + lag * batch_size
        sees = _reach(places, later, rows, batch_size)[:, None] >= lag
        upstream = load(grad + later[:, None] * channels + channel, sees & real)
        total += upstream * load(weight + channel * TAPS + TAPS - 1 - lag, real)
    tl.store(grad_x + row[:, None] * channels + channel, total, mask=(row[:, None] < rows) & real)


def _token_rows(x: Tensor) -> Tensor:
    """`[s * b, width]`. A slice of a projection's columns is not copied."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _convolution_grid(x: Tensor) -> tuple[int]:
    return (count_tiles(x.shape[0] * x.shape[1], _ROWS) * count_tiles(x.shape[2], _CHANNELS),)


def convolution_forward(x: Tensor, weight: Tensor, places: Tensor | None) -> Tensor:
    rows = _token_rows(x)
    out = x.new_empty(x.shape)
    tensors = (rows, weight.contiguous(), places, None, out, None)
    sizes = (len(rows), *x.shape[1:], rows.stride(0), weight.shape[1], _ROWS, _CHANNELS)
    launch(_convolution_kernel, _convolution_grid(x), *tensors, *sizes, num_warps=4)
    return out


def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = _token_rows(x)
    weight = weight.contiguous()
    grid = _convolution_grid(x)
    before_silu, grad_x = x.new_empty(x.shape), x.new_empty(x.shape)
    partial_sums = x.new_empty(count_tiles(len(rows), _ROWS), *weight.shape, dtype=torch.float32)
    sizes = (len(rows), *x.shape[1:])
    tile = (weight.shape[1], _ROWS, _CHANNELS)
    tensors = (rows, weight, places, grad.contiguous(), before_silu, partial_sums)
    launch(_convolution_kernel, grid, *tensors, *sizes, rows.stride(0), *tile, num_warps=4)
    launch(_convolution_input_grad_kernel, grid, before_silu, weight, places, grad_x, *sizes, *tile, num_warps=4)
    return grad_x, partial_sums.sum(0)


@triton.jit
def _invert_kernel(matrices: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, LEVELS: tl.constexpr) -> None:
    """Inverts diagonal blocks of 2, then 4, 8...: below two inverted blocks P and Q, a block C becomes -Q C P."""
    row = tl.arange(0, SIZE)[:, None]
    column = tl.arange(0, SIZE)[None, :]
    here = tl.program_id(0).to(tl.int64) * SIZE * SIZE + row * SIZE + column
    lower = load(matrices + here, row > column)
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= _dot(_dot(inverse, corners), inverse)
    tl.store(out + here, inverse)


def invert_unit_lower(matrices: Tensor) -> Tensor:
    """Their size is a power of two, from 16."""
    size = matrices.shape[-1]
    out = matrices.new_empty(matrices.shape)
    grid = (matrices.shape[:-2].numel(),)
    launch(_invert_kernel, grid, matrices.contiguous(), out, size, size.bit_length() - 1, num_warps=4)
    return out


@triton.jit(do_not_specialize=["count"])
def _scan_kernel(
    rows: tl.tensor,
    readers: tl.tensor,
    writers: tl.tensor,
    kept: tl.tensor,
    first: tl.tensor,
    added: tl.tensor,
    states: tl.tensor,
    last: tl.tensor,
    count: int,
    heads: int,
    height: int,
    width: int,
    REVERSE: tl.constexpr,
    CHUNK: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through all the chunks."""
    head = tl.program_id(0).to(tl.int64)
    token = tl.arange(0, CHUNK)[:, None]
    key = tl.arange(0, HEIGHT)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_state = key[:, None] * width + column
    state_mask = (key[:, None] < height) & (column < width)
    state = load(first + head * height * width + in_state, state_mask)
    for step in range(count):
        index = (count - 1 - step if REVERSE else step) * heads + head
        tl.store(states + index * height * width + in_state, state, mask=state_mask)
        in_keys = (index * CHUNK + token) * height + key[None, :]
        in_rows = (index * CHUNK + token) * width + column
        written = load(rows + in_rows, column < width) + _dot(load(readers + in_keys, key[None, :] < height), state)
        tl.store(rows + in_rows, written, mask=column < width)
        state *= tl.load(kept + index)
        state += _dot(tl.trans(load(writers + in_keys, key[None, :] < height)), written)
        if added is not None:
            state += load(added + index * height * width + in_state, state_mask)
    tl.store(last + head * height * width + in_state, state, mask=state_mask)


def scan_chunks(
    rows: Tensor, readers: Tensor, writers: Tensor, kept: Tensor, state: Tensor, added: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    height, width = state.shape[-2:]
    if height > _MOST_STATE_ROWS:
        return torch_backend.scan_chunks(rows, readers, writers, kept, state, added, reverse)
    states = state.new_empty(*rows.shape[:-2], height, width)
    last = state.new_empty(state.shape)
    heads = kept.shape[1:].numel()
    tensors = (rows, readers, writers, kept, state.contiguous(), added, states, last)
    tile = (rows.shape[-2], max(triton.next_power_of_2(height), 16), _STATE_COLUMNS)
    grid = (heads, count_tiles(width, _STATE_COLUMNS))
    launch(_scan_kernel, grid, *tensors, len(rows), heads, height, width, reverse, *tile, num_warps=8, num_stages=1)
    return states, last


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    grad_gate: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.int64,
    heads: int,
    width: int,
    gate_stride: int,
    eps: float,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Forward; or, given `grad`, backward, with the gradient of `x` in `out`. A row is one head of one token."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    scale = load(weight + column, column < width)
    grad_weight = tl.zeros((ROWS, WIDTH), tl.float32)
    for number in range(TILES):
        row = ((program * TILES + number) * ROWS + tl.arange(0, ROWS))[:, None]
        here = row * width + column
        mask = (row < rows) & (column < width)
        values = load(x + here, mask)
        gates = load(gate + row // heads * gate_stride + row % heads * width + column, mask)
        rstd = tl.where(row < rows, tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps), 0.0)
        normed = values * rstd
        opened = gates * tl.sigmoid(gates)
        if grad is None:
            tl.store(out + here, normed * scale * opened, mask=mask)
        else:
            upstream = load(grad + here, mask)
            tl.store(grad_gate + here, upstream * normed * scale * _silu_slope(gates), mask=mask)
            grad_weight += upstream * opened * normed
            grad_normed = upstream * opened * scale
            along = tl.sum(grad_normed * normed, 1)[:, None] / width
            tl.store(out + here, (grad_normed - normed * along) * rstd, mask=mask)
    if grad is not None:
        tl.store(partial_sums + program * width + column, tl.sum(grad_weight, 0), mask=column < width)


def _norm_tile(x: Tensor) -> tuple[int, int]:
    width = triton.next_power_of_2(x.shape[-1])
    return max(_NORM_ELEMENTS // width, 1), width


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows = x.shape[:-1].numel()
    tile = _norm_tile(x)
    gate = _token_rows(gate)
    out = x.new_empty(x.shape)
    tensors = (x.contiguous(), gate, weight, None, out, None, None)
    sizes = (rows, *x.shape[2:], gate.stride(0), eps, 1, *tile)
    launch(_gated_norm_kernel, (count_tiles(rows, tile[0]),), *tensors, *sizes, num_warps=4)
    return out


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.shape[:-1].numel()
    tile = _norm_tile(x)
    gate = _token_rows(gate)
    programs = count_tiles(rows, tile[0] * _NORM_TILES)
    grad_x, grad_gate = x.new_empty(x.shape), gate.new_empty(x.shape)
    partial_sums = x.new_empty(programs, x.shape[-1], dtype=torch.float32)
    tensors = (x.contiguous(), gate, weight, grad.contiguous(), grad_x, grad_gate, partial_sums)
    sizes = (rows, *x.shape[2:], gate.stride(0), eps, _NORM_TILES, *tile)
    launch(_gated_norm_kernel, (programs,), *tensors, *sizes, num_warps=8)
    return grad_x, grad_gate, partial_sums.sum(0)
