"""Bias, dropout and residual sum in one pass."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_lite.kernels import traceable
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.weight_gradient import bias_gradient, sink_of
from megatron_lite.rng import Dropout


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None) -> Tensor:
        ctx.backend, ctx.dropout, ctx.dtype = backend_for(x), dropout, x.dtype
        ctx.bias_sink = sink_of(bias)
        return ctx.backend.bias_dropout_add_forward(x, bias, residual, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        _, needs_bias, needs_residual, _ = ctx.needs_input_grad
        grad_x = grad if ctx.dropout is None else ctx.backend.dropout_backward(grad, ctx.dropout, ctx.dtype)
        grad_bias = bias_gradient(grad_x, ctx.bias_sink) if needs_bias else None
        return grad_x, grad_bias, grad if needs_residual else None, None


def _check_shape(name: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None) -> Tensor:
    """`residual + dropout(x + bias)`, in `residual`'s dtype if there is one.

    It saves nothing: backward computes the mask again from `dropout`.
    """
    if dropout is not None and dropout.probability == 0:
        dropout = None
    if bias is None and residual is None and dropout is None:
        return x
    shape = x.shape
    if residual is not None:
        _check_shape("residual", residual, shape)
        if bias is None and dropout is None and x.dtype == residual.dtype:
            return x + residual  # Nothing is left to fuse, and torch's own sum takes the host less time.
    if bias is not None:
        _check_shape("bias", bias, shape[-1:])
    if dropout is not None:
        _check_shape("dropout.rows", dropout.rows, shape[:-1])
    if is_dynamo_compiling():
        return traceable.bias_dropout_add(x, bias, residual, dropout)
    return _BiasDropoutAdd.apply(x, bias, residual, dropout)
