"""Moves an engine's state to the host's memory and back, so that another engine can have the device in between.

Storages shrink to nothing and grow again, so every view of them stays valid.
"""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from megatron_lite.comm.host import bytes_of, host_link, host_zeros
from megatron_lite.engine.state import TrainingState
from megatron_lite.kernels.weight_gradient import attach_sink, forget_address, sink_of


class HostCopy:
    """Its buffers on the host are kept for the next time, since pinning them is slow."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._device = state.context.device
        self._buffers: dict[UntypedStorage, Tensor] = {}
        self._copied: list[UntypedStorage] = []
        self._sizes: dict[UntypedStorage, int] = {}
        self._trained: list[Tensor] = []

    def move_to_host(self, *, keep_gradients: bool) -> None:
        """Without `keep_gradients` they are only freed, and come back as zeros."""
        state = self._state
        optimizer = state.optimizer
        gradients = [tensor for bucket in state.buckets for tensor in (bucket.grads, bucket.owned_gradients)]
        kept = [tensor for bucket in state.buckets for tensor in (bucket.params, bucket.owned_weights)]
        kept += [tensor for _, tensor in state.fixed]
        kept += [tensor for tensors in (optimizer.masters, *optimizer.state.values()) for tensor in tensors]
        self._copied = self._storages([*kept, *gradients] if keep_gradients else kept)
        for storage in self._copied:
            if storage not in self._buffers:
                self._buffers[storage] = host_zeros([storage.nbytes()], torch.uint8, self._device)
        link = host_link(self._device)
        link.store([self._buffers[storage] for storage in self._copied], list(map(bytes_of, self._copied))).wait()
        link.settle()

        self._sizes = {storage: storage.nbytes() for storage in self._storages([*kept, *gradients])}
        params = [member.param for bucket in optimizer.buckets for member in bucket.members]
        self._trained = [param for param in params if param.untyped_storage() in self._sizes]
        for param in self._trained:
            forget_address(param)
        for storage in self._sizes:
            storage.resize_(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # The other engine may be in another process.

    def move_to_device(self) -> None:
        copied = set(self._copied)
        for storage, size in self._sizes.items():
            storage.resize_(size)
            if storage in copied:
                bytes_of(storage).copy_(self._buffers[storage], non_blocking=True)
            else:
                bytes_of(storage).zero_()
        for param in self._trained:
            if (sink := sink_of(param)) is not None:
                attach_sink(param, sink)

    def _storages(self, tensors: list[Tensor]) -> list[UntypedStorage]:
        """Each that holds the device's memory, once. On a CPU, one that numpy has seen cannot shrink, and stays."""
        offload = self._state.optimizer.offload
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors if not offload.holds(tensor))
        return [storage for storage in storages if storage.nbytes() and storage.resizable()]
