"""The split of `[Q|K|V]` into the order of dimensions that torch's attention takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import Rotary


class SplitHeadsFirst(torch.autograd.Function):
    """`split_qkv`, with results of shape `[b, heads, s, d]`. Permuting them in here saves three autograd nodes."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary | None) -> tuple[Tensor, ...]:
        ctx.backend = backend_for(qkv)
        ctx.rotary = rotary
        length, batch, _ = qkv.shape
        if rotary is not None and rotary.cos.shape[:2] not in ((length, 1), (length, batch)):
            raise ValueError(
                f"rotary tables of shape {list(rotary.cos.shape)} do not fit {length} positions in a batch of {batch}"
            )
        if rotary is not None:
            return ctx.backend.split_heads_first(qkv, heads, kv_heads, rotary)
        by_head = qkv.view(length, batch, heads + 2 * kv_heads, -1)
        return by_head.permute(1, 2, 0, 3).split_with_sizes((heads, kv_heads, kv_heads), 1)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backend.join_heads_first(grad_q, grad_k, grad_v, ctx.rotary), None, None, None
