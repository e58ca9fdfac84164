"""Context parallelism: each rank keeps its queries, and borrows everyone's keys and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from megatron_lite.comm import Group
from megatron_lite.comm.autograd import finish, gather_shared, start_gather, start_reduce_scatter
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
        return lambda: _keys_and_values(reorder_runs(by_rank(), self.ranks, to_ranks=False))

    def start_reduce(self, grads: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        shard = self.start_reduce_scatter(reorder_runs(grads, self.ranks, to_ranks=True))
        return lambda: _keys_and_values(shard())


def gather_sequence(shard: Tensor, group: Group) -> Tensor:
    """`[s/cp, ...] -> all-gather -> [s, ...]`, in the sequence's order. Backward reduce-scatters."""
    if group.size() == 1:
        return shard
    return reorder_runs(gather_shared(shard, group), group.size(), to_ranks=False)


def reorder_runs(tokens: Tensor, ranks: int, *, to_ranks: bool) -> Tensor:
    """From the sequence's order to the ranks', or back. It is one kernel, where `cat` would copy run by run."""
    runs = tokens.unflatten(0, (2 * ranks, -1))
    return runs.index_select(0, _run_order(ranks, tokens.device, to_ranks=to_ranks)).flatten(0, 1)


@lru_cache(maxsize=16)
def _run_order(ranks: int, device: torch.device, *, to_ranks: bool) -> Tensor:
    """Made on the device: a copy from the host would wait for it."""
    with torch.inference_mode(False):
        rank = torch.arange(ranks, device=device)
        if to_ranks:
            return torch.stack([rank, 2 * ranks - 1 - rank], dim=1).flatten()
        return torch.cat([2 * rank, 2 * rank.flip(0) + 1])


def _keys_and_values(stacked: Tensor) -> tuple[Tensor, Tensor]:
    return stacked[:, 0], stacked[:, 1]
