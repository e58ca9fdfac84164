"""Context parallelism: each rank keeps its queries, and borrows everyone's keys and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.comm import Group
from megatron_lite.comm.autograd import finish, start_gather, start_reduce_scatter
from megatron_lite.kernels.attention.function import AsyncExpansion


@dataclass(frozen=True)
class KeyValueGather(AsyncExpansion):
    """`[s/cp, b, heads, d] -> all-gather -> [s, b, heads, d]`; backward gathers again, then reduce-scatters.

    Attention saves only the shards. Rank r holds the r-th of 2 x cp runs from each end of the sequence.
    """

    group: Group

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def ranks(self) -> int:
        return self.group.size()

    def start_all_gather(self, shard: Tensor) -> Callable[[], Tensor]:
        return partial(finish, *start_gather(shard, self.group))

    def start_reduce_scatter(self, by_rank: Tensor) -> Callable[[], Tensor]:
        return partial(finish, *start_reduce_scatter(by_rank, self.group))

    def start_gather(self, k: Tensor, v: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        by_rank = self.start_all_gather(torch.stack([k, v], dim=1))

        def in_order() -> tuple[Tensor, Tensor]:
            runs = by_rank().chunk(2 * self.ranks)
            early, late = runs[::2], runs[1::2]
            return _keys_and_values(torch.cat(early + late[::-1]))

        return in_order

    def start_reduce(self, grads: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        runs = grads.chunk(2 * self.ranks)
        by_rank = [run for rank in range(self.ranks) for run in (runs[rank], runs[-1 - rank])]
        shard = self.start_reduce_scatter(torch.cat(by_rank))
        return lambda: _keys_and_values(shard())


def _keys_and_values(stacked: Tensor) -> tuple[Tensor, Tensor]:
    return stacked[:, 0], stacked[:, 1]
