"""LoRA's term of a linear layer, `scale x (x @ A.T) @ B.T`.

Its GEMMs add into the layer's own output and input gradient, so no tensor of their size is made or read for the sum.
Only the narrow `[tokens, rank]` tensor between the two factors is ever communicated.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from megatron_lite.kernels.precision import is_emulated, widen


class LowRank(NamedTuple):
    """`a` is `[rank, in]` and `b` is `[out, rank]`, as this rank holds them."""

    a: Tensor
    b: Tensor
    scale: float


def narrow_product(x: Tensor, right: Tensor, scale: float) -> Tensor:
    """`scale x x @ right`, as `[tokens, rank]`."""
    rows = x.reshape(-1, x.shape[-1])
    if is_emulated(x):
        return narrow_product(widen(rows), widen(right), scale).to(x.dtype)
    return rows.new_empty(rows.shape[0], right.shape[1]).addmm_(rows, right, beta=0, alpha=scale)


def add_wide_product(total: Tensor, narrow: Tensor, right: Tensor) -> None:
    """`total += narrow @ right`, for a contiguous `total` with any leading dimensions."""
    rows = total.view(-1, total.shape[-1])
    if is_emulated(total):
        rows.copy_(widen(rows).addmm_(widen(narrow), widen(right)))
    else:
        rows.addmm_(narrow, right)
