"""Keeps what layers save for backward in the host's memory, from behind their forward pass until ahead of backward.

A run is a layer, or the layers that are recomputed from one input. Its tensors leave while the next run computes, and
return during that run's backward pass. So a stage's last run always stays: nothing would hide its copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from megatron_lite.comm import Work
from megatron_lite.comm.host import bytes_of, host_bytes, host_link


@dataclass
class _Block:
    """One storage's bytes, on the host or back on the device. Views of it travel once, and keep their strides."""

    data: Tensor


class _Saved:
    """Stands for a saved tensor."""

    def __init__(self, tensor: Tensor, run: OffloadedRun) -> None:
        self.kept: Tensor | _Block = tensor.detach()
        self._run = run

    def leave_in(self, block: _Block, tensor: Tensor) -> None:
        self.kept = block
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self) -> Tensor:
        if isinstance(self.kept, Tensor):
            return self.kept
        self._run.wait_for_return()
        data = self.kept.data
        return data.new_empty(0, dtype=self._dtype).set_(data.untyped_storage(), *self._geometry)


_collecting: ContextVar[OffloadedRun | None] = ContextVar("collecting", default=None)


class OffloadedRun:
    """The saved tensors of one run, for one micro-batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._saved: list[_Saved] = []
        self._away: list[_Block] = []
        self._copying = Work()

    def __del__(self) -> None:
        # In a run that is mostly frozen, backward may never ask for what is on its way back. That memory must not be
        # given to another tensor while the copy still writes to it.
        self._copying.wait()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Surrounds the run's forward pass."""
        token = _collecting.set(self)
        try:
            with saved_tensors_hooks(self.save, _Saved.tensor):
                yield
        finally:
            _collecting.reset(token)

    def save(self, tensor: Tensor) -> _Saved:
        self._saved.append(_Saved(tensor, self))
        return self._saved[-1]

    def start_leaving(self, layers: list[nn.Module]) -> None:
        """Everything but the `layers`' own weights and buffers, and views of them."""
        own = [tensor.untyped_storage() for layer in layers for tensor in (*layer.parameters(), *layer.buffers())]
        staying = set(map(id, own))
        blocks: dict[int, _Block] = {}
        sources = []
        for saved in self._saved:
            tensor = saved.kept
            # A subclass, such as a vendor's quantised tensor, is more than a storage.
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.device != self._device:
                continue
            storage = tensor.untyped_storage()
            if id(storage) in staying or not tensor.numel():
                continue
            if id(storage) not in blocks:
                sources.append(bytes_of(storage))
                blocks[id(storage)] = _Block(host_bytes(storage.nbytes(), self._device))
            saved.leave_in(blocks[id(storage)], tensor)
        self._saved = []
        self._away = list(blocks.values())
        self._copying = host_link(self._device).store([block.data for block in self._away], sources)

    def finish_leaving(self, later_output: Tensor) -> None:
        """Free the device's memory. The tensors set out again when backward reaches the next run's output."""
        self._copying.wait()
        if later_output.grad_fn is not None:
            later_output.grad_fn.register_prehook(lambda _gradients: self._start_return())

    def _start_return(self) -> None:
        blocks = self._away
        self._away = []
        if blocks:
            copies, self._copying = host_link(self._device).fetch([block.data for block in blocks])
            for block, copy in zip(blocks, copies, strict=True):
                block.data = copy

    def wait_for_return(self) -> None:
        self._start_return()
        self._copying.wait()


def call_again(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Tensor]:
    """`function` of these inputs, for backward to call. Unlike a closure, this lets them be offloaded until then."""
    run = _collecting.get()
    if run is None:
        return partial(function, *(tensor.detach() for tensor in inputs))
    saved = [run.save(tensor) for tensor in inputs]
    return lambda: function(*(one.tensor() for one in saved))
