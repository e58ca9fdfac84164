"""Causal attention under context parallelism, with each collective behind a part of the work.

Rank r holds an early run of tokens, the r-th from the start, and a late one, the r-th from the end. Whatever the
number of ranks, the scores that it needs are three blocks:

| Block   | Queries  | Keys                                      | Shape           |
|---------|----------|-------------------------------------------|-----------------|
| own     | all      | its own                                   | a causal square |
| earlier | all      | the early runs of the ranks before it     | full            |
| later   | the late | both runs of the ranks after it           | full            |

The own block needs no traffic, so it runs while the keys travel. Backward cuts it into halves of equal work: the two
squares on the diagonal hide the second gather, and the square below them hides the reduce-scatter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.attention.dense import DenseKernel, Gradients, fold_samples, unfold_logsumexp
from megatron_lite.kernels.attention.function import AsyncExpansion
from megatron_lite.kernels.attention.merge import merge_


@dataclass(frozen=True)
class Zigzag:
    """A `Kernel` for this rank's shards of the keys and values. Samples are folded into the heads."""

    dense: DenseKernel
    expand: AsyncExpansion

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        shape = *q.shape[:3], v.shape[3]
        q, k, v = map(fold_samples, (q, k, v))
        finish_gather = self.expand.start_all_gather(_interleave(k, v))
        out, lse, state = self.dense.forward(q, k, v, causal=True)
        for first, keys_and_values in self._remote_blocks(finish_gather()):
            part, part_lse, _ = self.dense.forward(q[:, first:], *_split(keys_and_values, k, v), causal=False)
            merge_(out[0, first:], lse[0, :, first:], part[0], part_lse[0])
        out = out.contiguous().view(shape)
        return out, (out, lse, *state)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [unfold_logsumexp(saved[1], batch=saved[0].shape[1])]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        query_shape = q.shape
        key_shape = k.shape
        value_shape = v.shape
        out = saved[0]
        lse = saved[1]
        state = saved[2:]
        grad, q, k, v, out = map(fold_samples, (grad, q, k, v, out))
        run = query_shape[0] // 2
        finish_gather = self.expand.start_all_gather(_interleave(k, v))

        # The two runs as a batch of two.
        lse_by_run = lse[0].unflatten(1, (2, run)).transpose(0, 1).contiguous()
        late_lse = lse_by_run[1:]
        by_run = (x.view(2, run, *x.shape[2:]) for x in (grad, q, k, v, out))
        grad_q, grad_k, grad_v = self.dense.backward(*by_run, lse=lse_by_run, state=state, causal=True)

        gathered = finish_gather()
        shares = []
        for first, keys_and_values in self._remote_blocks(gathered):
            inputs = grad[:, first:], q[:, first:], *_split(keys_and_values, k, v), out[:, first:]
            rows_lse = lse if first == 0 else late_lse
            share_q, *share = self.dense.backward(*inputs, lse=rows_lse, state=state, causal=False)
            grad_q[first // run :].add_(share_q[0].unflatten(0, (-1, run)))
            shares.append(share)
        finish_reduce = self.expand.start_reduce_scatter(self._overwrite(gathered, shares))

        late_on_early = grad[:, run:], q[:, run:], k[:, :run], v[:, :run], out[:, run:]
        below = self.dense.backward(*late_on_early, lse=late_lse, state=state, causal=False)
        torch._foreach_add_([grad_q[1:], grad_k[:1], grad_v[:1]], below)

        from_others_k, from_others_v = _split(finish_reduce().transpose(0, 1), k, v)
        grad_k.add_(from_others_k)
        grad_v.add_(from_others_v)
        return grad_q.reshape(query_shape), grad_k.reshape(key_shape), grad_v.reshape(value_shape)

    def _remote_blocks(self, gathered: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each block's first query, and a view of its keys and values as `[1, s, K|V]`."""
        rank = self.expand.rank
        ranks = self.expand.ranks
        run = len(gathered) // ranks
        if rank > 0:
            yield 0, gathered[: rank * run, 0].unsqueeze(0)
        if rank < ranks - 1:
            yield run, gathered[(rank + 1) * run :].flatten(0, 1).unsqueeze(0)

    def _overwrite(self, gathered: Tensor, shares: list[list[Tensor]]) -> Tensor:
        """Turn the gathered keys and values into their gradients from the remote blocks."""
        run = len(gathered) // self.expand.ranks
        gathered[: (self.expand.rank + 1) * run].zero_()
        for (_, place), share in zip(self._remote_blocks(gathered), shares, strict=True):
            torch.cat([grad.flatten(2) for grad in share], dim=2, out=place)
        return gathered


def _interleave(k: Tensor, v: Tensor) -> Tensor:
    """A rank's shard, as `[run, early|late, K|V]`, where K and V are all of a token's heads.

    A full block may take its keys in any order. In this one, both blocks are views of the gathered shards.
    """
    early_k, late_k = k[0].flatten(1).chunk(2)
    early_v, late_v = v[0].flatten(1).chunk(2)
    return torch.cat([early_k, early_v, late_k, late_v], dim=1).unflatten(1, (2, -1))


def _split(keys_and_values: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., K|V]` as two views, with the heads of `k` and of `v`."""
    heads = k.shape[2]
    keys, values = keys_and_values.split([heads * k.shape[3], heads * v.shape[3]], dim=-1)
    return keys.unflatten(-1, (heads, -1)), values.unflatten(-1, (heads, -1))
