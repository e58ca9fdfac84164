"""Cross-entropy on a shard of the vocabulary, in torch."""

import torch
from torch import Tensor

from megatron_lite.kernels.precision import compute_dtype, widen
from megatron_lite.kernels.softcap import soft_cap, soft_cap_slope

# Several passes go over this many logits at a time, while they are in the processor's cache.
_CACHED_LOGITS = 1 << 18


def _rows_at_once(logits: Tensor) -> int:
    return max(_CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits), 1)


def _row_slices(logits: Tensor) -> list[slice]:
    step = _rows_at_once(logits)
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _is_copied_in_slices(logits: Tensor, softcap: float | None) -> bool:
    """A capped or widened copy of all the logits would leave the processor's cache."""
    return softcap is not None or (logits.is_cpu and logits.element_size() == 2)


def _wide_and_capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widen(logits) if softcap is None else soft_cap(widen(logits), softcap)


def _label_columns(labels: Tensor, vocab_start: int, valid: int) -> tuple[Tensor, Tensor]:
    """For each row, as `[n, 1]`: a column that is safe to index, and whether the label lies elsewhere."""
    wanted = (labels - vocab_start).unsqueeze(1)
    columns = wanted.clamp(0, valid - 1)
    return columns, columns != wanted


def cross_entropy_stats(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    valid: int,
    with_sum: bool,
    softcap: float | None = None,
    with_expectation: bool = False,
) -> Tensor:
    stats = logits.new_zeros(3, len(logits), dtype=compute_dtype(logits.dtype))
    if valid == 0:
        stats[0].fill_(-torch.inf)
        return stats
    if _is_copied_in_slices(logits, softcap):
        for part in _row_slices(logits):
            copy = _wide_and_capped(logits[part, :valid], softcap)
            stats[:, part] = cross_entropy_stats(
                copy, labels[part], vocab_start, valid, with_sum, with_expectation=with_expectation
            )
        return stats
    real = widen(logits[:, :valid])
    columns, elsewhere = _label_columns(labels, vocab_start, valid)
    stats[1] = real.gather(1, columns).masked_fill_(elsewhere, 0).squeeze(1)
    if with_sum:
        torch.sum(real, dim=1, out=stats[2])
    step, peak = _rows_at_once(real), real.new_empty(len(real), 1)
    scratch = real.new_empty(min(step, len(real)), valid)
    for rows, peaks, sums in zip(real.split(step), peak.split(step), stats[0].split(step), strict=True):
        # The clamp keeps a row of minus infinity from turning into NaN.
        torch.amax(rows, dim=1, keepdim=True, out=peaks).clamp_min_(torch.finfo(real.dtype).min)
        torch.sum(torch.sub(rows, peaks, out=scratch[: len(rows)]).exp_(), dim=1, out=sums)
    stats[0].log_().add_(peak.squeeze(1))
    if with_expectation:
        for part in _row_slices(real):
            stats[2, part] = (real[part] - stats[0, part, None]).exp_().mul_(real[part]).sum(1)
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
    logits[:, valid:].zero_()
    if valid == 0:
        return
    if _is_copied_in_slices(logits, softcap):
        for part in _row_slices(logits):
            copy = _wide_and_capped(logits[part, :valid], softcap)
            slope = None if softcap is None else soft_cap_slope(copy, softcap)
            terms = None if softmax_terms is None else softmax_terms[:, part]
            cross_entropy_grad_(
                copy, labels[part], vocab_start, valid, logsumexp[part], scale[part], hit, spread, softmax_terms=terms
            )
            logits[part, :valid] = copy if slope is None else copy.mul_(slope)
        return
    grad, logsumexp, scale = widen(logits[:, :valid]), logsumexp.unsqueeze(1), scale.unsqueeze(1)
    for part in _row_slices(grad):
        rows = grad[part].sub_(logsumexp[part])
        added = None
        if softmax_terms is not None:
            constant, slope = softmax_terms[:, part, None]
            added = torch.addcmul(constant, slope, rows)
        rows.exp_()
        if added is not None:
            added.mul_(rows)
        if spread:
            rows.sub_(spread)
        rows.mul_(scale[part])
        if added is not None:
            rows.add_(added)
    columns, elsewhere = _label_columns(labels, vocab_start, valid)
    grad.scatter_add_(1, columns, (scale * -hit).to(grad.dtype).masked_fill_(elsewhere, 0))
    if grad.dtype != logits.dtype:
        logits[:, :valid] = grad
