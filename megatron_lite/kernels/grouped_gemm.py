"""The three matrix products of `gemm`, for stacked weights and rows grouped by expert.

None is recorded by autograd. A group may be empty, and so may all of them. Each product takes one of three ways:

- torch's `grouped_mm`, for bf16 rows on the GPUs that it has a kernel for. It can neither add a bias nor accumulate.
- A Triton kernel, in one launch, for other 16-bit products on NVIDIA's GPUs from Ampere on.
- One plain GEMM for each expert: where the experts are few, and anywhere else.
"""

from functools import cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels import torch_backend
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import RowGroups
from megatron_lite.kernels.unrecorded import unrecorded

# The limits of the CUTLASS kernel behind `grouped_mm`.
_ALIGNMENT_BYTES = 16
_MAX_GROUPS = 1023

# cuBLAS tunes each GEMM by its shape, and splits a deep one over idle SMs. That is worth a launch for each expert if
# they are very few, or if each one's matrix alone has enough tiles to fill a GPU, as Mixtral's have.
_FEW_EXPERTS = 4
_FEW_LARGE_EXPERTS = 8
_LARGE_MATRIX_ELEMENTS = 1 << 22


def _check_fit(rows: Tensor, stacked: Tensor, groups: RowGroups) -> None:
    if stacked.shape[0] != len(groups.sizes) or rows.shape[0] != sum(groups.sizes):
        raise ValueError(
            f"{len(groups.sizes)} groups of {sum(groups.sizes)} rows in all "
            f"do not fit {len(stacked)} experts and {len(rows)} rows"
        )


def _check_width(rows: Tensor, width: int) -> None:
    """A Triton kernel would read past the rows' end."""
    if rows.dim() != 2 or rows.shape[1] != width:
        raise ValueError(f"the experts need rows of width {width}, not {list(rows.shape)}")


@cache
def _nvidia_generation(device: int) -> int:
    """A GPU's major compute capability, or 0 for another maker's."""
    return torch.cuda.get_device_capability(device)[0] if torch.version.hip is None else 0


def _has_grouped_kernel(x: Tensor) -> bool:
    """Anywhere else `grouped_mm` is itself a loop, and first waits to read the offsets from the device."""
    return x.is_cuda and x.dtype == torch.bfloat16 and _nvidia_generation(x.get_device()) in (9, 10)


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row is dense, and starts and ends on a boundary."""
    row_bytes = tensor.shape[-1] * tensor.element_size()
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == row_bytes % _ALIGNMENT_BYTES == 0


def _takes_grouped_mm(rows: Tensor, weight: Tensor) -> bool:
    # One expert is a plain GEMM, which cuBLAS tunes by shape.
    return (
        _has_grouped_kernel(rows)
        and rows.shape[0] > 0
        and 1 < weight.shape[0] <= _MAX_GROUPS
        and _is_aligned(rows)
        and _is_aligned(weight)
        # Otherwise `grouped_mm` pads the rows of its result.
        and weight.shape[1] * weight.element_size() % _ALIGNMENT_BYTES == 0
    )


def _backend(rows: Tensor, stacked: Tensor) -> ModuleType:
    """Where `grouped_mm` does not serve: Triton's one launch, or torch's loop over the experts of `stacked`."""
    if rows.is_meta:
        return backend_for(rows)
    experts = stacked.shape[0]
    is_large = stacked.numel() >= experts * _LARGE_MATRIX_ELEMENTS
    if experts <= (_FEW_LARGE_EXPERTS if is_large else _FEW_EXPERTS) or not stacked.is_contiguous():
        return torch_backend
    # Triton's tiles are made for tensor cores that are fed by asynchronous copies.
    if rows.is_cuda and (rows.element_size() != 2 or _nvidia_generation(rows.get_device()) < 8):
        return torch_backend
    return backend_for(rows)


@unrecorded
def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups) -> Tensor:
    """`[rows, in] -> [rows, out]`, by each row's expert of `weight` `[E, out, in]` and `bias` `[E, out]`."""
    _check_fit(x, weight, groups)
    _check_width(x, weight.shape[2])
    if bias is None and _takes_grouped_mm(x, weight):
        return F.grouped_mm(x, weight.mT, offs=groups.ends)
    return _backend(x, weight).grouped_linear(x, weight, bias, groups)


@unrecorded
def grouped_linear_input_grad(grad: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
    """`[rows, out] -> [rows, in]`: each row times its expert's weight."""
    _check_fit(grad, weight, groups)
    _check_width(grad, weight.shape[1])
    if _takes_grouped_mm(grad, weight):
        return F.grouped_mm(grad, weight, offs=groups.ends)
    return _backend(grad, weight).grouped_linear_input_grad(grad, weight, groups)


@unrecorded
def accumulate_grouped_weight_grad(target: Tensor, grad: Tensor, x: Tensor, groups: RowGroups) -> None:
    """`target[e] += grad.T @ x` over expert e's rows, in place.

    `target` may be fp32 while the operands have 16 bits. The product is then never rounded to 16 bits.
    """
    _check_fit(grad, target, groups)
    _check_fit(x, target, groups)
    _check_width(grad, target.shape[1])
    _check_width(x, target.shape[2])
    _backend(grad, target).accumulate_grouped_weight_grad(target, grad, x, groups)


@unrecorded
def accumulate_grouped_bias_grad(target: Tensor, grad: Tensor, groups: RowGroups) -> None:
    """`target[e] +=` the sum of expert e's rows, in place. The sum has at least fp32's precision."""
    _check_fit(grad, target, groups)
    _check_width(grad, target.shape[1])
    _backend(grad, target).accumulate_grouped_bias_grad(target, grad, groups)
