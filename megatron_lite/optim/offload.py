"""Master weights and optimizer state in the host's memory, streamed through the device for each update.

The update stays on the device. So every rule works as it is, a step has the same bits with offloading as without, and
the host never has to wait to learn the clipping factor or whether to skip. Updating on the host would move half the
bytes, but a node's ranks would share its cores and its memory's bandwidth, where each has a link of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron_lite.comm import Work
from megatron_lite.comm.host import host_link, host_zeros
from megatron_lite.optim.segments import Segment

# Elements.
PIECE_SIZE = 1 << 24
# On the device: one arriving, one being updated and one leaving.
PIECES_AT_ONCE = 3
# No rule's state can have this name.
_MASTER = "master weights"


def _pieces(length: int) -> list[slice]:
    return [slice(start, min(start + PIECE_SIZE, length)) for start in range(0, length, PIECE_SIZE)]


class Offload:
    """Knows which of an optimizer's tensors are on the host. With a `fraction` of 0, none is."""

    def __init__(self, device: torch.device, fraction: float) -> None:
        self._device = device
        self._fraction = fraction
        # By storage, since on a CPU a tensor's device does not tell.
        self._storages: dict[int, torch.UntypedStorage] = {}

    @property
    def host_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._storages

    def choose(self, sizes: Sequence[int]) -> list[bool]:
        """Which of some things go to the host: the first ones, until they make up the fraction."""
        chosen = []
        left = self._fraction * sum(sizes)
        for size in sizes:
            chosen.append(left > 0)
            left -= size
        return chosen

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, *, on_host: bool) -> Tensor:
        if not on_host:
            return torch.zeros(shape, dtype=dtype, device=self._device)
        tensor = host_zeros(shape, dtype, self._device)
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage
        return tensor

    def master_of(self, weights: Tensor, dtype: torch.dtype, *, on_host: bool) -> Tensor:
        """Weights that have `dtype` already are their own master, and stay where they are."""
        if not on_host or weights.dtype == dtype:
            return weights.to(dtype)
        master = self.zeros(weights.shape, dtype, on_host=True)
        for piece in _pieces(len(weights)):
            master[piece] = weights[piece].to(dtype)
        return master

    def settle(self) -> None:
        """Call this before the host reads or writes the tensors itself."""
        if self._storages:
            host_link(self._device).settle()

    def stream(self, groups: Sequence[Mapping[str, Tensor]], *, write_back: bool = True) -> Iterator[dict[str, Tensor]]:
        """Each group in turn, with all its tensors on the device. Run it to its end.

        While the caller works on one, the next arrives and the one before leaves.
        """
        if not self._storages or not groups:
            yield from map(dict, groups)
            return
        leaving = Work()
        arriving = self._fetch(groups[0])
        for index, group in enumerate(groups):
            copies, arrival = arriving
            if index + 1 < len(groups):
                arriving = self._fetch(groups[index + 1])
            arrival.wait()
            yield {**group, **copies}
            if write_back:
                before = leaving
                leaving = host_link(self._device).store([group[name] for name in copies], list(copies.values()))
                before.wait()
        leaving.wait()

    def _fetch(self, group: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Work]:
        names = [name for name, tensor in group.items() if self.holds(tensor)]
        copies, arrival = host_link(self._device).fetch([group[name] for name in names])
        return dict(zip(names, copies, strict=True)), arrival

    def holds_any_of(self, segment: Segment) -> bool:
        return bool(self._storages) and any(map(self.holds, (segment.master, *segment.state.values())))

    def stream_segments(self, segments: Sequence[Segment]) -> Iterator[Segment]:
        """In pieces on the device, to be updated. Each one's new weights go to the parameters as it passes."""
        pieces = [segment.part(piece) for segment in segments for piece in _pieces(len(segment.master))]
        groups = [{_MASTER: piece.master, **piece.state} for piece in pieces]
        for piece, tensors in zip(pieces, self.stream(groups), strict=True):
            master = tensors.pop(_MASTER)
            yield Segment(piece.bucket, piece.span, piece.treatment, master, piece.gradient, tensors)
            if master is not piece.master:
                piece.weights.copy_(master)

    def upload(self, weights: Tensor, master: Tensor) -> None:
        """Round a `master` that the host has written to into the device's `weights`."""
        pieces = _pieces(len(master))
        groups = [{_MASTER: master[piece]} for piece in pieces]
        for piece, tensors in zip(pieces, self.stream(groups, write_back=False), strict=True):
            weights[piece] = tensors[_MASTER]
