"""The size of each step's batch, and the length of the run."""

from __future__ import annotations

from dataclasses import dataclass

from megatron_lite.config.counts import parse_batch_steps
from megatron_lite.config.job import TrainingConfig


@dataclass(frozen=True)
class BatchSchedule:
    """The batches of one phase. `config.timeline` strings a run's phases together."""

    training: TrainingConfig
    dp: int

    @property
    def full_size(self) -> int:
        if self._steps:
            return self._steps[-1][1]
        return self.training.global_batch_size or self.training.micro_batch_size * self.dp

    @property
    def _steps(self) -> tuple[tuple[int, int], ...]:
        text = self.training.step_batch_size_schedule
        return parse_batch_steps(text) if text else ()

    def size(self, consumed_samples: int) -> int:
        """The global batch of the step that follows `consumed_samples`."""
        return self.steady_size(consumed_samples)[0]

    def steady_size(self, consumed_samples: int, *, consumed_tokens: int | None = None) -> tuple[int, int | None]:
        """That batch, and after how many more samples it changes, if ever.

        Args:
            consumed_tokens: Needed only if earlier samples had another length.
        """
        if self._steps:
            (size, _), *later = self._scheduled_sizes(consumed_samples, consumed_tokens)
            return size, later[0][1] if later else None
        start, increment, samples = self.training.rampup_batch_size or (0, 0, 0)
        if consumed_samples >= samples or start == self.full_size:
            return self.full_size, None
        rises = (self.full_size - start) // increment
        risen = consumed_samples * rises // samples
        next_rise = -(-(risen + 1) * samples // rises)
        return start + risen * increment, next_rise - consumed_samples

    def sizes_to_divide(self) -> list[int]:
        """The micro-batches of all replicas must divide each of these."""
        if self._steps:
            return self.scheduled_sizes_to_come()
        return [self.full_size, *self.training.rampup_batch_size[:2]]

    def scheduled_sizes_to_come(self) -> list[int]:
        """Those of --step-batch-size-schedule that a resumed run has not left behind."""
        sizes = self._scheduled_sizes(self.training.resumed_samples, self.training.resumed_tokens)
        return [size for size, _ in sizes]

    def _scheduled_sizes(self, consumed_samples: int, consumed_tokens: int | None) -> list[tuple[int, int]]:
        """The present size and the later ones, each with the samples until it. Megatron-LM rounds those down too."""
        length = self.training.seq_length or 1
        tokens = consumed_samples * length if consumed_tokens is None else consumed_tokens
        sizes = [(size, (threshold - tokens) // length) for threshold, size in self._steps]
        return sizes[sum(wait <= 0 for _, wait in sizes) - 1 :]

    def last_iteration(self, iteration: int = 0, consumed_samples: int = 0) -> int:
        """Where a run that has come this far ends."""
        samples = self.training.train_samples
        if samples is None:
            return self.training.train_iters or 0
        if self._steps and samples > consumed_samples:  # As in Megatron-LM, only such a run may go past its samples.
            return iteration + self.steps_within(samples - 1, consumed_samples) + 1
        return iteration + self.steps_within(samples, consumed_samples)

    def steps_within(self, samples: int, consumed_samples: int) -> int:
        """How many more steps end at or before sample number `samples`."""
        steps = 0
        while True:
            size, lasts = self.steady_size(consumed_samples)
            fitting = max(samples - consumed_samples, 0) // size
            if lasts is None or fitting * size < lasts:
                return steps + fitting
            steady = -(-lasts // size)
            steps += steady
            consumed_samples += steady * size
