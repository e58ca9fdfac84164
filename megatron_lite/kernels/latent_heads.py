"""Puts latent attention's heads together. A query or a key is `[content | rotated]`."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import Rotary


class _RotateTails(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotary: Rotary) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.rotary = rotary
        return ctx.backend.rotate_tails(x, rotary, inverse=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.rotate_tails(grad, ctx.rotary, inverse=True), None


class _SplitKeysAndValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, by_head: Tensor, shared_key: Tensor, content: int) -> tuple[Tensor, Tensor]:
        ctx.backend = backend_for(by_head)
        ctx.content = content
        return ctx.backend.split_keys_and_values(by_head, shared_key, content)

    @staticmethod
    def backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_by_head, grad_shared_key = ctx.backend.join_keys_and_values(grad_k, grad_v, ctx.content)
        return grad_by_head, grad_shared_key, None


def rotate_tails(x: Tensor, rotary: Rotary) -> Tensor:
    """A contiguous copy of `x`, `[s, b, heads, d]`, in which the last channels of each head are rotated."""
    length, batch, _, size = x.shape
    tables = rotary.cos.shape
    if tables[:2] not in ((length, batch), (length, 1)) or 2 * tables[2] >= size:
        raise ValueError(f"rotary tables of shape {list(tables)} do not fit the ends of heads of shape {list(x.shape)}")
    return _RotateTails.apply(x, rotary)


def split_keys_and_values(by_head: Tensor, shared_key: Tensor, content: int) -> tuple[Tensor, Tensor]:
    """Keys, `[content | shared_key]`, and values, as two new tensors of shape `[s, b, heads, d]`.

    Args:
        by_head: `[s, b, heads, content | value]`.
        shared_key: `[s, b, d]`. Its gradient is summed over the heads in at least fp32.
    """
    if shared_key.shape[:-1] != by_head.shape[:2] or not 0 < content < by_head.shape[3]:
        raise ValueError(
            f"heads of shape {list(by_head.shape)} do not fit a shared key of shape {list(shared_key.shape)} and "
            f"{content} channels of content"
        )
    return _SplitKeysAndValues.apply(by_head, shared_key, content)
