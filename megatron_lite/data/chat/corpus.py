"""Reads, renders and tokenizes conversations, and holds them in a few flat arrays."""

from __future__ import annotations

import bisect
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from megatron_lite.data.chat.examples import Example, ExampleMaker
from megatron_lite.data.chat.omissions import Omissions, Tally
from megatron_lite.data.records import BadRecord, Place, ReadOptions, Record, read_records
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.errors import DataError

_BATCH_CHARACTERS = 2**18


class Corpus:
    """Conversations as 2 or 4 bytes a token, and one bit that says whether the token is trained on.

    A conversation with a weight other than 0 and 1 also takes 4 bytes for each target. One that is left
    out keeps its number, with no tokens. So which records --split holds out does not depend on
    --seq-length. A record may give several conversations, which are numbered in a row.
    """

    def __init__(self, vocab_size: int, max_tokens: int, truncate: bool) -> None:
        self._max_tokens, self._truncate = max_tokens, truncate
        self._tokens = array("H" if vocab_size <= 2**16 else "I")
        self._trained_bits = bytearray()
        self._weights = array("f")
        self._token_starts, self._bit_starts, self._targets = array("q", [0]), array("q", [0]), array("q")
        self._weight_starts = array("q", [0])
        self._record_starts = array("q")
        self._lines = array("q")
        self._files: list[tuple[int, Place]] = []  # Each file's first conversation, and its place.
        self.bad, self.without_reply, self.dropped, self.truncated = Tally(), Tally(), Tally(), Tally()
        self.omissions = Omissions()
        self.longest, self.shortest_overlong = 0, 0

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's ids, and the weight of each as a target."""
        ids = np.array(self._tokens[self._token_starts[number] : self._token_starts[number + 1]])
        bits = np.frombuffer(self._trained_bits[self._bit_starts[number] : self._bit_starts[number + 1]], np.uint8)
        weights = np.unpackbits(bits, count=len(ids)).astype(np.float32)
        if uneven := self._weights[self._weight_starts[number] : self._weight_starts[number + 1]]:
            weights[weights > 0] = uneven
        return ids, weights

    def place(self, number: int) -> Place:
        _, first = self._files[bisect.bisect_right(self._files, number, key=lambda entry: entry[0]) - 1]
        return first._replace(number=self._lines[number])

    @property
    def num_records(self) -> int:
        return len(self._record_starts)

    def conversations_of(self, records: np.ndarray) -> np.ndarray:
        """The numbers of the conversations that these records gave, in the records' order."""
        starts = np.array(self._record_starts)
        counts = np.diff(starts, append=len(self))[records]
        offsets = np.cumsum(counts) - counts
        return np.repeat(starts[records] - offsets, counts) + np.arange(counts.sum())

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._token_starts)

    @property
    def targets(self) -> np.ndarray:
        return np.array(self._targets)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self._weights, zlib.crc32(self._tokens, zlib.crc32(self._trained_bits)))

    def start_record(self) -> None:
        self._record_starts.append(len(self))

    def add(self, place: Place, ids: list[int], weights: np.ndarray) -> None:
        weights[:1] = 0  # Nothing predicts the first token.
        trained = weights > 0
        length = len(ids)
        if not trained.any():
            self.without_reply.add(place)
            length = 0
        elif length > self._max_tokens:
            self.longest = max(self.longest, length)
            self.shortest_overlong = min(self.shortest_overlong or length, length)
            keep = self._truncate and trained[: self._max_tokens].any()
            (self.truncated if keep else self.dropped).add(place)
            length = self._max_tokens if keep else 0
        if not self._files or self._files[-1][1]._replace(number=place.number) != place:
            self._files.append((len(self), place))
        self._lines.append(place.number)
        self._tokens.extend(ids[:length])
        self._trained_bits += np.packbits(trained[:length]).tobytes()
        kept = weights[:length][trained[:length]]
        if (kept != 1).any():
            self._weights.frombytes(kept.tobytes())
        self._token_starts.append(len(self._tokens))
        self._bit_starts.append(len(self._trained_bits))
        self._weight_starts.append(len(self._weights))
        self._targets.append(len(kept))


def read_into(
    corpus: Corpus,
    files: Sequence[str],
    tokenizer: HuggingFaceTokenizer,
    maker: ExampleMaker,
    skip_bad_lines: bool,
    progress: Callable[[int], object],
) -> None:
    batch: list[tuple[Place, list[Example]]] = []
    size = 0
    for record in _records(files, progress):
        examples = _examples(record, maker, corpus.omissions) if isinstance(record, Record) else record
        if isinstance(examples, BadRecord):
            if not skip_bad_lines:
                raise DataError(f"{examples} --sft-skip-bad-lines skips and counts such records.")
            corpus.bad.add(examples)
            continue
        batch.append((record.place, examples))
        size += sum(len(example.text) + 1 for example in examples)
        if size >= _BATCH_CHARACTERS:
            _add_batch(corpus, batch, tokenizer)
            batch, size = [], 0
    _add_batch(corpus, batch, tokenizer)


def _records(files: Sequence[str], progress: Callable[[int], object]) -> Iterator[Record | BadRecord]:
    for path in files:
        yield from read_records(path, ReadOptions(format="json"), progress)


def _examples(record: Record, maker: ExampleMaker, omissions: Omissions) -> list[Example] | BadRecord:
    try:
        examples, left_out = maker.make(record)
    except DataError as error:
        return BadRecord(record.place, str(error).rstrip("."))
    omissions.add(record.place, left_out)
    return examples


def _add_batch(corpus: Corpus, batch: list[tuple[Place, list[Example]]], tokenizer: HuggingFaceTokenizer) -> None:
    encoded = iter(tokenizer.encode_with_offsets([example.text for _, examples in batch for example in examples]))
    for place, examples in batch:
        corpus.start_record()
        for example in examples:
            ids, offsets = next(encoded)
            starts, ends = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(ids)).reshape(-1, 2).T
            weights = np.zeros(len(ids), np.float32)
            for start, end, weight in example.targets:
                # A token counts if it has any character of the reply, such as its first word with the space before.
                if start < end:
                    weights[(ends > start) & (starts < end)] = weight
            corpus.add(place, ids, weights)
