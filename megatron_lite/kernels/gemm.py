"""The three matrix products of a linear layer. None is recorded by autograd.

A CPU multiplies bf16 directly if it has instructions for that. Other 16-bit operands are widened to fp32, which costs
far less than emulating them. So are those of a weight's gradient: torch has no CPU product from 16 bits into fp32.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels import onednn
from megatron_lite.kernels.meter import meter_for
from megatron_lite.kernels.precision import is_emulated, widen
from megatron_lite.kernels.unrecorded import unrecorded


@unrecorded
def _product(x: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    on_gpu = x.is_cuda
    if not on_gpu and is_emulated(x):
        wide = _product(widen(x), widen(right), None if bias is None else widen(bias), None)
        return wide.to(x.dtype) if out is None else out.copy_(wide)
    *leading, depth = x.shape
    width = right.shape[1]
    if out is None:
        if not on_gpu and onednn.is_faster(x, right, with_copy=False):
            return onednn.product(x, right, bias)
        # Not a view of the 2-D product: autograd forbids writing to a view that a custom function returns.
        out = x.new_empty((*leading, width))
    rows = math.prod(leading)
    left = x.reshape(rows, depth)
    result = out.view(rows, width)
    if not on_gpu and onednn.is_faster(left, right, with_copy=True):
        onednn.write_product(result, left, right, bias)
    elif bias is None:
        torch.mm(left, right, out=result)
    else:
        torch.addmm(bias, left, right, out=result)
    return out


def _is_one_call(x: Tensor) -> bool:
    """The usual case on a GPU, where each further call would take the host as long as the launch.

    torch folds the leading dimensions into one GEMM only if their strides are regular, even those of length 1.
    """
    if not x.is_cuda or torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    return x.dim() > 1 and x.is_contiguous() and x.stride(-2) == x.shape[-1]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for any leading dimensions. `out` must be viewable as a matrix."""
    if bias is None and out is None and _is_one_call(x):
        return F.linear(x, weight)
    return _product(x, weight.t(), bias, out)


def linear_input_grad(grad: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`grad @ weight`, for any leading dimensions. `out` must be viewable as a matrix."""
    if out is None and _is_one_call(grad):
        return torch.matmul(grad, weight)
    return _product(grad, weight, None, out)


@unrecorded
def accumulate_weight_grad(target: Tensor, grad: Tensor, x: Tensor) -> None:
    """`target += grad.T @ x` in place, summed over the leading dimensions.

    `target` may be fp32 while the operands have 16 bits. The product is then never rounded to 16 bits.
    """
    if grad.numel() == 0:
        return
    outputs, inputs = target.shape
    left, right, dtype = grad.reshape(-1, outputs).t(), x.reshape(-1, inputs), target.dtype
    if target.is_cuda and dtype != grad.dtype:
        torch.addmm(target, left, right, out_dtype=dtype, out=target)
    elif meter := meter_for(target):
        meter.add_product(target, left, right)
    elif target.is_cuda or target.element_size() > 2:
        _add_product(target, left.to(target.dtype), right.to(target.dtype))
    else:
        target.copy_(_add_product(widen(target), widen(left), widen(right)))


def _add_product(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if onednn.is_faster(left, right, with_copy=True):
        return onednn.add_product(target, left, right)
    return target.addmm_(left, right)
