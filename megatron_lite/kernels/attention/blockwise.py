"""Attention as a plan of blocks, merged by their logsumexps. Memory is linear in the sequence length.

A block's backward, given the output and logsumexp of the whole row, is that block's exact share of
the gradients.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.plan import Block, Shape, Strip, plan_strips
from megatron_lite.kernels.attention.products import heads_first, pair, sum_over_keys, sum_over_queries
from megatron_lite.kernels.precision import compute_dtype, widen
from megatron_lite.kernels.softcap import soft_cap, soft_cap_slope
from megatron_lite.rng import Dropout, random_bits

aten = torch.ops.aten


@dataclass(frozen=True)
class Blockwise(ABC):
    """The loop over a plan. Subclasses compute one block, on `[b, heads, s, d]` views.

    The plan is the pattern's, unless `strips` gives another.
    """

    pattern: Pattern
    scale: float
    tile: int = 256
    limit: int | None = None
    strips: tuple[Strip, ...] | None = field(default=None, kw_only=True)

    @abstractmethod
    def block_forward(self, strip: Strip, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and logsumexp over this block's keys alone."""

    @abstractmethod
    def block_backward(
        self, strip: Strip, block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This block's share of the gradients of q, k and v."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        result = q.new_empty(*q.shape[:3], v.shape[3])
        out, q, k, v = map(heads_first, (result, q, k, v))
        lse = q.new_empty(q.shape[:3], dtype=compute_dtype(q.dtype))
        for strip in self._strips():
            rows = _rows(strip)
            parts = (
                self.block_forward(strip, block, q[rows], k[_keys(strip, block)], v[_keys(strip, block)])
                for block in strip.blocks
            )
            merged, merged_lse = next(parts)
            for part, part_lse in parts:
                share = torch.sigmoid(part_lse - merged_lse).unsqueeze(-1)
                merged = widen(merged)
                merged.lerp_(widen(part), share.to(merged.dtype))
                merged_lse = torch.logaddexp(merged_lse, part_lse)
            out[rows] = merged
            lse[rows] = merged_lse
        return result, (result, lse)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [saved[1].permute(2, 0, 1)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, lse = saved
        totals = [x.new_zeros(x.shape, dtype=compute_dtype(x.dtype)) for x in (q, k, v)]
        grad, q, k, v, out = map(heads_first, (grad, q, k, v, out))
        for strip in self._strips():
            rows = _rows(strip)
            for block in strip.blocks:
                keys = _keys(strip, block)
                shares = self.block_backward(strip, block, grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows])
                for total, index, share in zip(totals, (rows, keys, keys), shares, strict=True):
                    heads_first(total)[index].add_(share)
        grad_q, grad_k, grad_v = (total.to(q.dtype) for total in totals)
        return grad_q, grad_k, grad_v

    def band_bias(self, strip: Strip, block: Block, q: Tensor) -> Tensor | None:
        """For a BAND block, the `[queries, keys]` term that adds -inf to its hidden scores."""
        window = self.pattern.window
        if block.shape is not Shape.BAND or window is None:
            return None

        def build() -> Tensor:
            # Column j is the key that lies `window` before row j. Every BAND block is a slice of this.
            rows = min(self.tile, self.pattern.query_length)
            hidden = q.new_full((rows, rows + min(window, self.tile)), -math.inf)
            return hidden.tril(-1) + hidden.triu(window + 1)

        bias = self.pattern.cached(("band", self.tile, q.dtype, q.device), build)
        skipped = block.keys.start - (strip.position - window)
        return bias[: q.shape[2], skipped : skipped + len(block.keys)]

    def _strips(self) -> tuple[Strip, ...]:
        if self.strips is not None:
            return self.strips
        key = ("strips", self.tile, self.limit)
        return self.pattern.cached(key, lambda: plan_strips(self.pattern, self.tile, self.limit))


class CpuFlashBlocks(Blockwise):
    """Blocks on torch's CPU flash kernel."""

    def block_forward(self, strip: Strip, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        causal = block.shape is Shape.CAUSAL
        bias = self.band_bias(strip, block, q)
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=self.scale)

    def block_backward(
        self, strip: Strip, block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        causal = block.shape is Shape.CAUSAL
        bias = self.band_bias(strip, block, q)
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=self.scale
        )


@dataclass(frozen=True)
class MatmulBlocks(Blockwise):
    """Blocks of bounded size in plain torch, for a soft cap, and for devices and dtypes with no flash kernel.

    `key_positions` are the keys' columns in the dropout mask, if they are only a part of the sequence.
    """

    limit: int | None = 1024
    dropout: Dropout | None = None
    softcap: float | None = None
    key_positions: range | None = field(default=None, kw_only=True)

    def block_forward(self, strip: Strip, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = map(widen, (q, k, v))
        scores = self._hide_(strip, block, q, self._scores(q, k))
        lse = scores.logsumexp(-1)
        probabilities = scores.sub_(lse.unsqueeze(-1)).exp_()
        return sum_over_keys(self._drop(strip, block, probabilities), v), lse

    def block_backward(
        self, strip: Strip, block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v, out = map(widen, (grad, q, k, v, out))
        scores = self._scores(q, k)
        slope = self.scale if self.softcap is None else soft_cap_slope(scores, self.softcap).mul_(self.scale)
        probabilities = self._hide_(strip, block, q, scores).sub_(lse.unsqueeze(-1)).exp_()
        weights = self._drop(strip, block, probabilities)
        # Over a whole row, the sum of W * dW equals that of out * grad.
        grad_scores = pair(grad, v).mul_(weights)
        grad_scores.addcmul_(probabilities, (out * grad).sum(-1, keepdim=True), value=-1).mul_(slope)
        return (
            sum_over_keys(grad_scores, k),
            sum_over_queries(grad_scores, q, k.shape[1]),
            sum_over_queries(weights, grad, v.shape[1]),
        )

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = pair(q * self.scale, k)
        return scores if self.softcap is None else soft_cap(scores, self.softcap)

    def _hide_(self, strip: Strip, block: Block, q: Tensor, scores: Tensor) -> Tensor:
        bias = self.band_bias(strip, block, q)
        if block.shape is Shape.CAUSAL:
            bias = scores.new_full(scores.shape[2:], -math.inf).triu_(1)
        return scores if bias is None else scores.add_(bias)

    def _drop(self, strip: Strip, block: Block, probabilities: Tensor) -> Tensor:
        if self.dropout is None:
            return probabilities
        keys = block.keys
        if self.key_positions is not None:
            keys = self.key_positions[keys.start : keys.stop]
        columns = torch.arange(keys.start, keys.stop, keys.step, device=probabilities.device)
        bits = random_bits(self.dropout.key, self.dropout.rows[_rows(strip)], columns)
        return (probabilities * (bits >= self.dropout.threshold)).mul_(self.dropout.scale)


def _rows(strip: Strip) -> tuple[slice, slice, slice]:
    return strip.samples, slice(None), strip.rows


def _keys(strip: Strip, block: Block) -> tuple[slice, slice, slice]:
    return strip.samples, slice(None), slice(block.keys.start, block.keys.stop)
