"""Ranks cut into groups, in a form in which a rank finds its own without listing the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any


class Partition(Sequence[tuple[int, ...]]):
    """Groups that hold each of `size` ranks once. As a sequence it lists them all, ordered by first rank.

    Args:
        group_of: From a rank, the ranks of its group in ascending order. Rank 0's is as large as any.
    """

    def __init__(self, size: int, group_of: Callable[[int], tuple[int, ...]]) -> None:
        self._size = size
        self.group_of = group_of

    @cached_property
    def _groups(self) -> list[tuple[int, ...]]:
        groups: list[tuple[int, ...]] = []
        seen: set[int] = set()
        for rank in range(self._size):
            if rank not in seen:
                groups.append(self.group_of(rank))
                seen.update(groups[-1])
        return groups

    def __getitem__(self, index: Any) -> Any:
        return self._groups[index]

    def __len__(self) -> int:
        return len(self._groups)


def own_group(partition: Sequence[Sequence[int]], rank: int) -> Sequence[int]:
    """A rank that no group lists is alone."""
    if isinstance(partition, Partition):
        return partition.group_of(rank)
    return next((ranks for ranks in partition if rank in ranks), (rank,))


def is_all_alone(partition: Sequence[Sequence[int]]) -> bool:
    if isinstance(partition, Partition):
        return len(partition.group_of(0)) == 1
    return all(len(ranks) == 1 for ranks in partition)
