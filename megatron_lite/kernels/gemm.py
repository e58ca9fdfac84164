"""The three matrix products of a linear layer. None is recorded by autograd.

Off CUDA, 16-bit operands are multiplied in fp32: most CPUs have no instructions for them, and the
conversion costs far less than the emulation.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.meter import meter_for
from megatron_lite.kernels.precision import widen
from megatron_lite.kernels.unrecorded import unrecorded

# oneDNN generates code for each new shape, which smaller GEMMs do not repay.
_ONEDNN_PRODUCTS = 1 << 24
# Its results are added to a gradient this many elements at a time, while they are still in the cache.
_ONEDNN_BLOCK = 1 << 19


@cache
def _prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which is tuned for Intel's processors only.

    On AMD's, oneDNN is up to 40% faster for wide outputs. The choice is by vendor rather than by timing,
    so that a resumed run rounds as the first did.
    """
    try:
        with open("/proc/cpuinfo") as info:
            is_amd = "AuthenticAMD" in info.read(1024)
    except OSError:
        return False
    return is_amd and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def _onednn_repays_a_copy() -> bool:
    """It cannot write to a given tensor. Where MKL leaves AVX-512 unused, it is twice as fast, and wins even so."""
    return _prefers_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _takes_onednn(x: Tensor, right: Tensor, with_copy: bool) -> bool:
    large = x.numel() * right.shape[1] >= _ONEDNN_PRODUCTS
    fits = large and x.is_cpu and x.dtype == right.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    return fits and (_onednn_repays_a_copy() if with_copy else _prefers_onednn())


def _onednn(x: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, right.t(), bias, "none", [], "")


def _padded(rows: Tensor) -> Tensor:
    """With rows of zeros, up to one of eight lengths an octave.

    An expert gets another number of rows in every pass, and oneDNN keeps megabytes for each shape it has seen.
    """
    missing = -len(rows) % max(1 << len(rows).bit_length() >> 4, 16)
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


@unrecorded
def _product(x: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    on_gpu = x.is_cuda
    if not on_gpu and x.element_size() == 2 and not x.is_meta:
        wide = _product(widen(x), widen(right), None if bias is None else widen(bias), None)
        return wide.to(x.dtype) if out is None else out.copy_(wide)
    *leading, depth = x.shape
    width = right.shape[1]
    if out is None:
        if not on_gpu and _takes_onednn(x, right, with_copy=False):
            return _onednn(x, right, bias)
        # Not a view of the 2-D product: autograd forbids writing to a view that a custom function returns.
        out = x.new_empty((*leading, width))
    rows = math.prod(leading)
    left = x.reshape(rows, depth)
    result = out.view(rows, width)
    if not on_gpu and _takes_onednn(left, right, with_copy=True):
        result.copy_(_onednn(_padded(left), right, bias)[: len(left)])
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
    if not _takes_onednn(left, right, with_copy=True):
        return target.addmm_(left, right)
    left, right = _padded(left.t()).t(), _padded(right).contiguous()
    step = max(_ONEDNN_BLOCK // right.shape[1], 256)
    for sums, rows in zip(target.split(step), left.split(step), strict=True):
        sums += _onednn(rows, right)
    return target
