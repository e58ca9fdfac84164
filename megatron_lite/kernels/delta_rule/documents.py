"""Packed documents, in the forms that the recurrent kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Documents:
    """Where the documents of a `[s, b]` batch start. Make one for a micro-batch, and share it between layers.

    Attributes:
        boundaries: For each sample, (0, ..., s). The first is negative if the sample goes on with a document that
            began that many tokens earlier.
    """

    boundaries: tuple[tuple[int, ...], ...]
    device: torch.device

    def within(self, spans: Sequence[tuple[int, int]]) -> Documents:
        """Those of equally long (start, stop) runs of the samples, set side by side as `[run, spans * b]`."""
        boundaries = []
        for start, stop in spans:
            for sample in self.boundaries:
                first = max((edge for edge in sample if edge <= start), default=start)
                inner = [edge for edge in sample if start < edge < stop]
                boundaries.append(tuple(edge - start for edge in (first, *inner, stop)))
        return Documents(tuple(boundaries), self.device)

    @cached_property
    def places(self) -> Tensor:
        """`[s, b]`, int32: how many tokens of its own document come before each token."""
        columns = []
        for sample in self.boundaries:
            starts = np.repeat(sample[:-1], np.diff(sample))[-sample[0] :]
            columns.append(np.arange(sample[-1]) - starts)
        return self._to_device(np.stack(columns, axis=1).astype(np.int32))

    def end_to_end(self, chunk: int) -> tuple[Tensor, Tensor]:
        """With the samples laid end to end: the documents' boundaries, and each chunk's (document, number in it)."""
        if chunk not in self._end_to_end:
            lengths = [stop - start for sample in self.boundaries for start, stop in pairwise(sample) if stop > start]
            chunks = [(index, number) for index, size in enumerate(lengths) for number in range(-(-size // chunk))]
            self._end_to_end[chunk] = self._to_device(np.cumsum([0, *lengths])), self._to_device(np.array(chunks))
        return self._end_to_end[chunk]

    @cached_property
    def _end_to_end(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    def _to_device(self, values: np.ndarray) -> Tensor:
        on_host = torch.from_numpy(values)
        if self.device.type != "cuda":
            return on_host.to(self.device)
        # A copy from pageable memory may wait for the stream.
        return on_host.pin_memory().to(self.device, non_blocking=True)
