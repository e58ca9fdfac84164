"""Rank arithmetic, in Megatron's rank order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from megatron_lite.errors import ConfigError
from megatron_lite.layout.partition import Partition

_DENSE_GRID = ("tp", "cp", "dp", "pp")
_EXPERT_GRID = ("etp", "ep", "edp", "pp")


class Coordinates(NamedTuple):
    """A rank's index along every axis."""

    tp: int
    cp: int
    dp: int
    pp: int
    etp: int
    ep: int
    edp: int


@dataclass(frozen=True)
class Layout:
    """Two grids over the same ranks, fastest axis first: (tp, cp, dp, pp) and (etp, ep, edp, pp)."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1

    def __post_init__(self) -> None:
        if min(self.tp, self.cp, self.dp, self.pp, self.ep, self.etp) < 1:
            raise ConfigError(f"Every parallel size must be at least 1, but got {self}.")
        if self.stage_size % (self.ep * self.etp):
            raise ConfigError(
                f"A pipeline stage has {self.stage_size} rank(s), which --expert-model-parallel-size "
                f"{self.ep} x --expert-tensor-parallel-size {self.etp} does not divide. Lower one of "
                f"them, or launch a multiple of {self.ep * self.etp * self.pp} processes."
            )

    @classmethod
    def fit(cls, world_size: int, tp: int = 1, cp: int = 1, pp: int = 1, ep: int = 1, etp: int = 1) -> Layout:
        """The layout in which data parallelism takes the ranks that the other axes leave."""
        replica = cls(tp=tp, cp=cp, pp=pp).world_size
        if world_size % replica:
            raise ConfigError(
                f"The world size is {world_size}, but one model replica takes {replica} ranks "
                f"(--tensor-model-parallel-size {tp} x --pipeline-model-parallel-size {pp} x "
                f"--context-parallel-size {cp}). Launch a multiple of {replica} processes "
                f"(torchrun --nproc-per-node {replica}), or lower these sizes."
            )
        return cls(tp=tp, cp=cp, dp=world_size // replica, pp=pp, ep=ep, etp=etp)

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp

    @property
    def edp(self) -> int:
        return self.stage_size // (self.etp * self.ep)

    def size(self, axis: str) -> int:
        return int(getattr(self, axis))

    def rank_at(self, tp: int = 0, cp: int = 0, dp: int = 0, pp: int = 0) -> int:
        return tp + self.tp * (cp + self.cp * (dp + self.dp * pp))

    def coordinates(self, rank: int) -> Coordinates:
        if not 0 <= rank < self.world_size:
            raise ConfigError(f"Rank {rank} is outside a world of {self.world_size} rank(s).")
        strides = self._strides(_DENSE_GRID) | self._strides(_EXPERT_GRID)
        return Coordinates(**{axis: rank // stride % self.size(axis) for axis, stride in strides.items()})

    def peers(self, axes: Sequence[str], rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, itself included, in ascending order.

        The axis "ends" is the pipeline's first and last stage, which share tied weights. A stage
        between them has no peer along it.
        """
        here = self.coordinates(rank)
        strides = self._strides([axis for axis in axes if axis != "ends"])
        steps = [
            [(index - getattr(here, axis)) * stride for index in range(self.size(axis))]
            for axis, stride in strides.items()
            if axis in axes
        ]
        ends = {0, self.pp - 1}
        if "ends" in axes and here.pp in ends:
            steps.append([(stage - here.pp) * self.stage_size for stage in ends])
        return tuple(sorted(rank + sum(step) for step in itertools.product(*steps)))

    def partition(self, axes: Sequence[str]) -> list[tuple[int, ...]]:
        """Every group of peers along `axes`, ordered by first rank."""
        return list(Partition(self.world_size, partial(self.peers, axes)))

    def instances(self, axes: Sequence[str], wanted: int) -> int:
        """Hybrid sharding: into how many runs of ranks, each with all the state, a gradient's group is cut.

        Experts have fewer replicas, and take as many of the `wanted` as divide them. Tied weights are never cut.
        """
        if "ends" in axes:
            return 1
        return math.gcd(wanted, self.edp if "edp" in axes else self.cp * self.dp)

    def _strides(self, axes: Sequence[str]) -> dict[str, int]:
        grid = _DENSE_GRID if set(axes) <= set(_DENSE_GRID) else _EXPERT_GRID
        if not set(axes) <= set(grid):
            raise ValueError(f"The axes {tuple(axes)} lie in neither {_DENSE_GRID} nor {_EXPERT_GRID}.")
        strides = {}
        stride = 1
        for axis in grid:
            strides[axis] = stride
            stride *= self.size(axis)
        return strides


def describe_rank(layout: Layout | None, rank: int) -> str:
    if layout is None:
        return f"rank {rank}"
    here = layout.coordinates(rank)._asdict()
    axes = ["tp", "cp", "dp", "pp"]
    if layout.ep > 1:
        axes += ["ep", "etp"]
    return f"rank {rank} ({', '.join(f'{axis} {here[axis]}' for axis in axes)})"
