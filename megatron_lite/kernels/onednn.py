"""Matrix products by oneDNN, on the CPUs where it beats torch's own choice.

torch multiplies fp32 with MKL, which is tuned for Intel's processors only. The choice here is by processor rather than
by timing, so that a resumed run rounds as the first did.
"""

import re
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN generates code for each new shape, which smaller GEMMs do not repay.
_LEAST_PRODUCTS = 1 << 24
# Its results are added to a gradient this many elements at a time, while they are still in the cache.
_CACHED_ELEMENTS = 1 << 19
# From Zen 5 on, AVX-512 has twice the throughput of AVX2. Zen 4 runs it in two halves.
_FIRST_FAMILY_WITH_WIDE_UNITS = 26


@cache
def _amd_family() -> int:
    """The processor's family, or 0 if it is not AMD's."""
    try:
        with open("/proc/cpuinfo") as info:
            found = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", info.read(1024))
    except OSError:
        return 0
    return int(found[1]) if found else 0


@cache
def _is_built() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_faster(x: Tensor, right: Tensor, *, with_copy: bool) -> bool:
    """Whether `x @ right` should come here. oneDNN cannot write to a given tensor, which then takes a copy."""
    if not x.is_cpu or x.dtype != right.dtype or x.numel() * right.shape[1] < _LEAST_PRODUCTS:
        return False
    if not _is_built() or not torch.backends.mkldnn.enabled:
        return False
    if x.dtype == torch.bfloat16:
        return True  # torch would call oneDNN too, but without `_padded`.
    if x.dtype != torch.float32:
        return False
    # MKL keeps to AVX2 on AMD's processors. Only where that halves its speed does oneDNN repay the copy.
    return _amd_family() >= (_FIRST_FAMILY_WITH_WIDE_UNITS if with_copy else 1)


def product(x: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ right + bias`, for any leading dimensions."""
    if bias is not None:
        bias = bias.contiguous()  # The operator ignores its strides.
    # With leading dimensions it returns a view, and autograd forbids writing to one that a custom function returns.
    return torch.ops.mkldnn._linear_pointwise(x, right.t(), bias, "none", [], "").data


def write_product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    """`out[:] = left @ right + bias`, for matrices."""
    out.copy_(product(_padded(left), right, bias)[: len(left)])


def add_product(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`target += left @ right`, for matrices."""
    left = _padded(left.t()).t()
    right = _padded(right).contiguous()
    step = max(_CACHED_ELEMENTS // right.shape[1], 256)
    for sums, rows in zip(target.split(step), left.split(step), strict=True):
        sums += product(rows, right)
    return target


def _padded(rows: Tensor) -> Tensor:
    """With rows of zeros, up to one of eight lengths an octave.

    An expert gets another number of rows in every pass, and oneDNN keeps megabytes for each shape it has seen.
    """
    missing = -len(rows) % max(1 << len(rows).bit_length() >> 4, 16)
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows
