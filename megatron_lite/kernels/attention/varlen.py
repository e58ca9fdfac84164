"""Any pattern as one call of the variable-length CUDA flash kernel.

Each segment of the pattern becomes one sequence of the packed batch. Where a sequence has more keys
than queries, the kernel aligns the causal diagonal and the window with its last key, as segments do.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.attention.cuda import HEAD_SIZE_MULTIPLE
from megatron_lite.kernels.attention.cuda import has_cuda_flash as has_cuda_flash  # Released here.
from megatron_lite.kernels.attention.flash import TORCH_FLASH, Flash
from megatron_lite.kernels.attention.pattern import Pattern


class Packing(NamedTuple):
    """The packed batch: sample after sample, and within a sample its segments in local order."""

    query_bounds: Tensor  # int32, cumulative
    key_bounds: Tensor
    max_queries: int
    max_keys: int
    key_rows: Tensor | None  # into the flattened [s_k, b]; None if each sample has all its keys once


def plan_packing(pattern: Pattern, batch: int, device: torch.device) -> Packing:
    query_counts, key_counts = [], []
    key_runs: list[tuple[int, int, int]] = []
    for sample in range(batch):
        for _, queries, keys in pattern.segments(sample):
            query_counts.append(len(queries))
            key_counts.append(len(keys))
            start = keys.start
            if key_runs and key_runs[-1][0] == sample and key_runs[-1][2] == start:
                start = key_runs.pop()[1]
            key_runs.append((sample, start, keys.stop))

    key_rows = None
    if key_runs != [(sample, 0, pattern.seq_length) for sample in range(batch)]:
        key_rows = torch.cat(
            [torch.arange(start, stop, device=device) * batch + sample for sample, start, stop in key_runs]
        )
    # An upper bound will do. At 1 the kernel takes a decoding path, with its logsumexp in another layout.
    max_queries = max(2, *query_counts)
    return Packing(_bounds(query_counts, device), _bounds(key_counts, device), max_queries, max(key_counts), key_rows)


def packing_of(pattern: Pattern, q: Tensor) -> Packing:
    """Planned once for all the layers that share the pattern."""
    batch = q.shape[1]
    return pattern.cached(("packing", batch, q.device), lambda: plan_packing(pattern, batch, q.device))


@dataclass(frozen=True)
class VarlenFlash:
    """Dropout draws from torch's generator in forward; backward reads the kernel's saved state."""

    pattern: Pattern
    scale: float
    dropout_probability: float = 0.0
    flash: Flash = TORCH_FLASH

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        packing = packing_of(self.pattern, q)
        packed, lse, seed, offset, _ = self.flash.forward(
            pack(q),
            pack(k, packing.key_rows),
            pack(v, packing.key_rows),
            *self._arguments(packing),
            False,
            **self._options(),
        )
        out = unpack(packed, q).contiguous()
        return out, (out, lse, seed, offset)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [unpack_logsumexp(saved[1], saved[0])]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, seed, offset = saved
        packing = packing_of(self.pattern, q)
        grad_q, grad_k, grad_v = self.flash.backward(
            pack(grad),
            pack(q),
            pack(k, packing.key_rows),
            pack(v, packing.key_rows),
            pack(out),
            lse,
            *self._arguments(packing),
            seed,
            offset,
            **self._options(),
        )
        return unpack(grad_q, q), unpack(grad_k, k, packing.key_rows), unpack(grad_v, v, packing.key_rows)

    def _arguments(self, packing: Packing) -> tuple[Any, ...]:
        sizes = packing.query_bounds, packing.key_bounds, packing.max_queries, packing.max_keys
        return *sizes, self.dropout_probability, self.pattern.causal

    def _options(self) -> dict[str, Any]:
        if self.pattern.window is None:
            return {"scale": self.scale}
        return {"scale": self.scale, "window_size_left": self.pattern.window, "window_size_right": 0}


def _bounds(counts: list[int], device: torch.device) -> Tensor:
    bounds = list(accumulate(counts, initial=0))
    if device.type != "cuda":
        return torch.tensor(bounds, dtype=torch.int32, device=device)
    # A copy from pageable memory may wait for the stream.
    return torch.tensor(bounds, dtype=torch.int32, device="cpu").pin_memory().to(device, non_blocking=True)


def pack(x: Tensor, rows: Tensor | None = None) -> Tensor:
    """`[s, b, heads, d]` to `[tokens, heads, padded d]`. A view for one sample with no `rows`."""
    x = x.transpose(0, 1).flatten(0, 1) if rows is None else x.flatten(0, 1).index_select(0, rows)
    padding = -x.shape[-1] % HEAD_SIZE_MULTIPLE
    return F.pad(x, (0, padding)) if padding else x


def unpack(packed: Tensor, like: Tensor, rows: Tensor | None = None) -> Tensor:
    """The transpose of `pack`: a token that was packed twice gets the sum."""
    length, batch, heads, size = like.shape
    packed = packed[..., :size]
    if rows is None:
        return packed.unflatten(0, (batch, length)).transpose(0, 1)
    return packed.new_zeros(length * batch, heads, size).index_add_(0, rows, packed).view(like.shape)


def unpack_logsumexp(lse: Tensor, like: Tensor) -> Tensor:
    """View `[heads, tokens]` as `[s, b, heads]`."""
    length, batch, heads, _ = like.shape
    return lse.view(heads, batch, length).permute(2, 1, 0)
