"""The passes that end in the head's per-token outputs: for an `Objective`, and for `Engine.log_probs`.

Those outputs are a few numbers a token. So every CP rank gathers them whole and computes the same loss, and backward
keeps each rank's own share of the gradient. No objective has to know how its sequences are split.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.comm import ParallelContext, autograd
from megatron_lite.engine.batch import LocalBatch
from megatron_lite.engine.objective import MicroBatch, Objective, Sums
from megatron_lite.engine.passes import StepPasses
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.layout import context_spans
from megatron_lite.models import GPTModel
from megatron_lite.models.reward_head import no_logits

# The head scores a multiple of this many tokens. GEMM libraries keep a plan, and memory, for each shape they see.
_SCORED_UNIT = 64


class _ScoringPasses(StepPasses):
    def _token_outputs(
        self, chunk: GPTModel, hidden: Tensor, microbatch: int, *, temperature: float, with_entropy: bool
    ) -> dict[str, Tensor]:
        """Each `[b, s]`: whole sequences, with 0 where the loss mask is."""
        assert chunk.output_layer is not None
        inputs = self._batch.microbatch(microbatch)
        is_masked = inputs["loss_mask"].t() == 0
        if self._config.reward_head:
            outputs = {"scores": chunk.scores(hidden)}
        else:
            targets = int(self._host_batch.tensors["loss_mask"][microbatch].count_nonzero())
            scored = is_masked.flatten().argsort(stable=True)[: max(-(-targets // _SCORED_UNIT), 1) * _SCORED_UNIT]
            outputs = chunk.output_layer.log_probs(
                hidden, inputs["labels"].t(), scored, temperature=temperature, with_entropy=with_entropy
            )
        return {name: self._whole_sequences(local.masked_fill(is_masked, 0)) for name, local in outputs.items()}

    def _whole_sequences(self, local: Tensor) -> Tensor:
        """`[s/cp, b] -> [b, s]`."""
        cp = self._context.layout.cp
        if cp == 1:
            return local.t().contiguous()
        spans = [span for rank in range(cp) for span in context_spans(self._batch.seq_length, cp, rank)]
        runs = autograd.gather_from(local, self._context.group("cp")).split([stop - start for start, stop in spans])
        run_of_span = dict(zip(spans, runs, strict=True))
        return torch.cat([run_of_span[span].t() for span in sorted(spans)], dim=1)

    @property
    def _speaks_for_its_samples(self) -> bool:
        """All TP and CP ranks of the last stage compute the same, so one of them reports it."""
        return self._context.coordinates.tp == 0 and self._context.coordinates.cp == 0


class LogProbPasses(_ScoringPasses):
    """Forward only. On the last stage, `log_probs` collects each micro-batch's `[b, s]`."""

    def __init__(self, *args: Any, temperature: float, **options: Any) -> None:
        super().__init__(*args, **options)
        if self._config.reward_head:
            raise no_logits("The engine's model")
        self._temperature = temperature
        self.log_probs: dict[int, Tensor] = {}

    def _prepare_head(self, chunk: GPTModel) -> None:
        """There is no loss, so there is nothing to count."""

    def _head(self, chunk: GPTModel, hidden: Tensor, microbatch: int) -> Tensor:
        outputs = self._token_outputs(chunk, hidden, microbatch, temperature=self._temperature, with_entropy=False)
        self.log_probs[microbatch] = outputs["log_probs"]
        return outputs["log_probs"]

    def whole_batch(self) -> Tensor:
        """`[batch, s]`, on every rank. All ranks call this together."""
        batch = self._batch
        dtype = torch.float64 if self._config.dtype_name == "float64" else torch.float32
        whole = torch.zeros(batch.size, batch.seq_length, dtype=dtype, device=self._context.device)
        if self._speaks_for_its_samples:
            for microbatch, log_probs in self.log_probs.items():
                first = batch.first_samples[microbatch]
                count = batch.real_samples(microbatch)
                whole[first : first + count] = log_probs[:count]
        self._context.world.all_reduce(whole)
        return whole


