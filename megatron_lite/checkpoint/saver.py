"""A run's saves, one at a time: in the foreground or behind training, and the pruning after them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from megatron_lite import storage
from megatron_lite.checkpoint.chunks import Shard
from megatron_lite.checkpoint.folders import prune_checkpoints
from megatron_lite.checkpoint.lock import confirm
from megatron_lite.checkpoint.manifest import JSON
from megatron_lite.checkpoint.save import Extras, Save
from megatron_lite.comm import Group
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import Location, StrLocation

_ALIGNMENT = 64
# For a save that is nearly done when the run fails. torchrun allows 30 s.
_PATIENCE_SECONDS = 5.0


class Saver:
    """Every rank has one, and calls `save` and `finish` together."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._in_flight: Save | None = None
        self._pruning: threading.Thread | None = None

    @property
    def failed(self) -> bool:
        """Whether this rank's part of the save in flight has failed."""
        return self._in_flight is not None and self._in_flight.failed

    @property
    def running(self) -> bool:
        return self._in_flight is not None and self._in_flight.running

    def reserve(self, shards: Sequence[Shard]) -> list[int]:
        """Get the host memory that a copy of `shards` takes, and touch it. Returns each one's bytes in it."""
        sizes = [-(-shard.tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for shard in shards]
        if len(self._staging) < sum(sizes):
            pinned = any(shard.tensor.is_cuda for shard in shards)
            self._staging = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return sizes

    def save(
        self,
        root: StrLocation,
        iteration: int,
        shards: Iterable[Shard],
        metadata: Mapping[str, JSON],
        extras: Extras = None,
        background: bool = False,
    ) -> Location:
        """As `save_checkpoint`, after any save in flight has finished.

        Args:
            background: Return once the shards are copied to host memory. `finish` waits for the rest.
        """
        self.finish()
        if not background:
            return Save(root, iteration, metadata, self._group, extras).write(shards)
        copies = self._copy_to_host(list(shards))
        self._in_flight = Save(root, iteration, metadata, self._group, extras)
        self._in_flight.start(copies)
        return self._in_flight.path

    def finish(self) -> Location | None:
        """Wait for the save in flight, and return its path, or raise its error."""
        save, self._in_flight = self._in_flight, None
        path = None if save is None else save.finish()
        if self._pruning:
            self._pruning.join()
        return path

    def prune(self, root: StrLocation, keep: int, *, spares: Callable[[int], bool] | None = None) -> None:
        """Finish the save in flight, then delete all but the newest `keep` checkpoints, in the background.

        The iterations of which `spares` is true stay too.
        """

        def run() -> None:
            try:
                confirm(storage.locate(root))
                prune_checkpoints(storage.locate(root), keep, spares=spares)
            except (OSError, CheckpointError) as error:
                warnings.warn(f"Could not delete an old checkpoint in {root}: {error}", stacklevel=1)

        self.finish()
        if self._group.rank() == 0:
            self._pruning = threading.Thread(target=run, name="prune", daemon=True)
            self._pruning.start()

    def abandon(self) -> None:
        """After a failure, when the other ranks may be gone: stop, and tidy up."""
        save, self._in_flight = self._in_flight, None
        if save is not None:
            save.close(_PATIENCE_SECONDS)

    def _copy_to_host(self, shards: Sequence[Shard]) -> list[Shard]:
        sizes = self.reserve(shards)
        copies = []
        for shard, room in zip(shards, self._staging[: sum(sizes)].split(sizes), strict=False):
            copy = room[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.tensor.shape)
            copies.append(replace(shard, tensor=copy.copy_(shard.tensor.detach(), non_blocking=True)))
        for device in {shard.tensor.device for shard in shards if shard.tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copies
