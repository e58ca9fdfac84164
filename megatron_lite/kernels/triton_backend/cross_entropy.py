"""Cross-entropy on a shard of the vocabulary, in Triton.

Loads are masked by the padded width and the padding is dropped afterwards: a mask at an odd `valid`,
such as GPT-2's 50,257, would rule out vector loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import load, tile, tiling

_STATS_COLUMNS = 4096
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def soft_cap(x: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        # Triton has no tanh of its own. This form cannot overflow, and it keeps a NaN.
        decay = tl.exp(tl.abs(x) * (-2.0 / SOFTCAP))
        size = (1 - decay) / (1 + decay) * SOFTCAP
        x = tl.where(x < 0, -size, size)
    return x


@triton.jit(do_not_specialize=["rows", "vocab_start", "valid"], do_not_specialize_on_alignment=["labels"])
def _cross_entropy_stats_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    rows: tl.int64,
    width: int,
    vocab_start: tl.int64,
    valid: int,
    WITH_SUM: tl.constexpr,
    WITH_EXPECTATION: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    # Each lane keeps its own running logsumexp, as peak + log(mass), so the loop needs no reduction.
    peak = tl.full([COLUMNS], LOWEST, tl.float32)
    mass = tl.zeros([COLUMNS], tl.float32)
    total = tl.zeros([COLUMNS], tl.float32)
    for block in range(tl.cdiv(valid, COLUMNS)):
        column = block * COLUMNS + tl.arange(0, COLUMNS)
        x = soft_cap(load(logits + column, column < width), SOFTCAP)
        if WITH_SUM:
            total += tl.where(column < valid, x, 0.0)
        term = tl.where(column < valid, x, 0.0)
        x = tl.where(column < valid, x, float("-inf"))
        # Of the old peak and x, the larger has the factor 1, which leaves one exponential to compute.
        ratio = tl.exp(-tl.abs(x - peak))
        mass = tl.where(x > peak, mass * ratio + 1, mass + ratio)
        if WITH_EXPECTATION:
            total = tl.where(x > peak, total * ratio + term, total + ratio * term)
        peak = tl.maximum(peak, x)
    top = tl.max(peak, axis=0)
    label = tl.load(labels + row) - vocab_start
    whole_mass = tl.sum(mass * tl.exp(peak - top), axis=0)
    if WITH_EXPECTATION:  # The mass is at least 1, unless there is no column.
        total *= tl.exp(peak - top) / tl.maximum(whole_mass, 1.0)
    tl.store(stats + row, top + tl.log(whole_mass))
    tl.store(stats + row + rows, soft_cap(load(logits + label, (label >= 0) & (label < valid)), SOFTCAP))
    tl.store(stats + row + 2 * rows, tl.sum(total, axis=0))


@triton.jit(
    do_not_specialize=["rows", "vocab_start", "valid"],
    do_not_specialize_on_alignment=["labels", "logsumexp", "scale", "softmax_terms"],
)
def _cross_entropy_grad_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    logsumexp: tl.tensor,
    scale: tl.tensor,
    softmax_terms: tl.tensor,
    rows: tl.int64,
    width: int,
    vocab_start: tl.int64,
    valid: int,
    hit: float,
    spread: float,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    at = logits + row[:, None] * width + column
    label = tl.load(labels + row, mask=row < rows, other=0)[:, None] - vocab_start
    x = soft_cap(load(at, mask), SOFTCAP)
    log_softmax = x - load(logsumexp + row, row < rows)[:, None]
    softmax = tl.exp(log_softmax)
    grad = (softmax - tl.where(column == label, hit, 0.0) - spread) * load(scale + row, row < rows)[:, None]
    if softmax_terms is not None:
        constant = load(softmax_terms + row, row < rows)[:, None]
        slope = load(softmax_terms + rows + row, row < rows)[:, None]
        grad += softmax * (constant + slope * log_softmax)
    if SOFTCAP is not None:
        grad *= 1 - (x / SOFTCAP) * (x / SOFTCAP)
    tl.store(at, tl.where(column < valid, grad, 0.0), mask=mask)


def cross_entropy_stats(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    valid: int,
    with_sum: bool,
    softcap: float | None = None,
    with_expectation: bool = False,
) -> Tensor:
    rows, width = logits.shape
    stats = logits.new_empty(3, rows, dtype=torch.float32)
    launch(
        _cross_entropy_stats_kernel,
        (rows,),
        *(logits, labels.contiguous(), stats),
        *(rows, width, vocab_start, valid),
        WITH_SUM=with_sum,
        WITH_EXPECTATION=with_expectation,
        SOFTCAP=softcap,
        COLUMNS=min(triton.next_power_of_2(max(width, 1)), _STATS_COLUMNS),
        num_warps=8,
    )
    return stats


def cross_entropy_grad_(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    valid: int,
    logsumexp: Tensor,
    scale: Tensor,
    hit: float,
    spread: float,
    softcap: float | None = None,
    softmax_terms: Tensor | None = None,
) -> None:
    rows, width = logits.shape
    grid, blocks = tiling(rows, width)
    launch(
        _cross_entropy_grad_kernel,
        grid,
        *(logits, labels.contiguous(), logsumexp.contiguous(), scale.contiguous()),
        None if softmax_terms is None else softmax_terms.contiguous(),
        *(rows, width, vocab_start, valid, float(hit), float(spread)),
        SOFTCAP=softcap,
        **blocks,
        num_warps=8,
    )
