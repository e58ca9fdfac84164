"""KL(teacher, student) on a shard of the vocabulary, in torch."""

import torch
from torch import Tensor

from megatron_lite.kernels.precision import compute_dtype, widen
from megatron_lite.kernels.softcap import soft_cap, soft_cap_slope

# Rows are widened a few at a time: on a CPU so that they stay in its cache, and elsewhere to bound their memory.
_LOGITS_ON_CPU = 1 << 17
_LOGITS_ELSEWHERE = 1 << 24


def _row_slices(logits: Tensor) -> list[slice]:
    step = max((_LOGITS_ON_CPU if logits.is_cpu else _LOGITS_ELSEWHERE) // logits.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widen(logits) if softcap is None else soft_cap(widen(logits), softcap)


def divergence_stats(
    student: Tensor,
    teacher: Tensor,
    valid: int,
    temperature: float,
    student_softcap: float | None,
    teacher_softcap: float | None,
) -> Tensor:
    stats = student.new_zeros(3, len(student), dtype=compute_dtype(student.dtype))
    if valid == 0:
        stats[:2].fill_(-torch.inf)
        return stats
    for part in _row_slices(student):
        ours = _capped(student[part, :valid], student_softcap) / temperature
        theirs = _capped(teacher[part, :valid], teacher_softcap) / temperature
        stats[0, part] = ours.logsumexp(1)
        stats[1, part] = theirs.logsumexp(1)
        stats[2, part] = theirs.softmax(1).mul_(theirs.sub_(ours)).sum(1)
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
    for part in _row_slices(student):
        capped = _capped(student[part, :valid], student_softcap)
        ours = (capped / temperature).sub_(logsumexps[0, part, None]).exp_()
        theirs = (_capped(teacher[part, :valid], teacher_softcap) / temperature).sub_(logsumexps[1, part, None]).exp_()
        grad = ours.sub_(theirs).mul_(scale[part, None] / temperature)
        if student_softcap is not None:
            grad.mul_(soft_cap_slope(capped, student_softcap))
        out[part, :valid] = grad
    out[:, valid:].zero_()
