"""What the benchmark and a contender's process say to each other."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.cuda.activities import Activity


class Size(NamedTuple):
    """Of a step: the job's own, or one with fewer layers or micro-batches."""

    layers: int
    micro_batches: int


class Ready(NamedTuple):
    """The contender has been built, and has trained each size of step.

    Attributes:
        sizes: The job's own first. For figures per layer, three more follow: see `per_layer`.
        bubble: The time that a pipeline idles, over the time that it works. One rank's trace does not show it.
    """

    sizes: list[Size]
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    device_bytes: int
    bubble: float


class Recording(NamedTuple):
    """Two consecutive steps, and the number of launches in a step that nothing watches."""

    first: list[Activity]
    second: list[Activity]
    unwatched_launches: int


class Failure(NamedTuple):
    traceback: str


def per_layer(values: dict[Size, float]) -> float:
    """What one more layer adds to one more micro-batch, given a figure for two depths times two batch sizes.

    That leaves out the embedding and the head, and whatever happens once in a step, such as the update.
    """
    shallow, deep = sorted({size.layers for size in values})
    few, many = sorted({size.micro_batches for size in values})
    deep_micro_batch = values[Size(deep, many)] - values[Size(deep, few)]
    shallow_micro_batch = values[Size(shallow, many)] - values[Size(shallow, few)]
    return (deep_micro_batch - shallow_micro_batch) / ((deep - shallow) * (many - few))
