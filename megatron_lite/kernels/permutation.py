"""Copies each token to its experts' rows, and sums those rows back into tokens.

`slots` is int64 `[n, c]`: the `c` rows of each of `n` tokens. It must be a permutation of `range(n * c)`,
which is not checked, since that would wait for the device. Each row then has one writer and each token
one reader, so neither direction needs atomics.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import backend_for


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.save_for_backward(slots)
        return ctx.backend.permute_forward(x, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (slots,) = ctx.saved_tensors
        return ctx.backend.combine_forward(grad, slots, None), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        ctx.backend = backend_for(y)
        ctx.save_for_backward(y if ctx.needs_input_grad[2] else None, slots, weights)
        return ctx.backend.combine_forward(y, slots, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        y, slots, weights = ctx.saved_tensors
        if weights is None:
            return ctx.backend.permute_forward(grad, slots), None, None
        grad_y, grad_weights = ctx.backend.combine_backward(grad, y, slots, weights)
        return grad_y, None, grad_weights


def _check_slots(slots: Tensor) -> None:
    if slots.dtype != torch.int64 or slots.dim() != 2 or slots.shape[1] == 0:
        raise ValueError(f"slots must be int64 [n, c] with c > 0, not {slots.dtype} {list(slots.shape)}")


def _check_rows(matrix: Tensor, rows: int) -> None:
    if matrix.dim() != 2 or matrix.shape[0] != rows:
        raise ValueError(f"the slots need a matrix of {rows} rows, not {list(matrix.shape)}")


def permute(x: Tensor, slots: Tensor) -> Tensor:
    """`[n, h] -> [n * c, h]`, with `y[slots[i, j]] = x[i]`. Saves only `slots`."""
    _check_slots(slots)
    _check_rows(x, slots.shape[0])
    return _Permute.apply(x, slots)


def combine(y: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """`[n * c, h] -> [n, h]`: the sum over j of `weights[i, j] * y[slots[i, j]]`, in `y`'s dtype.

    The arithmetic is in `y`'s compute dtype. `y` is saved only if `weights` needs a gradient.
    """
    _check_slots(slots)
    _check_rows(y, slots.numel())
    if weights is not None and weights.shape != slots.shape:
        raise ValueError(f"the weights have shape {list(weights.shape)}, not {list(slots.shape)}")
    return _Combine.apply(y, slots, weights)
