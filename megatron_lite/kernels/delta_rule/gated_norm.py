"""An RMSNorm of each head, multiplied by the SiLU of a gate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import backend_for


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.eps = eps
        ctx.save_for_backward(x, gate, weight)
        return ctx.backend.gated_norm_forward(x, gate, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gate, weight = ctx.saved_tensors
        grad_x, grad_gate, grad_weight = ctx.backend.gated_norm_backward(grad, x, gate, weight, ctx.eps)
        return grad_x, grad_gate, grad_weight.to(weight.dtype), None


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """`rms_norm(x) * weight * silu(gate)`, for `x` and `gate` of `[s, b, heads, d]` and a `weight` of `[d]`."""
    return _GatedNorm.apply(x, gate, weight, eps)
