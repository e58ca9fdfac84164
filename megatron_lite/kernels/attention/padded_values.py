"""Values that are narrower than the keys, as latent attention's are, on a kernel that has one head size."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.attention.dense import Gradients
from megatron_lite.kernels.attention.function import Kernel
from megatron_lite.kernels.attention.products import pad_channels


@dataclass(frozen=True)
class PaddedValues:
    """Pads with zeros in forward and again in backward, so that nothing padded is saved.

    Attributes:
        kernel: The first tensor that it saves is its output.
    """

    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        padded, saved = self.kernel.forward(q, k, pad_channels(v, k.shape[3]))
        out = padded.new_empty(*q.shape[:3], v.shape[3]).copy_(padded[..., : v.shape[3]])
        return out, (out, *saved[1:])

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return self.kernel.logsumexps(saved)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        padded_grad, padded_v, padded_out = (pad_channels(x, k.shape[3]) for x in (grad, v, saved[0]))
        grad_q, grad_k, grad_v = self.kernel.backward(padded_grad, q, k, padded_v, (padded_out, *saved[1:]))
        return grad_q, grad_k, grad_v[..., : v.shape[3]]
