"""A short causal convolution of each channel, followed by SiLU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.delta_rule.documents import Documents


class _CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, places: Tensor | None) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.save_for_backward(x, weight, places)
        return ctx.backend.convolution_forward(x, weight, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, places = ctx.saved_tensors
        grad_x, grad_weight = ctx.backend.convolution_backward(grad, x, weight, places)
        return grad_x, grad_weight.to(weight.dtype), None


def causal_convolution(
    x: Tensor, weight: Tensor, *, documents: Documents | None = None, history: Tensor | None = None
) -> Tensor:
    """`silu(y)`, where `y[t]` is the sum over `lag` of `weight[:, -1 - lag] * x[t - lag]`. Saves only `x`.

    Args:
        x: `[s, b, channels]`.
        weight: `[channels, taps]`.
        documents: No token sees one of an earlier document.
        history: `[n, b, channels]`: the inputs just before `x`. Earlier ones count as zeros.
    """
    places = None if documents is None else documents.places
    if history is None:
        return _CausalConvolution.apply(x, weight, places)
    if places is not None:
        places = F.pad(places, (0, 0, len(history), 0))
    return _CausalConvolution.apply(torch.cat([history, x]), weight, places)[len(history) :]
