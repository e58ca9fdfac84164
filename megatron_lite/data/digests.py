"""Tells whether the indexed files of a run are still the ones that it was trained on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from megatron_lite.data.blended import BlendedDataset
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.sample import Dataset
from megatron_lite.data.vocabulary import SCAN_BUDGET, spread_probes
from megatron_lite.data.windows import WindowDataset


class Digest(NamedTuple):
    """`checksum` covers the whole file, or if that has more than `sampled` tokens, so many spread over it."""

    prefix: str
    tokens: int
    sequences: int
    sampled: int
    checksum: str

    @classmethod
    def of(cls, source: IndexedDataset, sampled: int) -> Digest:
        checksum = xxhash.xxh3_64()
        for probe in spread_probes(source.num_tokens, sampled):
            checksum.update(source.read(probe).astype("<i8").tobytes())
        return cls(source.prefix, source.num_tokens, len(source), sampled, checksum.hexdigest())


def indexed_sources(datasets: Iterable[Dataset | None]) -> list[IndexedDataset]:
    """Each file that these datasets read, once, in order."""
    found = {}
    for dataset in datasets:
        for member in dataset.datasets if isinstance(dataset, BlendedDataset) else [dataset]:
            if isinstance(member, WindowDataset):
                found[member.source.prefix] = member.source
    return list(found.values())


def digests_of(sources: Sequence[IndexedDataset]) -> list[Digest]:
    return [Digest.of(source, SCAN_BUDGET // len(sources)) for source in sources]


def changed_files(before: Sequence[Digest], sources: Sequence[IndexedDataset]) -> Iterator[str]:
    """A file is compared with the one that had its path, or if it has moved, with the one that had its place."""
    by_prefix = {digest.prefix: digest for digest in before}
    prefixes = {source.prefix for source in sources}
    for place, source in enumerate(sources):
        old = by_prefix.get(source.prefix)
        if old is None and len(before) == len(sources) and before[place].prefix not in prefixes:
            old = before[place]
            if old.tokens != source.num_tokens:
                continue  # Another dataset has taken its place.
        if old is None:
            continue  # The changed flag names a dataset that was added.
        if (old.tokens, old.sequences) != (source.num_tokens, len(source)):
            yield (
                f"the dataset {source.prefix} has {source.num_tokens:,} tokens in {len(source):,} sequence(s), "
                f"but had {old.tokens:,} in {old.sequences:,}"
            )
        elif Digest.of(source, min(old.sampled, SCAN_BUDGET)).checksum != old.checksum:
            yield f"the dataset {source.prefix} has other tokens than it had, though as many"