class ObjectivePasses(_ScoringPasses):
    """The loss is the sum of the objective's, over the sum of its counts on all ranks.

    `reference` is another model's `LogProbPasses.log_probs` of the same batch, which the objective gets too.
    """

    def __init__(
        self,
        chunks: Mapping[int, GPTModel],
        context: ParallelContext,
        batch: LocalBatch,
        *,
        objective: Objective,
        reference: Mapping[int, Tensor] | None = None,
        **options: Any,
    ) -> None:
        self._objective = objective
        self._reference = reference
        self._name = type(objective).__name__
        if missing := sorted({*objective.token_fields, *objective.sample_fields} - batch.whole.keys()):
            raise DataError(f"{self._name} reads the batch's {missing[0]!r}, but the batch has none. Add it.")
        if batch.size % objective.group_size:
            raise DataError(
                f"{self._name} takes groups of {objective.group_size} samples, but the batch has {batch.size}. Give it "
                "whole groups."
            )
        super().__init__(chunks, context, batch, **options)

    def _mean_names(self) -> tuple[str, ...]:
        return ("loss", *self._objective.metrics)

    def _prepare_head(self, chunk: GPTModel) -> None:
        self._count("tokens", self._batch.tensors["loss_mask"].sum(dtype=torch.float64))
        self._counts = [
            float(self._objective.count(_real_samples(self._host_batch, n))) if self._batch.real_samples(n) else 0.0
            for n in range(self.num_microbatches)
        ]
        total = torch.full((), sum(self._counts), dtype=torch.float64, device=self._context.device)
        self._context.group("dp").all_reduce(total)
        self._loss_weight = self._loss_scale / torch.where(total > 0, total, 1)

    def _head(self, chunk: GPTModel, hidden: Tensor, microbatch: int) -> Tensor:
        objective = self._objective
        outputs = self._token_outputs(
            chunk, hidden, microbatch, temperature=objective.temperature, with_entropy=objective.needs_entropy
        )
        # Backward must run on all ranks, also where the loss is a constant or there is no real sample.
        nothing = next(iter(outputs.values()))[:0].sum()
        if self._reference is not None:
            outputs["reference_log_probs"] = self._reference[microbatch]
        count = self._batch.real_samples(microbatch)
        if not count:
            return nothing
        real_outputs = {name: values[:count] for name, values in outputs.items()}
        sums = objective.sums(real_outputs, _real_samples(self._batch, microbatch))
        self._check(sums)
        loss = sums["loss"]
        assert isinstance(loss, Tensor)
        if self._speaks_for_its_samples:
            self.result.add("loss", loss.detach())
            for name, entry in sums.items():
                total, divisor = entry if isinstance(entry, tuple) else (entry, self._counts[microbatch])
                self.result.add_to_mean(name, total, divisor)
        return loss * self._loss_weight + nothing

    def _check(self, sums: Sums) -> None:
        names = self._mean_names()
        if not isinstance(sums, Mapping) or sums.keys() != set(names):
            found = str(sorted(sums)) if isinstance(sums, Mapping) else f"a {type(sums).__name__}"
            raise ConfigError(
                f"{self._name}.sums must return a dict of {list(names)}, but returned {found}. Name each metric in "
                f"{self._name}.metrics."
            )
        for name, entry in sums.items():
            total = entry[0] if isinstance(entry, tuple) and name != "loss" else entry
            if not isinstance(total, Tensor) or total.dim():
                found = f"has the shape {list(total.shape)}" if isinstance(total, Tensor) else "is no tensor"
                raise ConfigError(
                    f"{self._name}.sums must give {name!r} as a tensor of one number, but it {found}. Sum it over the "
                    f"micro-batch: the engine divides by the step's {self._name}.count."
                )


def _real_samples(batch: LocalBatch, microbatch: int) -> MicroBatch:
    """Without the copies that fill up a batch that does not divide."""
    count = batch.real_samples(microbatch)
    documents = batch.documents[microbatch][:count] if batch.documents else [(0, batch.seq_length)] * count
    return MicroBatch({key: tensor[microbatch, :count] for key, tensor in batch.whole.items()}, documents)
