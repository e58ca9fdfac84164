"""OLMo's QK norm, over all heads at once, fused with the split of `[Q|K|V]` and with RoPE.

It computes what two norms and `split_qkv` do in turn. They run wherever it does not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.attention.qk_norm import fits_fused_split, gradient_targets, returned_gradients
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import JointNorm, Rotary
from megatron_lite.kernels.weight_gradient import sink_of

# Triton's backward holds five values for each of a token's channels, in the registers of one multiprocessor.
_MOST_CHANNELS = 8192


def fuses_joint_norm(qkv: Tensor, q_weight: Tensor, heads: int, rotary: Rotary) -> bool:
    """Whether `JointlyNormedSplit` takes these. Triton pads the heads, and their size, to powers of two."""
    head_size = len(q_weight) // heads
    padded_channels = 1 << ((heads - 1).bit_length() + (head_size - 1).bit_length())
    return padded_channels <= _MOST_CHANNELS and fits_fused_split(qkv, q_weight.dtype, head_size, rotary)


class JointlyNormedSplit(torch.autograd.Function):
    """`[s, b, Q|K|V]` -> Q, K and V as `[s, b, n, d]`, for RMSNorm. V is a view of the input, which is saved.

    On several ranks, forward and backward each call `sum_over_ranks` once, which sums `[s * b, Q|K]` in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        rotary: Rotary,
        norm: JointNorm,
        sum_over_ranks: Callable[[Tensor], object],
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.backend = backend_for(qkv)
        ctx.settings = rotary, norm, sum_over_ranks
        ctx.sinks = sink_of(q_weight), sink_of(k_weight)
        by_head = _by_head(qkv, norm)
        squares = None
        if norm.ranks > 1:
            squares = ctx.backend.joint_norm_squares(by_head, norm)
            sum_over_ranks(squares)
        weights = q_weight.contiguous(), k_weight.contiguous()
        q, k, squares = ctx.backend.joint_norm_forward(by_head, weights, squares, rotary, norm)
        ctx.save_for_backward(qkv, q_weight, k_weight, squares)
        return q, k, by_head[:, :, norm.heads + norm.kv_heads :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Saved-tensor hooks may give back other strides.
        qkv, q_weight, k_weight, squares = (saved.contiguous() for saved in ctx.saved_tensors)
        rotary, norm, sum_over_ranks = ctx.settings
        weights = q_weight, k_weight
        inputs = grads, _by_head(qkv, norm), weights, squares
        projections = None
        if norm.ranks > 1:
            projections = ctx.backend.joint_norm_projections(*inputs, rotary, norm)
            sum_over_ranks(projections)
        targets = gradient_targets(weights, ctx.sinks) if any(ctx.needs_input_grad[1:3]) else ()
        grad_qkv = ctx.backend.joint_norm_backward(*inputs, projections, rotary, norm, targets)
        return grad_qkv, *returned_gradients(targets, ctx.sinks, qkv.dtype), None, None, None


def _by_head(qkv: Tensor, norm: JointNorm) -> Tensor:
    return qkv.unflatten(2, (norm.heads + 2 * norm.kv_heads, -1))
