"""LayerNorm and RMSNorm, alone or fused with the residual sum before them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_lite.kernels import traceable
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.weight_gradient import operand_for, sink_of


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rms: bool,
        zero_centered: bool,
        with_total: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        ctx.backend = backend_for(x)
        normed, total, mean, rstd = ctx.backend.norm_forward(x, residual, weight, bias, eps, rms, zero_centered)
        ctx.save_for_backward(total, weight, bias, mean, rstd)
        ctx.zero_centered = zero_centered
        ctx.targets = _gradient_targets(weight, bias)
        ctx.set_materialize_grads(False)
        return (normed, total) if with_total else normed

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor | None, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        grad_weight = grad_bias = None
        if grad_normed is not None:
            grad_total, grad_weight, grad_bias = ctx.backend.norm_backward(
                grad_normed, grad_total, *ctx.saved_tensors, ctx.zero_centered, targets=ctx.targets
            )
        grad_residual = grad_total if ctx.needs_input_grad[1] else None
        return grad_total, grad_residual, grad_weight, grad_bias, None, None, None, None


def _gradient_targets(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...] | None:
    """The engine's buffers for the parameters' gradients; none if they are frozen; or None to leave it to autograd."""
    weight_sink, bias_sink = sink_of(weight), sink_of(bias)
    if weight_sink and bias is None:
        return (weight_sink.target,)
    if weight_sink and bias_sink:
        return weight_sink.target, bias_sink.target
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return None
    return ()


def _check_shapes(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None) -> None:
    whole = x.shape
    row = (whole[-1],)
    for name, tensor, shape in (("residual", residual, whole), ("weight", weight, row), ("bias", bias, row)):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"the norm's {name} has shape {list(tensor.shape)}, not {list(shape)}")


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, rms: bool, zero_centered: bool = False
) -> Tensor:
    """Normalise the last dimension. The result has `weight`'s dtype.

    With `zero_centered` the scale is `1 + weight`. The only activations saved are `x` and its row statistics.
    """
    _check_shapes(x, None, weight, bias)
    if is_dynamo_compiling():
        return traceable.add_norm(x, None, weight, bias, eps, rms, zero_centered)[0]
    return _Norm.apply(x, None, weight, bias, eps, rms, zero_centered, False)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *,
    eps: float,
    rms: bool,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(norm(total), total)`, where `total` is `x + residual` in `residual`'s dtype, or `x` alone.

    Carry `total` on as the residual stream even when it is only `x`: backward then adds the stream's
    gradient in the same pass as the norm's. `norm(total)` gives the first result again, bit for bit.
    """
    _check_shapes(x, residual, weight, bias)
    if is_dynamo_compiling():
        return traceable.add_norm(x, residual, weight, bias, eps, rms, zero_centered)
    if bias is None:
        weight = operand_for(weight, x)
    return _Norm.apply(x, residual, weight, bias, eps, rms, zero_centered, True)
