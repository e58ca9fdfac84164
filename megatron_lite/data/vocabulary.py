"""Checks that the tokens of a dataset are ids that the model has."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.errors import DataError

# Counted in tokens and not in seconds, so that every rank reads the same ones and agrees on the result.
SCAN_BUDGET = 2**24
_PROBE_LENGTH = 2**16


def read_checked(source: IndexedDataset, tokens: range, vocab_size: int) -> np.ndarray:
    """Read tokens, refusing one outside the vocabulary: a sharded embedding would treat it as zeros."""
    ids = source.read(tokens)
    if ids.size == 0 or (int(ids.min()) >= 0 and int(ids.max()) < vocab_size):
        return ids
    worst = int(ids.argmin() if ids.min() < 0 else ids.argmax())
    advice = (
        "Give the tokenizer that made this file (--tokenizer-type, --tokenizer-model), or a --vocab-size "
        "that covers it, or preprocess the text again with the model's tokenizer."
    )
    if ids[worst] < 0:
        advice = "No --tokenizer-model or --vocab-size has negative ids: preprocess the text again."
    raise DataError(
        f"{source.bin_path} has token {ids[worst]} at position {tokens.start + worst:,}, but the "
        f"vocabulary size is {vocab_size} (ids 0 to {vocab_size - 1}). {advice}"
    )


def scan_vocabulary(sources: Iterable[IndexedDataset], vocab_size: int, budget: int = SCAN_BUDGET) -> None:
    """Look for a token outside the vocabulary, reading at most `budget` tokens of all sources together."""
    # Smallest first, so that what a small file leaves of its share passes on to the larger ones.
    by_size = sorted(sources, key=lambda source: source.num_tokens)
    for done, source in enumerate(by_size):
        for probe in spread_probes(source.num_tokens, budget // (len(by_size) - done)):
            read_checked(source, probe, vocab_size)
            budget -= len(probe)


def spread_probes(size: int, share: int) -> list[range]:
    """Ranges of at most `share` tokens in all: the whole stream, or spread from its start to its end."""
    if size <= share:
        return [range(start, min(start + _PROBE_LENGTH, size)) for start in range(0, size, _PROBE_LENGTH)]
    count = max(share // _PROBE_LENGTH, 2)
    length = share // count
    starts = ((size - length) * number // (count - 1) for number in range(count))
    return [range(start, start + length) for start in starts]
