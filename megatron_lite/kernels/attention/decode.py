"""Attention of one new token over a cache of keys and values."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.kernels.precision import widen
from megatron_lite.kernels.softcap import soft_cap

# cuDNN's kernel makes a new plan for each length, and every step has a new length.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, *, scale: float, softcap: float | None = None, sinks: Tensor | None = None
) -> Tensor:
    """`[1, b, heads * d_v]`, for a query that sees every key.

    Args:
        q: `[1, b, heads, d]`.
        keys, values: `[b, kv_heads, s, d]` and `[b, kv_heads, s, d_v]`, with the tokens in any order.
        softcap, sinks: As `attention` takes them.
    """
    kv_heads = keys.shape[1]
    # The query heads of one KV head become its rows, so keys are never repeated.
    grouped = q[0].unflatten(1, (kv_heads, -1)).contiguous()
    if softcap is None and sinks is None:
        with sdpa_kernel(_CUDA_KERNELS) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1).unsqueeze(0)

    # One token's scores are few. Fused kernels keep them in fp32, and so does this.
    scores = (widen(grouped) * scale) @ widen(keys).mT
    if softcap is not None:
        scores = soft_cap(scores, softcap)
    lse = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.view(kv_heads, -1, 1).to(lse.dtype))
    return ((scores - lse).exp_().to(values.dtype) @ values).flatten(1).unsqueeze(0)
