"""The preloaded library's own functions, which native/ defines as `null_gpu_*`."""

from __future__ import annotations

import ctypes
import json
import os
from functools import cache
from pathlib import Path

from null_gpu.build import NullGpuError


def is_loaded() -> bool:
    return hasattr(ctypes.CDLL(None), "null_gpu_start_trace")


@cache
def _library() -> ctypes.CDLL:
    if not is_loaded():
        raise NullGpuError("This process is not on the null GPU. Start it with `python -m null_gpu`, or by `run_as`.")
    library = ctypes.CDLL(None)
    library.null_gpu_start_trace.restype = ctypes.c_bool
    return library


def guard_memory(resident_bytes: int) -> None:
    _library().null_gpu_guard_memory(ctypes.c_size_t(resident_bytes))


def set_memory(others_bytes: int, *, never_out_of_memory: bool) -> None:
    _library().null_gpu_set_memory(ctypes.c_size_t(others_bytes), ctypes.c_bool(never_out_of_memory))


def fail_communicator(number: int) -> None:
    _library().null_gpu_fail_communicator(number)


def start_trace(path: Path) -> None:
    if not _library().null_gpu_start_trace(os.fsencode(path)):
        raise NullGpuError(f"Cannot trace into {path}: it cannot be written, or another trace is running.")


def stop_trace() -> None:
    _library().null_gpu_stop_trace()


def trace_text(event_type: type, text: str) -> None:
    _library().null_gpu_trace_text(event_type.__name__.encode(), json.dumps(text).encode())
