"""One block of scores as matrix products: for a soft cap, for hashed dropout, and where no flash kernel runs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.attention.blockwise import MatmulBlocks
from megatron_lite.kernels.attention.dense import Gradients, State
from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.plan import plan_rectangle
from megatron_lite.rng import Dropout

_LONGEST_SIDE = 1024


@dataclass(frozen=True, kw_only=True)
class MatmulDense:
    """A `DenseKernel`. Its `dropout` has the block's rows, and `key_positions` are the block's columns in that mask."""

    scale: float
    softcap: float | None
    dropout: Dropout | None
    key_positions: range

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor, State]:
        out, (_, lse) = self._blocks(q, k, causal=causal).forward(*_swap(q, k, v))
        return out.transpose(0, 1), lse, ()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, lse: Tensor, state: State, causal: bool
    ) -> Gradients:
        blocks = self._blocks(q, k, causal=causal)
        grad, q, k, v = _swap(grad, q, k, v)
        grad_q, grad_k, grad_v = _swap(*blocks.backward(grad, q, k, v, (out.transpose(0, 1), lse)))
        return grad_q, grad_k, grad_v

    def _blocks(self, q: Tensor, k: Tensor, *, causal: bool) -> MatmulBlocks:
        return MatmulBlocks(
            Pattern(k.shape[1], causal=causal),
            self.scale,
            dropout=self.dropout,
            softcap=self.softcap,
            key_positions=self.key_positions,
            strips=None if causal else plan_rectangle(q.shape[1], k.shape[1], _LONGEST_SIDE),
        )


def _swap(*tensors: Tensor) -> list[Tensor]:
    """Between `[batch, s, heads, d]` and `[s, batch, heads, d]`, either way."""
    return [tensor.transpose(0, 1) for tensor in tensors]
