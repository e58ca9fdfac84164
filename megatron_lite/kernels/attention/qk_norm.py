"""The split of `[Q|K|V]`, the norms of Q's and K's heads, and RoPE: one launch forward, and two backward.

It computes what `split_qkv`, `norm` and `rope` do in turn. They are its reference, and run wherever it does not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import runs_triton
from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.weight_gradient import GradientSink, sink_of


def fuses_qk_norm(qkv: Tensor, weight: Tensor, rotary: Rotary) -> bool:
    """Whether `NormedSplit` takes these. Only Triton has it."""
    return runs_triton(qkv) and fits_fused_split(qkv, weight.dtype, len(weight), rotary)


def fits_fused_split(qkv: Tensor, weight_dtype: torch.dtype, head_size: int, rotary: Rotary) -> bool:
    """Whether RoPE pairs the two halves of whole heads."""
    length, batch, _ = qkv.shape
    half, odd = divmod(head_size, 2)
    return (
        qkv.dtype == weight_dtype
        and qkv.is_contiguous()
        and not (odd or rotary.interleaved)
        and rotary.cos.shape in ((length, 1, half), (length, batch, half))
    )


class NormedSplit(torch.autograd.Function):
    """`[s, b, Q|K|V]` -> Q, K and V as `[s, b, n, d]`, for RMSNorm. V is a view of the input, which is saved."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        heads: int,
        rotary: Rotary,
        eps: float,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        from megatron_lite.kernels.attention import triton_qk_norm

        ctx.save_for_backward(qkv, q_weight, k_weight)
        ctx.kernels = triton_qk_norm
        ctx.settings = rotary, float(eps), zero_centered
        ctx.sinks = sink_of(q_weight), sink_of(k_weight)
        by_head = qkv.unflatten(2, (-1, q_weight.shape[0]))
        weights = q_weight.contiguous(), k_weight.contiguous()
        q, k = triton_qk_norm.forward(by_head, weights, heads, rotary, float(eps), zero_centered=zero_centered)
        return q, k, by_head[:, :, heads + k.shape[2] :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_weight, k_weight = ctx.saved_tensors
        rotary, eps, zero_centered = ctx.settings
        weights = q_weight.contiguous(), k_weight.contiguous()
        targets = gradient_targets(weights, ctx.sinks) if any(ctx.needs_input_grad[1:3]) else ()
        # Saved-tensor hooks may give back other strides.
        by_head = qkv.contiguous().unflatten(2, (-1, q_weight.shape[0]))
        grad_qkv = ctx.kernels.backward(grads, by_head, weights, rotary, eps, targets, zero_centered=zero_centered)
        return grad_qkv, *returned_gradients(targets, ctx.sinks, qkv.dtype), None, None, None, None


def gradient_targets(weights: tuple[Tensor, ...], sinks: tuple[GradientSink | None, ...]) -> tuple[Tensor, ...]:
    """What a kernel adds each weight's gradient to: the engine's buffer, or else zeros."""
    return tuple(
        torch.zeros_like(weight, dtype=compute_dtype(weight.dtype)) if sink is None else sink.target
        for weight, sink in zip(weights, sinks, strict=True)
    )


def returned_gradients(
    targets: tuple[Tensor, ...], sinks: tuple[GradientSink | None, ...], dtype: torch.dtype
) -> list[Tensor | None]:
    """What autograd gets for each weight. Without `targets`, all are frozen."""
    if not targets:
        return [None] * len(sinks)
    return [target.to(dtype) if sink is None else None for target, sink in zip(targets, sinks, strict=True)]
