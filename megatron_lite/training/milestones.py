"""The checkpoints that pruning spares. A run records them, so that a later start with other flags spares them too."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from megatron_lite.config import CheckpointConfig

_MILESTONES = "milestones"


class Milestones:
    """The multiples of --save-retain-interval, and those that `record`, a `Metadata.run`, lists."""

    def __init__(self, config: CheckpointConfig, record: Mapping[str, Any]) -> None:
        self._interval = config.save_retain_interval
        stored = record.get(_MILESTONES)
        self._recorded = {item for item in stored if isinstance(item, int)} if isinstance(stored, list) else set()

    def includes(self, iteration: int) -> bool:
        return iteration in self._recorded or (self._interval is not None and iteration % self._interval == 0)

    def record(self, held: Iterable[int]) -> dict[str, list[int]]:
        """What a save adds to `Metadata.run`, for a folder that then has these iterations among its checkpoints."""
        self._recorded.update(filter(self.includes, held))
        return {_MILESTONES: sorted(self._recorded)} if self._recorded else {}
