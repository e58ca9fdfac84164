"""The keys and values of the tokens so far."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.errors import DataError
from megatron_lite.kernels.attention import Pattern, attention

# cuDNN's kernel makes a new plan for each length, and every step has a new length.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeyValueCache:
    """Takes a prompt in one pass, and then one token a pass. Call `advance` before each.

    A layer's buffer is allocated once, as `[2, b, kv_heads, slots, d]` for this rank's heads. Under a
    sliding window it is a ring: keys carry their positions, so their order does not matter.
    """

    def __init__(self, capacity: int, window: int | None = None) -> None:
        self.capacity, self.window = capacity, window
        self.slots = capacity if window is None else min(capacity, window + 1)
        self.positions = range(0)
        self._buffers: dict[str, Tensor] = {}

    def advance(self, count: int) -> None:
        """The next pass brings `count` tokens. Any rows after those are padding."""
        start = self.positions.stop
        if count < 1 or (start and count > 1):
            raise DataError(f"A cache takes a prompt and then one token at a time, but got {count} after {start}.")
        if start + count > self.capacity:
            raise DataError(f"{start + count} tokens do not fit a cache of {self.capacity}. Raise its capacity.")
        self.positions = range(start, start + count)

    def attend(self, layer: str, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        count, rows = len(self.positions), len(q)
        q, k, v = q[:count], k[:count], v[:count]
        buffer = self._store(layer, k, v)
        if self.positions.start == 0:
            out = attention(q, k, v, Pattern(count, window=self.window), scale=scale)
        else:
            keys, values = buffer[..., : self.positions.stop, :]
            # The query heads of one KV head become its rows, so keys are never repeated.
            grouped = q[0].unflatten(1, (keys.shape[1], -1)).contiguous()
            with sdpa_kernel(_CUDA_KERNELS) if q.is_cuda else nullcontext():
                out = F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1).unsqueeze(0)
        return out if rows == count else F.pad(out, (0, 0, 0, 0, 0, rows - count))

    def _store(self, layer: str, k: Tensor, v: Tensor) -> Tensor:
        if layer not in self._buffers:
            _, batch_size, heads, size = k.shape
            self._buffers[layer] = k.new_empty(2, batch_size, heads, self.slots, size)
        buffer, kept = self._buffers[layer], self.positions[-self.slots :]
        new = torch.stack([k[-len(kept) :], v[-len(kept) :]]).permute(0, 2, 3, 1, 4)
        first = kept.start % self.slots
        fitting = min(len(kept), self.slots - first)
        buffer[..., first : first + fitting, :] = new[..., :fitting, :]
        if fitting < len(kept):
            buffer[..., : len(kept) - fitting, :] = new[..., fitting:, :]
        return buffer
