"""Tokenizes one batch of records. The result depends on nothing but the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from megatron_lite.data.records import BadRecord, Place
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import DataError


class Item(NamedTuple):
    """A record's texts: for each key, those of its sequences. The last two fields are the `Record`'s."""

    place: Place
    texts: list[list[str]]
    continued: bool
    context: str


class Sequences(NamedTuple):
    """The arguments of `IndexedDatasetWriter.add_sequences`."""

    tokens: np.ndarray
    lengths: list[int]
    document_ends: list[int]


class Encoded(NamedTuple):
    """What a batch gives each key's dataset, and the records that it left out, in their order."""

    sequences: list[Sequences]
    empty_documents: list[int]
    faults: list[BadRecord]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    num_keys: int
    eod: int | None
    _: KW_ONLY
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    def __call__(self, batch: Sequence[Item | BadRecord]) -> Encoded:
        try:
            return self._encode(batch)
        except DataError:
            return self._encode([self._checked(item) if isinstance(item, Item) else item for item in batch])

    def _checked(self, item: Item) -> Item | BadRecord:
        try:
            self.tokenizer.encode_batch(list(chain.from_iterable(item.texts)))
        except DataError as error:
            cause = str(error).rstrip(".")
            if item.continued or item.context:  # Other batches hold the rest of its document.
                raise DataError(f"{item.place} or after: {cause}.") from None
            return BadRecord(item.place, cause)
        return item

    def _encode(self, batch: Sequence[Item | BadRecord]) -> Encoded:
        items = [item for item in batch if isinstance(item, Item)]
        sequences, empty = zip(*(self._encode_key(items, key) for key in range(self.num_keys)), strict=True)
        return Encoded(list(sequences), list(empty), [item for item in batch if isinstance(item, BadRecord)])

    def _encode_key(self, items: list[Item], key: int) -> tuple[Sequences, int]:
        encoded = iter(self.tokenizer.encode_batch([item.context + text for item in items for text in item.texts[key]]))
        sequences: list[list[int]] = []
        document_ends = []
        empty = 0
        ending = self.after if self.eod is None else (*self.after, self.eod)
        for item in items:
            own = list(islice(encoded, len(item.texts[key])))
            if item.context:
                own = [self._without_context(own[0], item.context, item.texts[key][0])]
            own = [ids for ids in own if ids]
            if self.before and not item.context and (own or item.continued):
                own = own or [[]]
                own[0][:0] = self.before
            if not item.continued:
                # As in Megatron-LM, an empty document keeps its place in the index, with no sequence and no eod.
                if not own and not item.context:
                    empty += 1
                elif ending:
                    own = own or [[]]
                    own[-1] += ending
                document_ends.append(len(sequences) + len(own))
            sequences += own
        lengths = list(map(len, sequences))
        tokens = np.fromiter(chain.from_iterable(sequences), np.int32, sum(lengths))
        return Sequences(tokens, lengths, document_ends), empty

    def _without_context(self, ids: list[int], context: str, text: str) -> list[int]:
        """Some tokenizers mark the start of a text, which a piece from the middle of a file must not get."""
        before = self.tokenizer.encode(context)
        return ids[len(before) :] if ids[: len(before)] == before else self.tokenizer.encode(text)
