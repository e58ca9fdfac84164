"""The local halves of KL(teacher, student) on one shard of the vocabulary. The caller combines the shards.

Both models' logits are contiguous `[n, v_local]`, and only the first `valid` columns are real. Neither function is
recorded by autograd, or stores a softened logit.
"""

from typing import NamedTuple

from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.unrecorded import unrecorded


class Softening(NamedTuple):
    """Each model's logits are capped, if it has a cap, and then divided by the temperature."""

    temperature: float
    student_softcap: float | None = None
    teacher_softcap: float | None = None


def _check_shapes(student: Tensor, teacher: Tensor, valid: int) -> None:
    if (
        student.dim() != 2
        or student.shape != teacher.shape
        or not (student.is_contiguous() and teacher.is_contiguous())
    ):
        raise ValueError(f"expected equal contiguous matrices, not {list(student.shape)} and {list(teacher.shape)}")
    if not 0 <= valid <= student.shape[1]:
        raise ValueError(f"valid is {valid}, but the logits have {student.shape[1]} columns")


@unrecorded
def divergence_stats(student: Tensor, teacher: Tensor, valid: int, softening: Softening) -> Tensor:
    """Three statistics of each row's softened logits, as `[3, n]` in at least fp32.

    They are the student's logsumexp and the teacher's (minus infinity if there is no column), and the mean of
    teacher - student under this shard's own softmax of the teacher.
    """
    _check_shapes(student, teacher, valid)
    return backend_for(student).divergence_stats(student, teacher, valid, *softening)


@unrecorded
def divergence_grad_(
    student: Tensor,
    teacher: Tensor,
    valid: int,
    softening: Softening,
    logsumexps: Tensor,
    scale: Tensor,
    *,
    out: Tensor,
) -> Tensor:
    """Overwrite `out`, which may be either input, with the gradient of `scale` x KL for the student's logits.

    `logsumexps` is `[2, n]`: the student's and the teacher's, over the whole vocabulary. The padding gets 0.
    """
    _check_shapes(student, teacher, valid)
    backend_for(student).divergence_grad_(student, teacher, valid, *softening, logsumexps, scale, out)
    return out
