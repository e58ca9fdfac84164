"""KL(teacher, student) on a shard of the vocabulary, in Triton. Loads are masked as in `cross_entropy`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.cross_entropy import LOWEST, soft_cap
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import load, tile, tiling

_STATS_COLUMNS = 2048


@triton.jit
def _add_term(peak: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a running sum of exponentials below a `peak`: the new peak, the old sum's factor, and the term of x."""
    ratio = tl.exp(-tl.abs(x - peak))
    return tl.maximum(peak, x), tl.where(x > peak, ratio, 1.0), tl.where(x > peak, 1.0, ratio)


@triton.jit(do_not_specialize=["rows", "valid"])
def _divergence_stats_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    stats: tl.tensor,
    rows: tl.int64,
    width: int,
    valid: int,
    coldness: float,
    STUDENT_SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # Each lane keeps its own running sums, so the loop needs no reduction.
    our_peak = tl.full([COLUMNS], LOWEST, tl.float32)
    our_mass = tl.zeros([COLUMNS], tl.float32)
    their_peak = tl.full([COLUMNS], LOWEST, tl.float32)
    their_mass = tl.zeros([COLUMNS], tl.float32)
    gaps = tl.zeros([COLUMNS], tl.float32)
    for block in range(tl.cdiv(valid, COLUMNS)):
        column = block * COLUMNS + tl.arange(0, COLUMNS)
        ours = soft_cap(load(student + row * width + column, column < width), STUDENT_SOFTCAP) * coldness
        theirs = soft_cap(load(teacher + row * width + column, column < width), TEACHER_SOFTCAP) * coldness
        our_peak, kept, term = _add_term(our_peak, tl.where(column < valid, ours, float("-inf")))
        our_mass = our_mass * kept + term
        their_peak, kept, term = _add_term(their_peak, tl.where(column < valid, theirs, float("-inf")))
        their_mass = their_mass * kept + term
        gaps = gaps * kept + term * tl.where(column < valid, theirs - ours, 0.0)
    our_top = tl.max(our_peak, axis=0)
    tl.store(stats + row, our_top + tl.log(tl.sum(our_mass * tl.exp(our_peak - our_top), axis=0)))
    their_top = tl.max(their_peak, axis=0)
    shares = tl.exp(their_peak - their_top)
    whole_mass = tl.sum(their_mass * shares, axis=0)
    tl.store(stats + row + rows, their_top + tl.log(whole_mass))
    # The mass is at least 1, unless there is no column.
    tl.store(stats + row + 2 * rows, tl.sum(gaps * shares, axis=0) / tl.maximum(whole_mass, 1.0))


@triton.jit(do_not_specialize=["rows", "valid"], do_not_specialize_on_alignment=["logsumexps", "scale"])
def _divergence_grad_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    logsumexps: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    width: int,
    valid: int,
    coldness: float,
    STUDENT_SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    at = row[:, None] * width + column
    ours = soft_cap(load(student + at, mask), STUDENT_SOFTCAP)
    theirs = soft_cap(load(teacher + at, mask), TEACHER_SOFTCAP)
    our_softmax = tl.exp(ours * coldness - load(logsumexps + row, row < rows)[:, None])
    their_softmax = tl.exp(theirs * coldness - load(logsumexps + rows + row, row < rows)[:, None])
    grad = (our_softmax - their_softmax) * (load(scale + row, row < rows) * coldness)[:, None]
    if STUDENT_SOFTCAP is not None:
        grad *= 1 - (ours / STUDENT_SOFTCAP) * (ours / STUDENT_SOFTCAP)
    tl.store(out + at, tl.where(column < valid, grad, 0.0), mask=mask)


def divergence_stats(
    student: Tensor,
    teacher: Tensor,
    valid: int,
    temperature: float,
    student_softcap: float | None,
    teacher_softcap: float | None,
) -> Tensor:
    rows, width = student.shape
    stats = student.new_empty(3, rows, dtype=torch.float32)
    launch(
        _divergence_stats_kernel,
        (rows,),
        *(student, teacher, stats),
        *(rows, width, valid, 1 / temperature),
        STUDENT_SOFTCAP=student_softcap,
        TEACHER_SOFTCAP=teacher_softcap,
        COLUMNS=min(triton.next_power_of_2(max(width, 1)), _STATS_COLUMNS),
        num_warps=8,
    )
    return stats


def divergence_grad_(
    student: Tensor,
    teacher: Tensor,
    valid: int,
    temperature: float,
    student_softcap: float | None,
    teacher_softcap: float | None,
    logsumexps: Tensor,
    scale: Tensor,
    out: Tensor,
) -> None:
    rows, width = student.shape
    grid, blocks = tiling(rows, width)
    launch(
        _divergence_grad_kernel,
        grid,
        *(student, teacher, logsumexps.contiguous(), scale.contiguous(), out),
        *(rows, width, valid, 1 / temperature),
        STUDENT_SOFTCAP=student_softcap,
        TEACHER_SOFTCAP=teacher_softcap,
        **blocks,
        num_warps=8,
    )
