"""The grouped products in torch: one GEMM for each expert that has rows."""

from __future__ import annotations

from torch import Tensor

from megatron_lite.kernels.gemm import accumulate_weight_grad, linear, linear_input_grad
from megatron_lite.kernels.operands import RowGroups
from megatron_lite.kernels.precision import compute_dtype


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[1])
    for expert, rows in groups.occupied():
        linear(x[rows], weight[expert], None if bias is None else bias[expert], out=out[rows])
    return out


def grouped_linear_input_grad(grad: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
    out = grad.new_empty(grad.shape[0], weight.shape[2])
    for expert, rows in groups.occupied():
        linear_input_grad(grad[rows], weight[expert], out=out[rows])
    return out


def accumulate_grouped_weight_grad(target: Tensor, grad: Tensor, x: Tensor, groups: RowGroups) -> None:
    for expert, rows in groups.occupied():
        accumulate_weight_grad(target[expert], grad[rows], x[rows])


def accumulate_grouped_bias_grad(target: Tensor, grad: Tensor, groups: RowGroups) -> None:
    for expert, rows in groups.occupied():
        target[expert].add_(grad[rows].sum(0, dtype=compute_dtype(grad.dtype)))
