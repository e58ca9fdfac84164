"""Attention over two sets of keys, from attention over each."""

import torch
from torch import Tensor

from megatron_lite.kernels.backend import runs_triton
from megatron_lite.kernels.precision import widen


def merge_(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Add the keys of `part` to those of `out`, in place.

    Outputs are `[s, heads, d]` with a contiguous last dimension, and logsumexps are `[heads, s]`.
    """
    if runs_triton(out):
        from megatron_lite.kernels.attention import triton_merge

        triton_merge.merge_(out, lse, part, part_lse)
        return
    merged = widen(out)
    share = torch.sigmoid(part_lse - lse).t().unsqueeze(2)
    merged.lerp_(widen(part), share.to(merged.dtype))
    if merged is not out:
        out.copy_(merged)
    lse.copy_(torch.logaddexp(lse, part_lse))
