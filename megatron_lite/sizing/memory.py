"""Counts the bytes that tensors really hold, on any device, `meta` included."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from megatron_lite.torch_private import TorchDispatchMode, tree_leaves


class LiveBytes(TorchDispatchMode):
    """`current` is the size of the storages that were made under this mode and are still alive.

    After a forward pass, that is what backward has saved, by whatever means it was kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self.current = self.peak = self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = [leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and not any(leaf.untyped_storage() is storage for storage in known):
                known.append(leaf.untyped_storage())
                size = known[-1].nbytes()
                weakref.finalize(known[-1], self._release, size)
                self.current += size
                self.peak = max(self.peak, self.current)
                self.largest = max(self.largest, size)
        return result

    def _release(self, size: int) -> None:
        self.current -= size
