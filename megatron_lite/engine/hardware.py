"""What the device can do, and how much of its memory has been used."""

from __future__ import annotations

import os
import time

import numpy as np
import torch

from megatron_lite import kernels
from megatron_lite.kernels.precision import is_emulated, widen
from megatron_lite.process import keep_large_blocks, peak_resident_bytes

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312}
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def listed_peak_flops(gpu_name: str) -> float | None:
    """16-bit FLOP/s, if this is a GPU that we know."""
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in gpu_name), None)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of one rank, as the denominator of MFU."""
    if device.type == "cuda" and dtype.itemsize == 2:
        listed = listed_peak_flops(torch.cuda.get_device_name(device))
        if listed:
            return listed
    measured = measure_gemm_flops(device, dtype)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return measured


def measure_gemm_flops(device: torch.device, dtype: torch.dtype, repeats: int = 4) -> float:
    """The best of a few square GEMMs, by the library that our layers use."""
    side = 8192 if device.type == "cuda" else 768
    matrix = torch.full((side, side), 0.5, device=device, dtype=dtype)
    if is_emulated(matrix):
        matrix = widen(matrix)
    matrix[::2, ::3] = -0.37
    best = float("inf")
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        kernels.linear(matrix, matrix)
        synchronize(device)
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    """Peak allocated on a GPU, and this process's peak resident size on a CPU."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes()


def use_expandable_segments() -> None:
    """Have CUDA's allocator grow one segment, unless the user has configured it. Call this before any CUDA tensor.

    With fixed segments, tensors whose sizes vary, as experts' rows do, leave gaps of several GiB.
    """
    if torch.version.cuda and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def tune_process(deterministic: bool, *, bf16_partial_sums: bool = True) -> None:
    """Process-wide settings, which the commands make. Of them, an `Engine` alone makes only `keep_large_blocks`."""
    for dtype in ("float32", "float64"):
        np.finfo(dtype)  # numpy works these out once, and warns if subnormals are flushed by then.
    torch.set_flush_denormal(True)  # Subnormal floats make a CPU about twenty times slower.
    if not torch.cuda.is_available():
        keep_large_blocks()
    use_expandable_segments()
    if not bf16_partial_sums:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # That would also fill each new tensor, with a launch of its own. Our kernels write all that they return.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
