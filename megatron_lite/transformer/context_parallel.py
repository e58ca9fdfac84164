"""Context parallelism: the three ways in which a rank's queries meet the whole sequence's keys and values.

| `--cp-comm-type` | Class            | What travels                                                          |
|------------------|------------------|-----------------------------------------------------------------------|
| `all_gather`     | `KeyValueGather` | Everyone's keys and values, to every rank at once                     |
| `p2p`            | `KeyValueRing`   | The same, one rank's at a time, from neighbour to neighbour           |
| `a2a`            | `HeadExchange`   | Queries too, so that a rank has the whole sequence of some heads      |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.comm import Group
from megatron_lite.comm.autograd import finish, gather_shared, start_gather, start_reduce_scatter
from megatron_lite.kernels.attention import Pattern
from megatron_lite.kernels.attention.cuda import warn_once
from megatron_lite.kernels.attention.function import AsyncExpansion, Rebuild, RingExpansion
from megatron_lite.rng import Dropout
from megatron_lite.transformer.frame import Frame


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


@dataclass(frozen=True)
class KeyValueRing(KeyValueGather, RingExpansion):
    """cp - 1 hops of a rank's keys and values in forward. Backward has as many, and as many of their gradients."""

    def start_pass(self, sent: Tensor, received: Tensor) -> Callable[[], None]:
        sends = [(sent, (self.rank + 1) % self.ranks)]
        receives = [(received, (self.rank - 1) % self.ranks)]
        return self.group.exchange(sends, receives, async_op=True).wait


@dataclass(frozen=True)
class HeadExchange:
    """`[s/cp, b, heads, d] -> all-to-all -> [s, b, heads/cp, d] -> attention -> all-to-all`, as in DeepSpeed Ulysses.

    Queries, keys and values travel together. KV heads are repeated until the ranks can share them out.
    """

    group: Group

    def attend(
        self,
        attention: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pattern: Pattern,
        frame: Frame,
        **options: Any,
    ) -> Tensor:
        """`attention(q, k, v, pattern, **options)` of this rank's tokens, as `[s/cp, b, heads * d_v]`."""
        ranks = self.group.size()
        if (sinks := options.get("sinks")) is not None:
            options["sinks"] = sinks.chunk(ranks)[self.group.rank()]
        if (dropout := options.get("dropout")) is not None:
            options["dropout"] = self._dropout_of_own_heads(dropout, frame)
        if (rebuild := options.get("rebuild")) is not None:
            options["rebuild"] = Rebuild(lambda *kept: self._to_heads(*rebuild.function(*kept)), rebuild.tensors)
        whole = pattern.cached("whole", lambda: replace(pattern, spans=None))
        out = attention(*self._to_heads(q, k, v), whole, **options)
        by_rank = _Regroup.apply(out, self.group, False).unflatten(0, (ranks, -1))
        return by_rank.movedim(0, 2).flatten(2)

    def _to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        ranks = self.group.size()
        repeats = math.lcm(k.shape[2], ranks) // k.shape[2]
        if repeats > 1:
            k, v = (x.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in (k, v))
        parts = [x.unflatten(2, (ranks, -1)).movedim(2, 0).flatten(3) for x in (q, k, v)]
        whole = _Regroup.apply(torch.cat(parts, dim=3).flatten(0, 1), self.group, True)
        own = whole.split([part.shape[3] for part in parts], dim=2)
        return tuple(part.unflatten(2, (-1, x.shape[3])) for part, x in zip(own, (q, k, v), strict=True))

    def _dropout_of_own_heads(self, dropout: Dropout, frame: Frame) -> Dropout:
        """A row's number grows by the model's number of heads from each token to the next."""
        all_heads = dropout.rows.shape[1] * frame.context.layout.tp

        def rows() -> Tensor:
            of_first_token = dropout.rows.chunk(self.group.size(), dim=1)[self.group.rank()][:, :, :1]
            distances = torch.arange(frame.seq_length, device=frame.device) - frame.spans[0][0]
            return of_first_token + all_heads * distances

        return replace(dropout, rows=frame.once(("attention rows of whole sequences", all_heads), rows))


class _Regroup(torch.autograd.Function):
    """From one slice of this rank's tokens for each rank, to the whole sequence in order; or back.

    It only moves numbers, so its transpose is its inverse.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, to_sequence: bool) -> Tensor:
        ctx.group = group
        ctx.to_sequence = to_sequence
        ranks = group.size()
        sent = x.contiguous() if to_sequence else reorder_runs(x, ranks, to_ranks=True)
        received = torch.empty_like(sent)
        splits = [len(sent) // ranks] * ranks
        group.all_to_all(received, sent, splits, splits)
        return reorder_runs(received, ranks, to_ranks=False) if to_sequence else received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Regroup.apply(grad, ctx.group, not ctx.to_sequence), None, None


def attend_across_ranks(
    comm_type: str,
    attention: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    frame: Frame,
    **options: Any,
) -> Tensor:
    """Attention of this rank's tokens over the whole sequence.

    Args:
        comm_type: A value of `TransformerConfig.cp_comm_type_of`.
        attention: `kernels.attention.attention`, or a library's. It gets `options`, the frame's mask and `expand`.
        q, k, v: `[s/cp, b, heads, d]`, of this rank's tokens.
        pattern: Has this rank's spans.
    """
    if frame.context.layout.cp == 1:
        return attention(q, k, v, pattern, mask=frame.mask, expand=None, **options)
    group = frame.context.group("cp")
    if frame.mask is not None and comm_type != "all_gather":
        warn_once(f"An explicit attention mask needs all keys at once, so --cp-comm-type {comm_type} gathers them.")
        comm_type = "all_gather"
    if comm_type == "a2a":
        return HeadExchange(group).attend(attention, q, k, v, pattern, frame, mask=None, expand=None, **options)
    expand = KeyValueRing(group) if comm_type == "p2p" else KeyValueGather(group)
    return attention(q, k, v, pattern, mask=frame.mask, expand=expand, **options)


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
