"""Which samples each step of a run reads, through all its changes of batch and sequence length."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.architecture.requirements import require
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.job import JobConfig
from megatron_lite.config.phases import next_phase


class Stride(NamedTuple):
    """Steps that are alike. They follow `iteration` steps, which have consumed `samples` and `tokens`.

    `batch` is 0 where a checkpoint does not tell it.
    """

    iteration: int
    samples: int
    tokens: int
    batch: int
    seq_length: int
    skipped: bool = False


class PhaseStart(NamedTuple):
    """`job` holds for the steps after `iteration`."""

    iteration: int
    job: JobConfig


@dataclass(frozen=True)
class RunTimeline:
    """The first stride starts the run, and the last has no end."""

    strides: tuple[Stride, ...]

    def stride_after(self, iteration: int) -> Stride:
        return self.strides[bisect_right(self.strides, iteration, key=lambda stride: stride.iteration) - 1]

    def samples_after(self, iteration: int) -> range:
        """The global batch of the step that follows `iteration`."""
        stride = self.stride_after(iteration)
        first = stride.samples + (iteration - stride.iteration) * stride.batch
        return range(first, first + stride.batch)

    def tokens_in(self, samples: int) -> int:
        """Of the run's first `samples`."""
        stride = self._stride_of(samples)
        return stride.tokens + (samples - stride.samples) * stride.seq_length

    def steps_within(self, samples: int) -> int:
        """How many steps end at or before sample number `samples`."""
        stride = self._stride_of(samples)
        return stride.iteration + (samples - stride.samples) // (stride.batch or 1)

    def _stride_of(self, sample: int) -> Stride:
        return self.strides[bisect_right(self.strides, sample, key=lambda stride: stride.samples) - 1]


def plan_steps(
    job: JobConfig, dp: int, *, past: RunTimeline | None = None, iteration: int = 0, samples: int = 0
) -> tuple[RunTimeline, list[PhaseStart]]:
    """The timeline of a run that has come so far by way of `past`, and the phases from the present one on."""
    earlier = past.strides if past else ()
    strides = [stride for stride in earlier if stride.iteration < iteration and stride.samples <= samples]
    tokens = RunTimeline(tuple(strides)).tokens_in(samples) if strides else samples * (job.training.seq_length or 0)
    if iteration and not strides:
        strides.append(Stride(0, 0, 0, 0, job.training.seq_length or 0))
    skipped = sorted(set(job.training.iterations_to_skip))
    starts = [PhaseStart(iteration, job)]
    while True:
        while job.training.phases and job.training.phases[0].has_begun(iteration, tokens):
            require(
                starts[-1].iteration < iteration,
                f"The phase {job.training.phases[0]} would begin no later than the one before it, which begins after "
                f"iteration {iteration:,}. List the phases in order, at least a step apart.",
            )
            job = next_phase(job)
            starts.append(PhaseStart(iteration, job))
        size, lasts = BatchSchedule(job.training, dp).steady_size(samples, consumed_tokens=tokens)
        next_skipped = bisect_right(skipped, iteration)
        until_skip = skipped[next_skipped] - 1 - iteration if next_skipped < len(skipped) else None
        stride = Stride(iteration, samples, tokens, size, job.training.seq_length or 0, skipped=until_skip == 0)
        if not _continues(strides, stride):
            strides.append(stride)

        steps_to_changes = []
        if lasts is not None:
            steps_to_changes.append(-(-lasts // size))
        if until_skip is not None:
            steps_to_changes.append(until_skip or 1)
        if job.training.phases:
            phase = job.training.phases[0]
            for_tokens = -(-((phase.after_tokens or 0) - tokens) // (size * (stride.seq_length or 1)))
            steps_to_changes.append(max((phase.after_iteration or 0) - iteration, for_tokens))
        if not steps_to_changes:
            return RunTimeline(tuple(strides)), starts
        steps = min(steps_to_changes)
        iteration += steps
        samples += steps * size
        tokens += steps * size * stride.seq_length


def _continues(strides: Sequence[Stride], stride: Stride) -> bool:
    if not strides:
        return False
    last = strides[-1]
    is_alike = (last.batch, last.seq_length, last.skipped) == (stride.batch, stride.seq_length, stride.skipped)
    return is_alike and last.samples + (stride.iteration - last.iteration) * last.batch == stride.samples
