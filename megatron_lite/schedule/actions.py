"""What schedules and programs are made of."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias


class Pass(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"  # The gradients of inputs and weights together.
    BACKWARD_INPUT = "backward-input"
    BACKWARD_WEIGHT = "backward-weight"


class Compute(NamedTuple):
    """One pass of one micro-batch through one virtual stage."""

    kind: Pass
    stage: int
    microbatch: int


class Message(NamedTuple):
    """An activation, or its gradient if `backward`, as one of its two ends sees it.

    `stage` is the virtual stage that consumes it, and `peer` the pipeline rank at the other end.
    """

    backward: bool
    stage: int
    microbatch: int
    peer: int


class Exchange(NamedTuple):
    """Messages that start as one batch and complete as a whole."""

    sends: tuple[Message, ...]
    receives: tuple[Message, ...]


# Both are indexed by pipeline rank.
Schedule: TypeAlias = Sequence[Sequence[Compute]]
Program: TypeAlias = tuple[tuple[Compute | Exchange, ...], ...]


def count_stages(schedule: Schedule) -> int:
    """The number of virtual stages."""
    return 1 + max(action.stage for actions in schedule for action in actions)


def ranks_of_stages(schedule: Schedule) -> dict[int, int]:
    """The pipeline rank that runs each virtual stage."""
    return {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}
