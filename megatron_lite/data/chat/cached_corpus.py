"""A corpus that stays in the cache, and is cut to a run's sequence length as it is read."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_lite.data.cache import Append, Cache, Entry
from megatron_lite.data.chat.corpus import Corpus, encoded_weights
from megatron_lite.data.chat.omissions import Tally

_ITEMS_AT_ONCE = 2**20


class _Column:
    """Slices of a large array, read without keeping their pages."""

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry = entry
        self._name = name

    def __getitem__(self, span: slice) -> np.ndarray:
        return self._entry.read(self._name, int(span.start), int(span.stop))

    def __reduce__(self) -> Any:
        return np.array, (self._entry.view(self._name),)


class CachedCorpus(Corpus):
    """Opening one reads neither its tokens nor its index, once the cache has seen this `max_tokens`.

    Attributes:
        key: Tells this corpus from any other. None if it may not be cached.
        usable: How many conversations have tokens.
    """

    def __init__(
        self, entry: Entry, key: Any, files: Sequence[str], store: Cache, *, max_tokens: int, truncate: bool
    ) -> None:
        super().__init__(0, max_tokens, truncate)
        for name in self.columns():
            setattr(self, f"_{name}", _Column(entry, name) if name in self.STARTS.values() else entry.view(name))
        self.restore_account(entry.summary, files)
        self.key = key and [key, max_tokens, truncate]
        fitted = store.entry("chat-lengths", self.key, lambda append: self._fit(files, append))
        self._kept_lengths = fitted.view("lengths")
        self._targets = fitted.view("targets")
        self.usable = fitted.summary["usable"]
        self.longest = fitted.summary["longest"]
        self.shortest_overlong = fitted.summary["shortest_overlong"]
        self._checksum = fitted.summary["checksum"]
        self.dropped = Tally.from_json(fitted.summary["dropped"], files)
        self.truncated = Tally.from_json(fitted.summary["truncated"], files)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        ids, weights = super().__getitem__(number)
        return ids[: self._kept_lengths[number]], weights[: self._kept_lengths[number]]

    @property
    def lengths(self) -> np.ndarray:
        return self._kept_lengths

    @property
    def checksum(self) -> int:
        return self._checksum

    def _fit(self, files: Sequence[str], append: Append) -> dict[str, Any]:
        lengths = super().lengths
        targets = self.targets
        overlong = np.flatnonzero(lengths > self._max_tokens).tolist()
        for number in overlong:
            trained = super().__getitem__(number)[1] > 0
            lengths[number] = self._length_to_keep(self.place(number), trained)
            targets[number] = np.count_nonzero(trained[: lengths[number]])
        self._kept_lengths = lengths
        append("lengths", lengths)
        append("targets", targets)
        return {
            "usable": int(np.count_nonzero(lengths)),
            "longest": self.longest,
            "shortest_overlong": self.shortest_overlong,
            "checksum": self._checksum_without(overlong),
            "dropped": self.dropped.to_json(files),
            "truncated": self.truncated.to_json(files),
        }

    def _checksum_without(self, overlong: list[int]) -> int:
        """What `Corpus.checksum` gives if the conversations are cut as they are added. Checkpoints hold it."""
        checksum = 0
        for starts_name, name in self.STARTS.items():
            starts = getattr(self, f"_{starts_name}")
            column = getattr(self, f"_{name}")
            position = 0
            for number in [*overlong, len(self)]:
                for start in range(position, starts[number], _ITEMS_AT_ONCE):
                    checksum = zlib.crc32(column[start : min(start + _ITEMS_AT_ONCE, starts[number])], checksum)
                if number < len(self):
                    ids, weights = self[number]
                    bits, uneven = encoded_weights(weights)
                    kept = {"trained_bits": bits, "tokens": ids, "weights": uneven}[name]
                    checksum = zlib.crc32(kept.tobytes(), checksum)
                    position = starts[number + 1]
        return checksum
