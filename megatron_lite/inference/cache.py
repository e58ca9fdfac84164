"""What the mixers remember of the tokens so far."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.errors import DataError
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.kernels.attention.decode import decode_attention

State = TypeVar("State")


class KeyValueCache:
    """Takes a prompt in one pass, and then one token a pass. Call `advance` before each.

    Attention's buffer is allocated once, as `[b, kv_heads, slots, d]` for this rank's heads. Under a sliding window it
    is a ring: keys carry their positions, so their order does not matter.

    Args:
        capacity: The most tokens that the text will have.
        window: For layers that have none of their own.
    """

    def __init__(self, capacity: int, window: int | None = None) -> None:
        self.capacity = capacity
        self.window = window
        self.slots = self._slots_for(window)
        self.positions = range(0)
        self._states: dict[str, Any] = {}

    def _slots_for(self, window: int | None) -> int:
        return self.capacity if window is None else min(self.capacity, window + 1)

    def state(self, layer: str, make: Callable[[], State]) -> State:
        """What the mixer `layer` keeps between passes. The first call makes it."""
        if layer not in self._states:
            self._states[layer] = make()
        return self._states[layer]

    def advance(self, count: int) -> None:
        """The next pass brings `count` tokens. Any rows after those are padding."""
        start = self.positions.stop
        if count < 1 or (start and count > 1):
            raise DataError(f"A cache takes a prompt and then one token at a time, but got {count} after {start}.")
        if start + count > self.capacity:
            raise DataError(f"{start + count} tokens do not fit a cache of {self.capacity}. Raise its capacity.")
        self.positions = range(start, start + count)

    def attend(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, scale: float, *, window: int | None = None, **changes: Any
    ) -> Tensor:
        """Store the new keys and values, and attend. `changes` are `attention`'s `softcap` and `sinks`."""
        count = len(self.positions)
        rows = len(q)
        window = self.window if window is None else window
        q, k, v = q[:count], k[:count], v[:count]
        keys = self._store(f"{layer} keys", k, window)
        values = self._store(f"{layer} values", v, window)
        if self.positions.start == 0:
            out = attention(q, k, v, Pattern(count, window=window), scale=scale, **changes)
        else:
            out = decode_attention(q, keys, values, scale=scale, **changes)
        return out if rows == count else F.pad(out, (0, 0, 0, 0, 0, rows - count))

    def _store(self, name: str, new: Tensor, window: int | None) -> Tensor:
        """Add `[s, b, heads, d]` to a ring, and return the slots that are in use."""
        _, batch_size, heads, size = new.shape
        slots = self._slots_for(window)
        ring = self.state(name, lambda: new.new_empty(batch_size, heads, slots, size))
        kept = self.positions[-slots:]
        new = new[-len(kept) :].permute(1, 2, 0, 3)
        first = kept.start % slots
        fitting = min(len(kept), slots - first)
        ring[:, :, first : first + fitting] = new[:, :, :fitting]
        if fitting < len(kept):
            ring[:, :, : len(kept) - fitting] = new[:, :, fitting:]
        return ring[:, :, : self.positions.stop]
