"""Whose kernels a model's layers call: ours, or a vendor's in place of some of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from megatron_lite.kernels import gemm, grouped_gemm, norms
from megatron_lite.kernels.attention import attention


@dataclass(frozen=True)
class Library:
    """Each function takes the arguments of its default. None owns a parameter or has a state to save.

    `linear_keeping_input` is `linear` for a library that converts its operands. It also returns the converted input,
    which backward saves and gives to `accumulate_weight_grad` in place of the input.
    """

    linear: Callable[..., Tensor] = gemm.linear
    linear_input_grad: Callable[..., Tensor] = gemm.linear_input_grad
    accumulate_weight_grad: Callable[..., None] = gemm.accumulate_weight_grad
    grouped_linear: Callable[..., Tensor] = grouped_gemm.grouped_linear
    grouped_linear_input_grad: Callable[..., Tensor] = grouped_gemm.grouped_linear_input_grad
    accumulate_grouped_weight_grad: Callable[..., None] = grouped_gemm.accumulate_grouped_weight_grad
    norm: Callable[..., Tensor] = norms.norm
    add_norm: Callable[..., tuple[Tensor, Tensor]] = norms.add_norm
    attention: Callable[..., Tensor] = attention
    linear_keeping_input: Callable[..., tuple[Tensor, Tensor]] | None = field(default=None, kw_only=True)

    def __deepcopy__(self, memo: dict[int, object]) -> Library:
        return self


OWN = Library()


def add_then(
    norm: Callable[..., Tensor], x: Tensor, residual: Tensor | None, *weights: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """`add_norm`, from a norm that cannot fuse the sum."""
    total = x if residual is None else (x + residual).to(residual.dtype)
    return norm(total, *weights, **options), total
