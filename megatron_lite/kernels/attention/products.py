"""The three matrix products of grouped-query attention, on `[b, heads, s, d]` tensors.

The query heads that share a key head are stacked along the rows, so keys and values are never repeated.
"""

import torch.nn.functional as F
from torch import Tensor


def heads_first(x: Tensor) -> Tensor:
    """View `[s, b, heads, d]` as `[b, heads, s, d]`."""
    return x.permute(1, 2, 0, 3)


def sequence_first(x: Tensor) -> Tensor:
    """View `[b, heads, s, d]` as `[s, b, heads, d]`."""
    return x.permute(2, 0, 1, 3)


def pad_channels(x: Tensor, width: int) -> Tensor:
    """`x` with zeros up to `width` in its last dimension: `x` itself if it is that wide."""
    missing = width - x.shape[-1]
    return F.pad(x, (0, missing)) if missing else x


def pair(q: Tensor, k: Tensor) -> Tensor:
    """q k^T: `[b, heads, s_q, d]` and `[b, kv_heads, s_k, d]` give `[b, heads, s_q, s_k]`."""
    return (_stack(q, k.shape[1]) @ k.mT).view(*q.shape[:3], k.shape[2])


def sum_over_keys(weights: Tensor, v: Tensor) -> Tensor:
    """w v: `[b, heads, s_q, s_k]` and `[b, kv_heads, s_k, d]` give `[b, heads, s_q, d]`."""
    return (_stack(weights, v.shape[1]) @ v).view(*weights.shape[:3], v.shape[3])


def sum_over_queries(weights: Tensor, q: Tensor, kv_heads: int) -> Tensor:
    """w^T q: `[b, heads, s_q, s_k]` and `[b, heads, s_q, d]` give `[b, kv_heads, s_k, d]`."""
    return _stack(weights, kv_heads).mT @ _stack(q, kv_heads)


def _stack(x: Tensor, kv_heads: int) -> Tensor:
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])
