"""A local GEMM for compiled graphs, which still adds its weight's gradient in place, or defers that."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.kernels.weight_gradient import sink_at_address_of


def traced_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The compiler would drop a backward whose result nothing needs, and the weight's gradient with it.
    if hasattr(weight, "grad_sink") and x.requires_grad:
        return _TracedLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _TracedLinear(torch.autograd.Function):
    """The compiler traces through this, so at run time only the operators inside it are left."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        if x.is_cuda:
            return F.linear(x, weight, bias)
        return torch.ops.megatron_lite.linear.default(x, weight, bias)  # On a CPU, ours chooses the faster library.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_bias = grad.flatten(0, -2).sum(0) if ctx.has_bias else None
        return torch.ops.megatron_lite.linear_backward.default(grad, *ctx.saved_tensors), None, grad_bias


def _linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    sink, grad = sink_at_address_of(weight), grad.contiguous()
    if sink.deferring:  # The graph reuses their memory.
        grad, x = grad.clone(), x.clone()
    sink.submit(lambda target: kernels.accumulate_weight_grad(target, grad, x))
    return kernels.linear_input_grad(grad, weight)


# `torch.library.custom_op` wraps each call in checks and an autograd layer, which take longer than a GEMM's launch.
_OPERATORS = torch.library.Library("megatron_lite", "FRAGMENT")
_OPERATORS.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_OPERATORS.define("linear_backward(Tensor grad, Tensor x, Tensor weight) -> Tensor")
_OPERATORS.impl("linear", kernels.linear, "CPU")
_OPERATORS.impl("linear_backward", _linear_backward, "CompositeExplicitAutograd")
torch.library.register_fake("megatron_lite::linear", lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))
torch.library.register_fake("megatron_lite::linear_backward", lambda grad, x, weight: x.new_empty(x.shape))
