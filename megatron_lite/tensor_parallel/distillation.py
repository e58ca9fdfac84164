"""Distillation's loss (arXiv 1503.02531) for the fused head. Only one chunk of each model's logits exists at a time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from megatron_lite import kernels
from megatron_lite.comm.autograd import gathered
from megatron_lite.kernels.divergence import Softening, divergence_grad_, divergence_stats
from megatron_lite.tensor_parallel.cross_entropy import CrossEntropy


class TeacherLogits(NamedTuple):
    """What they are made from: the flat `tokens` `[s * b, h]`, and this rank's rows of the head's `weight`."""

    tokens: Tensor
    weight: Tensor
    softcap: float | None


@dataclass(kw_only=True)
class Distillation:
    """The `ChunkLoss` alpha x temperature squared x KL(teacher, student) + (1 - alpha) x the labels' cross-entropy.

    `divergences` and `cross_entropies` collect the two by chunk, before their factors.
    """

    teacher: TeacherLogits
    cross_entropy: CrossEntropy
    temperature: float
    alpha: float
    divergences: list[Tensor] = field(default_factory=list)
    cross_entropies: list[Tensor] = field(default_factory=list)

    def __call__(self, logits: Tensor, rows: slice, scale: Tensor | None) -> Tensor:
        vocabulary = self.cross_entropy.vocabulary
        _, valid = vocabulary.bounds
        softening = Softening(self.temperature, vocabulary.softcap, self.teacher.softcap)
        teacher = kernels.linear(self.teacher.tokens[rows], self.teacher.weight)
        by_rank = gathered(divergence_stats(logits, teacher, valid, softening).unsqueeze(0), vocabulary.group)
        logsumexps = by_rank[:, :2].logsumexp(0)
        expected_gap = (by_rank[:, 1].softmax(0) * by_rank[:, 2]).sum(0)
        divergence = expected_gap + (logsumexps[0] - logsumexps[1])
        weight = self.alpha * self.temperature**2

        if scale is not None and (self.alpha < 1 or self.cross_entropy.z_loss_coeff):
            # Both gradients are made from the student's logits, so the first goes where the teacher's were.
            divergence_grad_(logits, teacher, valid, softening, logsumexps, scale * weight, out=teacher)
            cross_entropy = self.cross_entropy(logits, rows, scale, share=1 - self.alpha)
            logits.add_(teacher)
        else:
            cross_entropy = self.cross_entropy(logits, rows, None)
            if scale is not None:
                divergence_grad_(logits, teacher, valid, softening, logsumexps, scale * weight, out=logits)
        self.divergences.append(divergence)
        self.cross_entropies.append(cross_entropy)
        return weight * divergence + (1 - self.alpha) * cross_entropy
