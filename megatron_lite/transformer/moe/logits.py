"""The router's product. Its logits have at least fp32's precision, since rounding would change the choice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.kernels.precision import widen
from megatron_lite.kernels.weight_gradient import sink_of, weight_gradient


def _multiplies_16_bits(x: Tensor, weight: Tensor) -> bool:
    """Whether the device can sum exact products of these operands in fp32, with no wider copy of them."""
    return x.is_cuda and x.dtype == weight.dtype and x.element_size() == 2


def _splits_gradient(x: Tensor, weight: Tensor) -> bool:
    """Not for fp16, in whose range the balancing loss's gradients would underflow even under a loss scale."""
    return x.dtype == torch.bfloat16 and _multiplies_16_bits(x, weight)


def _two_bf16_terms(grad: Tensor) -> Tensor:
    """fp32 `[n, E]` as bf16 `[n, 2 E]`: its rounded value, then what the rounding lost.

    Their sum has 16 significant bits. One term's 8 are too few: a token's gradients nearly cancel over the experts,
    so the rounding errors would be multiplied by whatever the experts' weights have in common.
    """
    terms = grad.new_empty(grad.shape[0], 2 * grad.shape[1], dtype=torch.bfloat16)
    rounded, lost = terms.chunk(2, dim=1)
    rounded.copy_(grad)
    torch.sub(grad, rounded, out=lost)
    return terms


class _PreciseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.sink = sink_of(weight)
        ctx.input_dtype = x.dtype
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.splits_gradient = _splits_gradient(x, weight)
        if _multiplies_16_bits(x, weight):
            return torch.mm(x.flatten(0, -2), weight.t(), out_dtype=torch.float32).unflatten(0, x.shape[:-1])
        wide = widen(x)
        return wide @ weight.to(wide.dtype).t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_input, needs_weight = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        terms = _two_bf16_terms(rows) if ctx.splits_gradient else None

        def accumulate(target: Tensor) -> None:
            if terms is None:
                target += rows.t() @ x.flatten(0, -2).to(rows.dtype)
                return
            for term in terms.chunk(2, dim=1):
                kernels.accumulate_weight_grad(target, term, x)

        grad_x = None
        if needs_input:
            if terms is None:
                grad_x = (rows @ weight.to(rows.dtype)).to(ctx.input_dtype)
            else:
                # One product over both terms, so that the result is rounded once.
                grad_x = kernels.linear_input_grad(terms, torch.cat((weight, weight)))
            grad_x = grad_x.unflatten(0, grad.shape[:-1])
        return grad_x, weight_gradient(weight, ctx.sink, accumulate) if needs_weight else None


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`[s, b, h] -> [s, b, E]`, by `weight` `[E, h]`. Backward keeps both as they are, and no wider copy."""
    return _PreciseLinear.apply(x, weight)
