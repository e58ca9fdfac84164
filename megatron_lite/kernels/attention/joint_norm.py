"""OLMo's QK norm, over all heads at once, fused with the split of `[Q|K|V]` and with RoPE.

It computes what two norms and `split_qkv` do in turn. They are its reference, and run wherever it does not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.attention.qk_norm import fits_fused_split, gradient_targets, returned_gradients
from megatron_lite.kernels.operands import JointNorm, Rotary
from megatron_lite.kernels.weight_gradient import sink_of

# Backward holds five values for each of a token's channels, in the registers of one multiprocessor.
_MOST_CHANNELS = 8192


def fuses_joint_norm(qkv: Tensor, q_weight: Tensor, head_size: int, rotary: Rotary) -> bool:
    """Whether `JointlyNormedSplit` takes these. A kernel pads the heads, and their size, to powers of two."""
    heads = len(q_weight) // head_size
    padded_channels = 1 << ((heads - 1).bit_length() + (head_size - 1).bit_length())
    return padded_channels <= _MOST_CHANNELS and fits_fused_split(qkv, q_weight.dtype, head_size, rotary)


class JointlyNormedSplit(torch.autograd.Function):
    """`[s, b, Q|K|V]` -> Q, K and V as `[s, b, n, d]`, for RMSNorm. V is a view of the input, which is saved.

    On several ranks, forward and backward each call `norm.sum_over_ranks` once, for Q and K together.
    """

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, rotary: Rotary, norm: JointNorm
    ) -> tuple[Tensor, Tensor, Tensor]:
        from megatron_lite.kernels.attention import triton_joint_norm

        ctx.kernels = triton_joint_norm
        ctx.settings = rotary, norm
        ctx.sinks = sink_of(q_weight), sink_of(k_weight)
        by_head = qkv.unflatten(2, (-1, norm.head_size))
        q, k, squares = triton_joint_norm.forward(by_head, (q_weight.contiguous(), k_weight.contiguous()), rotary, norm)
        ctx.save_for_backward(qkv, q_weight, k_weight, squares)
        return q, k, by_head[:, :, q.shape[2] + k.shape[2] :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_weight, k_weight, squares = ctx.saved_tensors
        rotary, norm = ctx.settings
        weights = q_weight.contiguous(), k_weight.contiguous()
        targets = gradient_targets(weights, ctx.sinks) if any(ctx.needs_input_grad[1:3]) else ()
        # Saved-tensor hooks may give back other strides.
        by_head = qkv.contiguous().unflatten(2, (-1, norm.head_size))
        grad_qkv = ctx.kernels.backward(grads, by_head, weights, squares.contiguous(), rotary, norm, targets)
        return grad_qkv, *returned_gradients(targets, ctx.sinks, qkv.dtype), None, None
