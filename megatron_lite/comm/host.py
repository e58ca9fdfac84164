"""Copies between a device and its host's memory, which run beside compute.

On a CPU the two are the same memory. The copies are made all the same, so that its tests cover offloading's values.
"""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from megatron_lite.comm.group import Work
from megatron_lite.errors import ConfigError


class _LockedPages(mmap.mmap):
    """Memory that a GPU can copy to and from by itself. torch's pinned allocator would round its size up to 2^n."""

    _unlock: Callable[[], object] | None = None

    def lock(self, address: int, device: torch.device) -> None:
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(address, len(self), 0)):
            raise ConfigError(
                f"The host could not pin another {len(self):,} bytes for offloading. Give it more memory, or lower "
                "--optimizer-offload-fraction."
            )

        def unlock() -> None:
            torch.cuda.synchronize(device)
            runtime.cudaHostUnregister(address)

        self._unlock = unlock

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A process that is ending must not wait for its GPU, which may be stuck in a collective.
        if self._unlock is not None and not is_finalizing():
            self._unlock()


def host_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For what stays on the host of `device` for a whole run. Pinning is slow, so do not ask in every step."""
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    if not nbytes:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    pages = _LockedPages(-1, nbytes)  # New pages are zero.
    tensor = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    pages.lock(tensor.data_ptr(), device)
    return tensor


def host_bytes(count: int, device: torch.device) -> Tensor:
    """Uninitialised, and for part of a step. torch keeps the pinned blocks for the next request."""
    if device.type == "cuda":
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
    # No operator makes this storage, so a count of the device's bytes leaves it out.
    return bytes_of(torch.UntypedStorage(count, device=device))


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class HostLink:
    """A stream for each direction. A copy starts after the compute that is queued before it.

    Waiting for a copy holds up later compute, and never the host. Its `Work` keeps its tensors until then, so their
    memory needs no other protection from reuse.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._to_device = self._to_host = None
        if device.type == "cuda":
            self._to_device = torch.cuda.Stream(device)
            self._to_host = torch.cuda.Stream(device)

    def fetch(self, sources: Sequence[Tensor]) -> tuple[list[Tensor], Work]:
        """New tensors on the device, which equal the host's `sources` after the wait."""
        targets = [torch.empty_like(source, device=self._device) for source in sources]
        return targets, self._copy(list(zip(targets, sources, strict=True)), self._to_device)

    def store(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Work:
        """To the host's `targets`. After the wait they can be fetched, and after `settle` read."""
        return self._copy(list(zip(targets, sources, strict=True)), self._to_host)

    def settle(self) -> None:
        """Let the host catch up with every copy that has been waited for."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _copy(self, pairs: list[tuple[Tensor, Tensor]], stream: torch.cuda.Stream | None) -> Work:
        def copy() -> None:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

        if stream is None:
            # As late as a stream might, so that a missing wait gives wrong values on a CPU too.
            return Work(copy)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            copy()
        copied = stream.record_event()

        def finish() -> None:
            torch.cuda.current_stream(self._device).wait_event(copied)
            pairs.clear()

        return Work(finish)


@cache
def host_link(device: torch.device) -> HostLink:
    return HostLink(device)
