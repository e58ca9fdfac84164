"""Chooses the back end that runs a kernel."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from megatron_lite.kernels import torch_backend
from megatron_lite.kernels.meter import meter_for

_logger = logging.getLogger(__name__)

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Shared by all threads, so that it reaches threaded ranks and the recomputation on autograd's CUDA thread.
_forced: str | None = None


@cache
def _backend_on_gpu(device: int) -> ModuleType:
    try:
        import_module("triton")
    except ImportError:
        return torch_backend
    backend = import_module("megatron_lite.kernels.triton_backend")
    # Triton builds its launchers at first use, with a C compiler and Python's headers. Many images lack them.
    try:
        backend.activation_forward(torch.zeros(1, device=torch.device("cuda", device)), "relu", False)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _logger.warning(
                "Warning: Triton cannot launch a kernel here, so torch's slower ones run instead. It needs a C "
                "compiler (set CC to name one) and Python's headers. It raised: %r",
                error,
            )
        return torch_backend
    return backend


def backend_for(tensor: Tensor) -> ModuleType:
    """Triton, if it is installed and works, for CUDA tensors of up to 32 bits; otherwise torch."""
    if _forced is None and tensor.is_cuda and tensor.dtype in _TRITON_DTYPES:
        return _backend_on_gpu(tensor.get_device())
    if meter := meter_for(tensor):
        return meter.backend
    if _forced == "triton":
        if tensor.dtype not in _TRITON_DTYPES or tensor.is_meta:
            raise ValueError(f"the Triton kernels take no {tensor.dtype} tensors on {tensor.device}")
        return import_module("megatron_lite.kernels.triton_backend")
    return torch_backend


def runs_triton(tensor: Tensor) -> bool:
    """For a kernel that only Triton has. A meter's back end is neither torch's nor Triton's."""
    return not tensor.is_meta and backend_for(tensor) is not torch_backend


@contextmanager
def force_backend(name: str) -> Iterator[None]:
    """Run every kernel in this process with "torch" or with "triton".

    Triton's interpreter runs its kernels on CPU tensors. It is slow and rounds 16-bit values its own way,
    so give it small models in fp32. A backward pass uses the back end of its forward pass.
    """
    global _forced
    if name not in ("torch", "triton"):
        raise ValueError(f"unknown kernel back end {name!r}: choose torch or triton")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous
