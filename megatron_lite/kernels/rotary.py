"""Rotary position embeddings (arXiv 2104.09864), alone or fused with the split of `[Q|K|V]`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_lite.kernels import traceable
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import Rotary


def _check_fit(rotary: Rotary, length: int, batch: int, head_size: int) -> None:
    shape = rotary.cos.shape
    if rotary.sin.shape != shape or shape[:-1] not in ((length, batch), (length, 1)):
        raise ValueError(
            f"rotary tables of shapes {list(shape)} and {list(rotary.sin.shape)} "
            f"do not fit {length} positions in a batch of {batch}"
        )
    if 2 * shape[-1] > head_size:
        raise ValueError(f"{2 * shape[-1]} rotary channels do not fit in heads of size {head_size}")


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotary: Rotary) -> Tensor:
        ctx.backend, ctx.rotary = backend_for(x), rotary
        return ctx.backend.rotate(x, rotary, inverse=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.rotate(grad, ctx.rotary, inverse=True), None


class _SplitQKV(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary | None) -> tuple[Tensor, ...]:
        ctx.backend, ctx.rotary = backend_for(qkv), rotary
        q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], dim=2)
        # V is copied whenever Q and K are: as a view it would keep their unrotated values alive.
        return (q, k, v) if rotary is None else ctx.backend.rotate_qkv(q, k, v, rotary)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backend.split_qkv_backward(grad_q, grad_k, grad_v, ctx.rotary), None, None, None


def rope(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotate `x`, of shape `[s, b, heads, d]` and any strides."""
    length, batch, _, head_size = x.shape
    _check_fit(rotary, length, batch, head_size)
    if is_dynamo_compiling():
        return traceable.rope(x, rotary)
    return _Rope.apply(x, rotary)


def split_qkv(qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """`[s, b, (heads + 2 * kv_heads) * d]` -> Q, K and V as `[s, b, n, d]`, with Q and K rotated.

    The three are views of `qkv` without `rotary`, and three new contiguous tensors with it.
    """
    length, batch, width = qkv.shape
    head_size, left_over = divmod(width, heads + 2 * kv_heads)
    if left_over:
        raise ValueError(f"a width of {width} does not split into {heads} + 2 x {kv_heads} heads")
    if rotary is not None:
        _check_fit(rotary, length, batch, head_size)
    if is_dynamo_compiling():
        return traceable.split_qkv(qkv, heads, kv_heads, rotary)
    return _SplitQKV.apply(qkv, heads, kv_heads, rotary)
