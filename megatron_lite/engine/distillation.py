"""The passes of distillation: the teacher's up to its head, and then both heads together, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.comm import ParallelContext
from megatron_lite.config.objective import ObjectiveConfig
from megatron_lite.engine.batch import LocalBatch
from megatron_lite.engine.passes import StepPasses
from megatron_lite.models import GPTModel
from megatron_lite.tensor_parallel.distillation import Distillation, TeacherLogits


class TeacherPasses(StepPasses):
    """Forward only. The last stage keeps each micro-batch's hidden states, which are far smaller than its logits."""

    def _prepare_head(self, chunk: GPTModel) -> None:
        self._hidden: dict[int, Tensor] = {}

    def _head(self, chunk: GPTModel, hidden: Tensor, microbatch: int) -> Tensor:
        self._hidden[microbatch] = hidden
        return hidden

    @torch.no_grad()
    def take_logits(self, microbatch: int) -> TeacherLogits:
        """On the last stage, once for each micro-batch, after the passes have run."""
        stage = self.num_stages - 1
        if self._residency is not None:  # The head stays whole until the teacher's next passes.
            self._residency.enter_head(stage)
        head = self._chunks[stage].output_layer
        assert head is not None
        return head.as_teacher(self._hidden.pop(microbatch))


class DistillationPasses(StepPasses):
    """`run_teacher` runs the teacher's passes on a batch.

    With no pipeline it runs just before each micro-batch. A pipeline would be idle for most of that, so there it runs
    over the whole step first.
    """

    def __init__(
        self,
        chunks: Mapping[int, GPTModel],
        context: ParallelContext,
        batch: LocalBatch,
        *,
        settings: ObjectiveConfig,
        run_teacher: Callable[[LocalBatch], TeacherPasses],
        **options: Any,
    ) -> None:
        super().__init__(chunks, context, batch, z_loss_coeff=settings.z_loss_coeff, **options)
        self._settings = settings
        self._run_teacher = run_teacher
        self._in_pipeline = self.num_stages > 1
        self._teacher = run_teacher(batch.without_routed_experts()) if self._in_pipeline else None

    def _mean_names(self) -> tuple[str, ...]:
        return ("kl", "cross_entropy", *super()._mean_names())

    def forward(self, stage: int, microbatch: int, received: Tensor | None) -> Tensor:
        if not self._in_pipeline:
            self._teacher = self._run_teacher(self._host_batch.only(microbatch).without_routed_experts())
        return super().forward(stage, microbatch, received)

    def _head(self, chunk: GPTModel, hidden: Tensor, microbatch: int) -> Tensor:
        assert chunk.output_layer is not None
        assert self._teacher is not None
        inputs = self._batch.microbatch(microbatch)
        cross_entropy = chunk.output_layer.cross_entropy(inputs["labels"].t(), z_loss_coeff=self._z_loss_coeff)
        loss = Distillation(
            teacher=self._teacher.take_logits(microbatch if self._in_pipeline else 0),
            cross_entropy=cross_entropy,
            temperature=self._settings.distill_temperature,
            alpha=self._settings.distill_alpha,
        )
        objective, losses = chunk.output_layer.fused_loss(hidden, self._token_weights[microbatch].t(), loss)
        self._count("loss", (losses * inputs["loss_mask"].t()).sum(dtype=torch.float64))
        self._count_token_mean("kl", loss.divergences, microbatch)
        self._count_token_mean("cross_entropy", loss.cross_entropies, microbatch)
        self._count_token_mean("logit_z_loss", cross_entropy.squares, microbatch)
        return objective
