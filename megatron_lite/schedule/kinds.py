"""The table of schedules. The rest of the code asks a schedule's declaration, and never tests its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from megatron_lite.errors import ConfigError
from megatron_lite.schedule import orders
from megatron_lite.schedule.actions import Compute
from megatron_lite.schedule.placement import Placement, Ring, V


@dataclass(frozen=True, kw_only=True)
class ScheduleKind:
    """What a schedule declares. Calling it calls its generator.

    Attributes:
        generator: From (rank, pp, microbatches, chunks), that rank's passes in order.
        most_live: From the same, a bound on the (chunk, micro-batch) pairs whose activations the rank holds at once.
        placement: Which rank holds each stage.
        chunks: On each rank of a pipeline. Without a pipeline there is one.
        any_chunks: `chunks` is only a default.
        most_deferred: From a rank, the most weight passes that wait there. None if no backward pass is split.
        bubble: Its idle time over 1F1B's, times its chunks, when all passes take as long. The planner's search ranks
            candidates by this before it simulates the best. None keeps the schedule out of the search.
    """

    generator: Callable[[int, int, int, int], Iterable[Compute]]
    most_live: Callable[[int, int, int, int], int]
    placement: Placement = field(default_factory=Ring)
    chunks: int = 1
    any_chunks: bool = False
    most_deferred: Callable[[int], int] | None = None
    bubble: float | None = None

    def __call__(self, rank: int, pp: int, microbatches: int, chunks: int) -> Iterable[Compute]:
        return self.generator(rank, pp, microbatches, chunks)

    @property
    def defers_weights(self) -> bool:
        return self.most_deferred is not None

    def live(self, rank: int, pp: int, microbatches: int, chunks: int) -> int:
        """`most_live`, or all that a short step has."""
        return min(self.most_live(rank, pp, microbatches, chunks), microbatches * chunks)


def _interleaved_live(rank: int, pp: int, microbatches: int, chunks: int) -> int:
    """With whole groups of pp micro-batches."""
    return pp - rank if chunks == 1 else (chunks - 1) * pp + 2 * (pp - 1 - rank) + 1


SCHEDULES: Mapping[str, ScheduleKind] = {
    "1f1b": ScheduleKind(
        generator=orders.one_f_one_b,
        most_live=lambda rank, pp, microbatches, chunks: pp - rank,
        bubble=1,
    ),
    "interleaved": ScheduleKind(
        generator=orders.interleaved,
        most_live=_interleaved_live,
        chunks=2,
        any_chunks=True,
        bubble=1,
    ),
    "zero-bubble": ScheduleKind(
        generator=orders.zero_bubble,
        most_live=lambda rank, pp, microbatches, chunks: pp,
        most_deferred=lambda rank: rank + 1,
        bubble=1 / 3,
    ),
    "gpipe": ScheduleKind(
        generator=orders.gpipe,
        most_live=lambda rank, pp, microbatches, chunks: microbatches,
    ),
    "zero-bubble-v": ScheduleKind(
        generator=orders.zero_bubble_v,
        most_live=lambda rank, pp, microbatches, chunks: 2 * pp,
        placement=V(),
        chunks=2,
        most_deferred=lambda rank: 2 * rank + 1,
        bubble=1 / 3,
    ),
}


def schedule_kind(name: str) -> ScheduleKind:
    if name not in SCHEDULES:
        raise ConfigError(f"--pipeline-schedule {name} is unknown. Choose one of {', '.join(SCHEDULES)}.")
    return SCHEDULES[name]


def default_schedule(chunks: int) -> str:
    return "interleaved" if chunks > 1 else "1f1b"


def defers_weights(name: str | None) -> bool:
    """Of a value of --pipeline-schedule. No default defers them."""
    return name is not None and schedule_kind(name).defers_weights


def check_chunks(name: str, pp: int, chunks: int) -> None:
    kind = schedule_kind(name)
    if pp > 1 and chunks != kind.chunks and not kind.any_chunks:
        runs = "one model chunk" if kind.chunks == 1 else f"{kind.chunks} model chunks"
        raise ConfigError(
            f"--pipeline-schedule {name} runs {runs} on each rank, but the virtual-stage flags "
            f"or --pipeline-split ask for {chunks}. Use --pipeline-schedule interleaved, or drop them."
        )
    if pp == 1 and chunks > 1:
        raise ConfigError(
            f"{chunks} chunks on each rank need a pipeline to interleave. "
            "Raise --pipeline-model-parallel-size above 1, or drop --num-layers-per-virtual-pipeline-stage."
        )


def generate(name: str, pp: int, microbatches: int, chunks: int = 1, forward_only: bool = False) -> list[list[Compute]]:
    """Each pipeline rank's passes, in order. Every stage takes its micro-batches in order.

        print(render(simulate(generate("1f1b", pp=4, microbatches=8))))

    Args:
        name: A value of --pipeline-schedule.
        pp: Pipeline ranks.
        microbatches: In a step, on one replica.
        chunks: Of the model, on each rank.
        forward_only: For an evaluation.
    """
    kind = schedule_kind(name)
    for count, what in ((pp, "stage"), (microbatches, "micro-batch"), (chunks, "chunk on each rank")):
        if count < 1:
            raise ConfigError(f"A pipeline needs at least one {what}, not {count}.")
    check_chunks(name, pp, chunks)
    passes_of = kind.placement.forwards if forward_only else kind.generator
    return [list(passes_of(rank, pp, microbatches, chunks)) for rank in range(pp)]
