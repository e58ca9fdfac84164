"""Rotary position embeddings in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.precision import widen


def _pairs(x: Tensor, half: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    return x[..., :half], x[..., half : 2 * half]


def _rotate_into(out: Tensor, x: Tensor, rotary: Rotary | None, inverse: bool) -> Tensor:
    if rotary is None:
        return out.copy_(x)
    x = widen(x)
    if out.dtype != x.dtype:
        return out.copy_(rotate(x, rotary, inverse))
    cos, sin = rotary.cos.to(x.dtype).unsqueeze(2), rotary.sin.to(x.dtype).unsqueeze(2)
    half, sign = cos.shape[-1], -1 if inverse else 1
    first, second = _pairs(x, half, rotary.interleaved)
    out_first, out_second = _pairs(out, half, rotary.interleaved)
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)
    if 2 * half < x.shape[-1]:
        out[..., 2 * half :] = x[..., 2 * half :]
    return out


def rotate(x: Tensor, rotary: Rotary, inverse: bool) -> Tensor:
    """A rotated, contiguous copy of `x`. A rotation is orthogonal, so its backward is its `inverse`."""
    return _rotate_into(x.new_empty(x.shape), x, rotary, inverse)


def rotate_qkv(q: Tensor, k: Tensor, v: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous copies of all three, with `q` and `k` rotated."""
    return rotate(q, rotary, False), rotate(k, rotary, False), v.clone(memory_format=torch.contiguous_format)


def split_qkv_backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, rotary: Rotary | None) -> Tensor:
    """The gradient of the fused `[s, b, Q|K|V]`."""
    length, batch, heads, head_size = grad_q.shape
    counts = [heads, grad_k.shape[2], grad_v.shape[2]]
    grad = grad_q.new_empty(length, batch, sum(counts), head_size)
    out_q, out_k, out_v = grad.split(counts, dim=2)
    _rotate_into(out_q, grad_q, rotary, inverse=True)
    _rotate_into(out_k, grad_k, rotary, inverse=True)
    out_v.copy_(grad_v)
    return grad.flatten(2)


def split_heads_first(qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """`[s, b, Q|K|V]` to three new tensors `[b, n, s, d]`, each laid out as `[s, b, n, d]`, with Q and K rotated."""
    q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split_with_sizes((heads, kv_heads, kv_heads), 2)
    q, k, v = (part.permute(1, 2, 0, 3) for part in rotate_qkv(q, k, v, rotary))
    return q, k, v


def join_heads_first(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, rotary: Rotary | None) -> Tensor:
    """`split_qkv_backward`, from gradients of shape `[b, n, s, d]`."""
    grad_q, grad_k, grad_v = (grad.permute(2, 0, 1, 3) for grad in (grad_q, grad_k, grad_v))
    return split_qkv_backward(grad_q, grad_k, grad_v, rotary)
