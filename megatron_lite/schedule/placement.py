"""Which virtual stages each pipeline rank holds. A rank's chunk c is the c-th of its stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from megatron_lite.schedule.actions import Compute, Pass


class Placement(Protocol):
    def stages_of(self, rank: int, pp: int, chunks: int) -> Sequence[int]:
        """In ascending order. Stage 0 is on rank 0."""

    def forwards(self, rank: int, pp: int, microbatches: int, chunks: int) -> list[Compute]:
        """The rank's passes in a step that has no backward, such as evaluation's."""


class Ring:
    """A micro-batch goes round the ranks once for each chunk. With 3 ranks: 0 1 2 0 1 2."""

    def stages_of(self, rank: int, pp: int, chunks: int) -> Sequence[int]:
        return range(rank, pp * chunks, pp)

    def forwards(self, rank: int, pp: int, microbatches: int, chunks: int) -> list[Compute]:
        # In groups of at most pp, a chunk's output is back at rank 0 no sooner than it is needed there.
        groups = [range(first, min(first + pp, microbatches)) for first in range(0, microbatches, pp)]
        stages = self.stages_of(rank, pp, chunks)
        return [Compute(Pass.FORWARD, stage, index) for group in groups for stage in stages for index in group]


class V:
    """A micro-batch goes down the ranks and back up, so rank 0 has both ends. With 3 ranks: 0 1 2 2 1 0."""

    def stages_of(self, rank: int, pp: int, chunks: int) -> Sequence[int]:
        return (rank, 2 * pp - 1 - rank)[:chunks]

    def forwards(self, rank: int, pp: int, microbatches: int, chunks: int) -> list[Compute]:
        stages = self.stages_of(rank, pp, chunks)
        passes = [Compute(Pass.FORWARD, stage, index) for stage in stages for index in range(microbatches)]
        # A micro-batch enters at every other tick. One of a rank's stages is odd and one even, so they never collide.
        return sorted(passes, key=lambda action: action.stage + 2 * action.microbatch)
