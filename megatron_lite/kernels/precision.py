"""The precision that kernels compute in."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least fp32, and never less than `dtype`: parity tests run in float64."""
    return torch.promote_types(dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    """`x` in its compute dtype. This is `x` itself unless it has 16 bits."""
    return x.to(compute_dtype(x.dtype))


def is_emulated(x: Tensor) -> bool:
    """Whether a GEMM on `x` should be widened: most CPUs have no 16-bit instructions, and emulating them is slow."""
    return x.is_cpu and x.element_size() == 2
