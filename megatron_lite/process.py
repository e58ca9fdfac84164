"""This process's cores and host memory: its peak, and what the allocator does with freed blocks."""

import ctypes
import os
import platform
import re
import resource
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_resident_bytes() -> int:
    """The kernel's own record, since sampling would miss a short peak."""
    # On Linux, getrusage also counts what the parent process held when it started this one.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_large_blocks() -> None:
    """For streaming. Left alone, glibc keeps freed weights of up to 32 MiB in a fragmented heap."""
    _set_allocator_option(_M_MMAP_THRESHOLD, 1 << 20)


def keep_large_blocks() -> None:
    """For steps on a CPU. Left alone, glibc unmaps each tensor over 32 MiB, and the next faults its pages in again."""
    _set_allocator_option(_M_MMAP_MAX, 0)
    _set_allocator_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def _set_allocator_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
