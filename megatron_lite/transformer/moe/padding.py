"""Keeps a micro-batch's padding out of the routers' statistics."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.transformer.frame import Frame


class Padding(NamedTuple):
    """The losses are means over `seq_length` tokens. Each real token stands in for its share of the padding too.

    Attributes:
        real: `[s/tp, b]`: 1 for a token that this rank routes, and 0 for padding.
        gains: `[b]`: the length with padding over the length without.
        token_weights: The product of the two.
    """

    real: Tensor
    gains: Tensor
    token_weights: Tensor

    @classmethod
    def of(cls, frame: Frame, lengths: Tensor, dtype: torch.dtype, *, pooled: bool) -> Padding:
        """With `pooled`, the micro-batch's real tokens all weigh the same, and otherwise its samples do."""
        real = (frame.shard(frame.places, sequence_parallel=True) < lengths).to(dtype)
        lengths = lengths.to(dtype)
        if pooled:
            lengths = lengths.mean().expand_as(lengths)
        gains = torch.where(lengths > 0, frame.seq_length / lengths, 0)
        return cls(real, gains, real * gains)

    def count_by_sample(self, experts: Tensor, num_experts: int) -> Tensor:
        """From `[s/tp, b, k]`, the real tokens sent to each expert, `[b, E]`. Whole numbers add up in any order."""
        ones = self.real.unsqueeze(-1).expand_as(experts).transpose(0, 1).flatten(1)
        return ones.new_zeros(len(ones), num_experts).scatter_add_(1, experts.transpose(0, 1).flatten(1), ones)
