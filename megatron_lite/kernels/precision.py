"""The precision that kernels compute in."""

from functools import cache

import torch
from torch import Tensor

_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least fp32, and never less than `dtype`: parity tests run in float64."""
    return torch.promote_types(dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    """`x` in its compute dtype. This is `x` itself unless it has 16 bits."""
    return x.to(compute_dtype(x.dtype))


@cache
def _cpu_multiplies_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in _BF16_INSTRUCTIONS)
    if not has_instructions or not torch.backends.mkldnn.is_available():
        return False
    # ONEDNN_MAX_CPU_ISA may keep oneDNN from them, and it then refuses the product.
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_emulated(x: Tensor) -> bool:
    """Whether a GEMM on `x` should be widened, because this CPU would have to emulate its 16 bits, which is slow."""
    if not x.is_cpu or x.element_size() != 2:
        return False
    return not (x.dtype == torch.bfloat16 and _cpu_multiplies_bf16() and torch.backends.mkldnn.enabled)
