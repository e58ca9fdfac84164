"""Reads a batch's samples: side by side if they lie in an object store, where each one is mostly a wait."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatron_lite.data.digests import indexed_sources
from megatron_lite.data.phased import PhasedDataset
from megatron_lite.paths import is_url

_REQUESTS_AT_ONCE = 16


def read_samples(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """A user's own dataset is always read in order, since it may not be safe in threads."""
    sources = dataset.files.sources.values() if isinstance(dataset, PhasedDataset) else indexed_sources([dataset])
    if not any(is_url(source.prefix) for source in sources):
        return [dataset[index] for index in indices]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(dataset.__getitem__, indices))
