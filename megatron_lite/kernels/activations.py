"""The MLP's activation functions, plain or gated."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_lite.kernels import traceable
from megatron_lite.kernels.backend import backend_for

KINDS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu", "quick_gelu")


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, gated: bool, clamp: float | None, offset: float) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.options = kind, gated, clamp, offset
        ctx.save_for_backward(x)
        return ctx.backend.activation_forward(x, *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        (x,) = ctx.saved_tensors
        return ctx.backend.activation_backward(grad, x, *ctx.options), None, None, None, None


def activation(x: Tensor, kind: str, gated: bool, *, clamp: float | None = None, offset: float = 0.0) -> Tensor:
    """`act(x)`, or `act(gate) * (up + offset)` if `gated`. Saves only `x`.

    Args:
        x: If `gated`, its last dimension is `[gate|up]`.
        kind: One of `KINDS`. "quick_gelu" is x * sigmoid(1.702 x).
        clamp: First limits `gate` from above, and `up` on both sides, as gpt-oss does.
        offset: Added to `up`, after the clamp.
    """
    if kind not in KINDS:
        raise ValueError(f"unknown activation {kind!r}: choose from {', '.join(KINDS)}")
    if gated and x.shape[-1] % 2:
        raise ValueError(f"a gated activation needs two equal halves, but its input is {x.shape[-1]} wide")
    if not gated and (clamp is not None or offset):
        raise ValueError("only a gated activation takes a clamp or an offset")
    if is_dynamo_compiling():
        return traceable.activation(x, kind, gated, clamp, offset)
    return _Activation.apply(x, kind, gated, clamp, offset)
