"""Which keys each query sees, as host-side data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Segment(NamedTuple):
    """The queries that one span and one document have in common, with the keys that any of them sees.

    Under a causal pattern the last query and the last key are the same token.
    """

    row: int  # the local index of the first query
    queries: range  # global positions, like the keys
    keys: range


@dataclass(frozen=True)
class Pattern:
    """The visible part of the score matrix. Every query sees at least itself.

    Share one object among the layers of a micro-batch: it keeps the plans and index tensors made from it.

    Attributes:
        seq_length: The global length. Keys and values cover 0..seq_length in order.
        spans: The global [start, stop) runs of the local queries, in local order. None means all.
        causal: Whether later tokens are hidden.
        window: A query sees itself and at most this many earlier tokens.
        documents: For each sample, the boundaries (0, ..., seq_length) that attention does not cross.
    """

    seq_length: int
    spans: tuple[tuple[int, int], ...] | None = None
    causal: bool = True
    window: int | None = None
    documents: tuple[tuple[int, ...], ...] | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        length = self.seq_length
        if not self.runs or not all(0 <= start < stop <= length for start, stop in self.runs):
            raise ValueError(f"spans must be non-empty runs within 0..{length}, not {self.runs}")
        if self.window is not None and (self.window < 0 or not self.causal):
            raise ValueError(f"window {self.window} must be at least 0, and needs a causal pattern")
        for bounds in self.documents or ():
            if not bounds or bounds[0] != 0 or bounds[-1] != length or list(bounds) != sorted(bounds):
                raise ValueError(f"document boundaries must rise from 0 to {length}, not {bounds}")

    @property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """`spans`, with None spelled out."""
        return ((0, self.seq_length),) if self.spans is None else self.spans

    @cached_property
    def query_length(self) -> int:
        return sum(stop - start for start, stop in self.runs)

    @cached_property
    def is_plain(self) -> bool:
        """Whether `causal` alone describes the pattern."""
        return self.runs == ((0, self.seq_length),) and not self.is_windowed and not self.is_packed

    @cached_property
    def is_packed(self) -> bool:
        """Whether some sample has more than one document."""
        return any(len(bounds) > 2 for bounds in self.documents or ())

    @property
    def is_windowed(self) -> bool:
        """Whether the window hides anything."""
        return self.window is not None and self.window < self.seq_length - 1

    @property
    def samples_differ(self) -> bool:
        return len(set(self.documents or ())) > 1

    def segments(self, sample: int) -> Iterator[Segment]:
        """One sample's local queries, in local order, cut wherever a span or a document ends."""
        bounds = (0, self.seq_length) if self.documents is None else self.documents[sample]
        row = 0
        for start, stop in self.runs:
            for first, last in pairwise(bounds):
                queries = range(max(start, first), min(stop, last))
                if queries:
                    earliest = first if self.window is None else max(first, queries.start - self.window)
                    yield Segment(row, queries, range(earliest, queries.stop if self.causal else last))
                    row += len(queries)

    def hidden(self, device: torch.device) -> Tensor:
        """The dense bool mask, `[b or 1, 1, s_q, s_k]`, True where a key is hidden."""
        return self.cached(("hidden", device), lambda: self._build_hidden(device))

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` returned the first time that this pattern was asked for `key`."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _build_hidden(self, device: torch.device) -> Tensor:
        samples = len(self.documents) if self.documents and self.samples_differ else 1
        hidden = torch.ones(samples, 1, self.query_length, self.seq_length, dtype=torch.bool, device=device)
        for sample in range(samples):
            for row, queries, keys in self.segments(sample):
                visible = hidden.new_ones(len(queries), len(keys))
                diagonal = queries.start - keys.start
                if self.causal:
                    visible.tril_(diagonal)
                if self.window is not None:
                    visible.triu_(diagonal - self.window)
                hidden[sample, 0, row : row + len(queries), keys.start : keys.stop] = ~visible
        return hidden
