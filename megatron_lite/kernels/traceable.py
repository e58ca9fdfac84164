"""The kernels as plain formulas, which `torch.compile` differentiates and fuses across.

Each takes the arguments of the kernel of its name, and rounds where that one rounds.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.precision import widen
from megatron_lite.rng import Dropout

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activation(x: Tensor, kind: str, gated: bool, clamp: float | None = None, offset: float = 0.0) -> Tensor:
    if not gated:
        return _FUNCTIONS[kind](widen(x)).to(x.dtype)
    gate, up = widen(x).chunk(2, dim=-1)
    if clamp is not None:
        gate = gate.clamp(max=clamp)
        up = up.clamp(-clamp, clamp)
    if offset:
        up = up + offset
    return (_FUNCTIONS[kind](gate) * up).to(x.dtype)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else (x + residual).to(residual.dtype)
    wide = widen(total)
    if not rms:
        wide = wide - wide.mean(-1, keepdim=True)
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed = normed * (widen(weight) + 1 if zero_centered else widen(weight))
    return (normed if bias is None else normed + bias).to(weight.dtype), total


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None) -> Tensor:
    out = widen(x) if bias is None else widen(x) + bias
    if dropout is not None:
        out = out * dropout.keep(x.shape[-1]) * dropout.scale
    return out.to(x.dtype) if residual is None else (out + residual).to(residual.dtype)


def rope(x: Tensor, rotary: Rotary) -> Tensor:
    cos, sin = rotary.cos.unsqueeze(2), rotary.sin.unsqueeze(2)
    width, axis = 2 * cos.shape[-1], -1 if rotary.interleaved else -2
    first, second = widen(x[..., :width]).unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def split_qkv(qkv: Tensor, heads: int, kv_heads: int, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], dim=2)
    return (q, k, v) if rotary is None else (rope(q, rotary), rope(k, rotary), v.contiguous())


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout: Dropout | None) -> Tensor:
    """Over whole sequences. `dropout` is the hashed one, which needs the scores."""
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    if dropout is None:
        width = v.shape[3]
        if width < k.shape[3]:
            # Only some fused kernels take narrower values, and the others would give way to one that keeps the scores.
            v = F.pad(v, (0, k.shape[3] - width))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=q.shape != k.shape)
        if width < k.shape[3]:
            out = out[..., :width]
    else:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = widen((q * scale) @ k.mT)
        if causal:
            scores = scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)
        out = (scores.softmax(-1).to(q.dtype) * dropout.keep(k.shape[2])) @ v * dropout.scale
    return out.permute(2, 0, 1, 3).flatten(2)
