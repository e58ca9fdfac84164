"""Attention with the whole score matrix in memory: any mask, and dropout that no layout changes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.products import heads_first, pair, sequence_first, sum_over_keys, sum_over_queries
from megatron_lite.kernels.precision import widen
from megatron_lite.kernels.softcap import soft_cap, soft_cap_slope
from megatron_lite.rng import Dropout

# Megatron's value. It is finite, so a row that the mask hides entirely attends uniformly.
MASKED_SCORE = -10000.0


@dataclass(frozen=True)
class Unfused:
    """Saves the probabilities in the inputs' dtype, and draws the dropout mask again in backward.

    Attributes:
        for_sinks: Whether to save, ahead of the probabilities, the output and two copies of the logsumexp. Sinks change
            one, and the difference tells backward how much of each row is left to the keys.
    """

    pattern: Pattern
    scale: float
    mask: Tensor | None = None
    dropout: Dropout | None = None
    softcap: float | None = None
    for_sinks: bool = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        q, k, v = map(heads_first, (q, k, v))
        scores = self._scores(q, k)
        if self.mask is not None:
            scores.masked_fill_(self.mask, MASKED_SCORE)
        if self.pattern.causal or not self.pattern.is_plain:
            scores.masked_fill_(self.pattern.hidden(q.device), -math.inf)
        probabilities = scores.softmax(-1).to(q.dtype)
        lse = scores.logsumexp(-1) if self.for_sinks else None
        del scores
        if self.dropout is None:
            out = sum_over_keys(probabilities, v)
        else:
            keep = self.dropout.keep(self.pattern.seq_length)
            out = sum_over_keys(probabilities * keep, v).mul_(self.dropout.scale)
        out = sequence_first(out).contiguous()
        saved = (probabilities,) if self.mask is None else (probabilities, self.mask)
        return out, saved if lse is None else (out, lse, lse.clone(), *saved)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [saved[1].permute(2, 0, 1)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v = map(heads_first, (grad, q, k, v))
        if self.for_sinks:
            _, with_sinks, without_sinks, of_keys_alone = saved[:4]
            keys_share = (without_sinks - with_sinks).exp_().unsqueeze(3)
            saved = (of_keys_alone * keys_share).to(q.dtype), *saved[4:]
        probabilities = weights = saved[0]
        if self.dropout is not None:
            weights = probabilities * self.dropout.keep(self.pattern.seq_length)
            grad = grad * self.dropout.scale
        grad_v = sum_over_queries(weights, grad, v.shape[1])

        # With G = W * dW, for W the probabilities P after dropout: dS = G - P * rowsum(G).
        grad_scores = widen(pair(grad, v)).mul_(weights)
        grad_scores.addcmul_(probabilities, grad_scores.sum(-1, keepdim=True), value=-1)
        if self.mask is not None:
            grad_scores.masked_fill_(saved[1], 0)
        if self.softcap is not None:
            grad_scores.mul_(soft_cap_slope(self._scores(q, k), self.softcap))
        grad_scores = grad_scores.to(q.dtype)
        grad_q = sum_over_keys(grad_scores, k).mul_(self.scale)
        grad_k = sum_over_queries(grad_scores, q * self.scale, k.shape[1])
        return sequence_first(grad_q), sequence_first(grad_k), sequence_first(grad_v)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        # Scaling before the product keeps fp16 scores in range.
        scores = widen(pair(q * self.scale, k))
        return scores if self.softcap is None else soft_cap(scores, self.softcap)
