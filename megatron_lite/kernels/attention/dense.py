"""One block of scores on a flash kernel: a causal square, or a rectangle in which every query sees every key.

Tensors are `[batch, s, heads, d]`, and a logsumexp is `[batch, heads, s]`. Only squares are causal, since cuDNN
aligns the diagonal with the first key and FlashAttention with the last.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from megatron_lite.kernels.attention.flash import Flash

aten = torch.ops.aten

Gradients = tuple[Tensor, Tensor, Tensor]
# The generator's state, which a backward takes even without dropout. That of any forward will do.
State = tuple[Tensor, ...]


class DenseKernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor, State]:
        """The output and the logsumexp over these keys alone."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, lse: Tensor, state: State, causal: bool
    ) -> Gradients:
        """This block's share of the gradients, given the output and logsumexp over all keys.

        `grad`, `q` and `out` must be contiguous.
        """


@dataclass(frozen=True)
class CudnnDense:
    """cuDNN builds a plan for each new shape, so give it few.

    torch 2.11 finds a plan by the strides of q, k and v alone, and before 9.26 cuDNN may ignore those of the
    logsumexp. So the other tensors of a backward always have the layout that a forward would give them.
    """

    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor, State]:
        out, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *_swap(q, k, v), None, True, 0.0, causal, scale=self.scale
        )
        return out.transpose(1, 2), lse.squeeze(3), (seed, offset)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, lse: Tensor, state: State, causal: bool
    ) -> Gradients:
        no_bias_or_bounds = None, None, None
        grad_q, grad_k, grad_v = aten._scaled_dot_product_cudnn_attention_backward(
            *_swap(grad, q, k, v, out),
            _packed(lse).unsqueeze(3),
            *state,
            *no_bias_or_bounds,
            q.shape[1],
            k.shape[1],
            0.0,
            causal,
            scale=self.scale,
        )
        return grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2)


@dataclass(frozen=True)
class FlashDense:
    """With dropout, a backward needs the state of its own forward."""

    scale: float
    flash: Flash
    dropout_probability: float = 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor, State]:
        arguments = None, None, q.shape[1], k.shape[1], self.dropout_probability, causal
        out, lse, seed, offset, _ = self.flash.forward(q, k, v, *arguments, False, scale=self.scale)
        return out, lse, (seed, offset)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, lse: Tensor, state: State, causal: bool
    ) -> Gradients:
        arguments = None, None, q.shape[1], k.shape[1], self.dropout_probability, causal
        return self.flash.backward(grad, q, k, v, out, _packed(lse), *arguments, *state, scale=self.scale)


@dataclass(frozen=True)
class CpuDense:
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor, State]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_swap(q, k, v), 0.0, causal, scale=self.scale)
        return out.transpose(1, 2), lse, ()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, lse: Tensor, state: State, causal: bool
    ) -> Gradients:
        grad_q, grad_k, grad_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_swap(grad, q, k, v, out), lse, 0.0, causal, scale=self.scale
        )
        return grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2)


@dataclass(frozen=True)
class OneBlock:
    """A `Kernel` for whole sequences. Unlike torch's differentiable operators, it shows its logsumexp."""

    dense: DenseKernel
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        out, lse, state = self.dense.forward(*map(fold_samples, (q, k, v)), causal=self.causal)
        out = out.contiguous().view(*q.shape[:3], v.shape[3])
        return out, (out, lse, *state)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [unfold_logsumexp(saved[1], batch=saved[0].shape[1])]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        out = saved[0]
        lse = saved[1]
        state = saved[2:]
        folded = map(fold_samples, (grad, q, k, v, out))
        grad_q, grad_k, grad_v = self.dense.backward(*folded, lse=lse, state=state, causal=self.causal)
        return grad_q.reshape(q.shape), grad_k.reshape(k.shape), grad_v.reshape(v.shape)


def fold_samples(x: Tensor) -> Tensor:
    """`[s, b, heads, d]` as `[1, s, b * heads, d]`, which keeps each query head with its key head."""
    return x.contiguous().view(1, x.shape[0], -1, x.shape[3])


def unfold_logsumexp(lse: Tensor, *, batch: int) -> Tensor:
    """View the `[1, b * heads, s]` of folded samples as `[s, b, heads]`."""
    return lse[0].unflatten(0, (batch, -1)).permute(2, 0, 1)


def _swap(*tensors: Tensor) -> list[Tensor]:
    """To `[batch, heads, s, d]`."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _packed(lse: Tensor) -> Tensor:
    """Contiguous and aligned to 16 bytes, as CUDA's kernels assume. A slice may be only the first."""
    if lse.is_contiguous() and lse.storage_offset() * lse.element_size() % 16 == 0:
        return lse
    return lse.clone(memory_format=torch.contiguous_format)
