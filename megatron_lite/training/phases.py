"""Takes a run along its course: the batch of each step, the start of each phase, and each dataset's figures."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from megatron_lite.data import Dataset, Splits
from megatron_lite.data.digests import digests_of, indexed_sources
from megatron_lite.engine.batch import Samples
from megatron_lite.resolution.course import Course
from megatron_lite.resolution.validation_sets import ValidationSet, validation_sets
from megatron_lite.training.from_flags import Engine

# With more datasets than this, their figures would dwarf the rest of a log, so they come only with a checkpoint.
_MOST_ON_EACH_LINE = 100


class PhaseFollower:
    """Every rank has one.

    Args:
        splits: Those of the present phase.
        own: The names of the splits that a user made. They stay the same in all phases.

    Attributes:
        splits: Those of the phase that has begun last.
    """

    def __init__(
        self, engine: Engine, course: Course, splits: Splits, say: Callable[[str], None], *, own: Collection[str] = ()
    ) -> None:
        self.splits = splits
        self.last_iteration = course.last_iteration
        self._engine = engine
        self._course = course
        self._first_splits = splits
        self._own: dict[str, Dataset] = {name: getattr(splits, name) for name in own}
        self._say = say
        self._number = 0
        self._sets: list[ValidationSet] | None = None
        self.begin(0)

    def iterations_by_phase(self, stop: int) -> Iterator[tuple[int, range]]:
        """Each phase's number, and the iterations up to `stop` that its steps follow."""
        starts = [phase.iteration for phase in self._course.phases]
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], stop], strict=True)):
            if start < stop:
                yield number, range(start, min(end, stop))

    def begin(self, number: int) -> None:
        """No batch of this phase may have been loaded, and none of the last may still be loading."""
        start, job = self._course.phases[number]
        splits = self._course.splits_of(number, self._first_splits)._replace(**self._own)
        self._engine.begin_phase(job, digests=digests_of(indexed_sources(splits)) if number else None)
        self._engine.job.data.fingerprint = splits.fingerprint
        self.splits = self._course.in_order(splits)
        self._number = number
        self._sets = None
        if number:
            self._say(f"The phase after iteration {start:,} begins.")

    def batch_after(self, iteration: int) -> Samples:
        return Samples(self.splits.train, self._course.history.timeline.samples_after(iteration))

    def skips_after(self, iteration: int) -> bool:
        return self._course.history.timeline.stride_after(iteration).skipped

    def skip_step(self) -> None:
        engine = self._engine
        engine.consumed_samples += len(self._course.history.timeline.samples_after(engine.iteration))
        engine.iteration += 1
        self._say(f"Passed over iteration {engine.iteration}, as --iterations-to-skip asks.")

    def validation_sets(self) -> list[ValidationSet]:
        """Empty unless each dataset is to be validated alone."""
        if self._sets is None:
            self._sets = validation_sets(self._course, self._number, self._say)
        return self._sets

    def consumed(self) -> dict[str, float]:
        """The tokens and epochs that each dataset has given so far, if it is time to log them."""
        engine = self._engine
        order = self._course.history.order
        interval = engine.job.checkpoint.save_interval
        is_saved = engine.iteration == self.last_iteration or (interval and engine.iteration % interval == 0)
        if len(order.members) > _MOST_ON_EACH_LINE and not is_saved:
            return {}
        figures: dict[str, float] = {}
        for number, (tokens, epochs) in order.consumed(engine.consumed_samples).items():
            member = order.members[number]
            figures[f"tokens/{member.name}"] = tokens
            if member.checksum:  # Otherwise its size is a guess.
                figures[f"epochs/{member.name}"] = epochs
        return figures
