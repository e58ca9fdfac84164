"""Causal attention over one sample's packed documents, under context parallelism, with each collective behind work.

Of the documents in a rank's run, only the first can begin before it. So a run's scores are its own documents, which
need no traffic, and at most one full block. In backward, the early run's own documents hide the gather, and the late
run's hide the reduce-scatter.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.attention.dense import DenseKernel, Gradients
from megatron_lite.kernels.attention.function import AsyncExpansion, Kernel
from megatron_lite.kernels.attention.merge import merge_
from megatron_lite.kernels.attention.pattern import Pattern


class Run(NamedTuple):
    """One of a rank's runs of tokens."""

    rows: slice  # local
    own: Pattern  # its documents, as if the run were the sequence
    first_rows: slice  # local: those of its first document
    first_keys: slice  # global: that document's tokens before the run, which may be none


def plan_runs(pattern: Pattern) -> tuple[Run, ...]:
    runs = []
    row = 0
    segments = list(pattern.segments(0))
    for start, stop in pattern.runs:
        inside = [segment for segment in segments if start <= segment.queries.start < stop]
        bounds = (0, *(segment.queries.stop - start for segment in inside))
        own = Pattern(stop - start, documents=(bounds,))
        first_keys = slice(inside[0].keys.start, start)
        runs.append(Run(slice(row, row + stop - start), own, slice(row, row + bounds[1]), first_keys))
        row += stop - start
    return tuple(runs)


@dataclass(frozen=True)
class PackedZigzag:
    """A `Kernel` for this rank's shards of the keys and values.

    Attributes:
        kernels: One for each run's own documents. It saves its output, then a `[heads, run]` logsumexp, and then
            the state that `dense` takes too.
    """

    runs: tuple[Run, ...]
    kernels: tuple[Kernel, ...]
    dense: DenseKernel
    expand: AsyncExpansion

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        finish_gather = self.expand.start_gather(k, v)
        outs, lses = [], []
        for run, kernel in zip(self.runs, self.kernels, strict=True):
            out, (_, lse, *state) = kernel.forward(q[run.rows], k[run.rows], v[run.rows])
            outs.append(out)
            lses.append(lse)
        out = torch.cat(outs)
        all_k, all_v = finish_gather()
        for rows, keys, lse in self._remote_blocks(lses):
            inputs = _batch_first(q[rows], all_k[keys], all_v[keys])
            part, part_lse, _ = self.dense.forward(*inputs, causal=False)
            merge_(out[rows, 0], lse[0], part[0], part_lse[0])
        return out, (out, *lses, *state)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        by_run = zip(self.runs, saved[1:3], strict=True)
        return [lse.view(1, -1, run.own.seq_length).permute(2, 0, 1) for run, lse in by_run]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        out = saved[0]
        lses = list(saved[1:3])
        state = saved[3:]

        def own_gradients(index: int) -> Gradients:
            rows = self.runs[index].rows
            kept = out[rows], lses[index], *state
            return self.kernels[index].backward(grad[rows], q[rows], k[rows], v[rows], kept)

        finish_gather = self.expand.start_gather(k, v)
        early = own_gradients(0)

        all_k, all_v = finish_gather()
        all_grads = k.new_zeros(len(all_k), 2, *k.shape[1:])
        query_shares = []
        for rows, keys, lse in self._remote_blocks(lses):
            inputs = _batch_first(grad[rows], q[rows].contiguous(), all_k[keys], all_v[keys], out[rows])
            shares = self.dense.backward(*inputs, lse=lse, state=state, causal=False)
            share_q, share_k, share_v = _batch_first(*shares)
            all_grads[keys, 0].add_(share_k)
            all_grads[keys, 1].add_(share_v)
            query_shares.append((rows, share_q))
        del all_k, all_v
        finish_reduce = self.expand.start_reduce(all_grads)
        late = own_gradients(1)

        grad_q, grad_k, grad_v = (torch.cat(parts) for parts in zip(early, late, strict=True))
        for rows, share_q in query_shares:
            grad_q[rows].add_(share_q)
        from_others_k, from_others_v = finish_reduce()
        return grad_q, grad_k.add_(from_others_k), grad_v.add_(from_others_v)

    def _remote_blocks(self, lses: list[Tensor]) -> list[tuple[slice, slice, Tensor]]:
        """Each block's local rows, its global keys, and a view of its rows' logsumexp as `[1, heads, rows]`."""
        blocks = []
        for run, lse in zip(self.runs, lses, strict=True):
            if run.first_keys.start < run.first_keys.stop:
                count = run.first_rows.stop - run.first_rows.start
                blocks.append((run.first_rows, run.first_keys, lse.view(1, -1, run.own.seq_length)[:, :, :count]))
        return blocks


def _batch_first(*tensors: Tensor) -> list[Tensor]:
    """Between `[s, 1, heads, d]` and `[1, s, heads, d]`, either way."""
    return [tensor.transpose(0, 1) for tensor in tensors]
