"""Reads, renders and tokenizes conversations, and holds them in a few flat arrays."""

from __future__ import annotations

import bisect
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from megatron_lite.data.chat.examples import Example, ExampleMaker
from megatron_lite.data.chat.omissions import OmissionCounts, Tally
from megatron_lite.data.chat.template import ChatTemplate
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

    # The columns that say where each conversation starts in another, in the checksum's order.
    STARTS: ClassVar = {"bit_starts": "trained_bits", "token_starts": "tokens", "weight_starts": "weights"}

    def __init__(self, vocab_size: int, max_tokens: int, truncate: bool) -> None:
        self._max_tokens = max_tokens
        self._truncate = truncate
        self._tokens = array("H" if vocab_size <= 2**16 else "I")
        self._trained_bits = array("B")
        self._weights = array("f")
        self._token_starts = array("q", [0])
        self._bit_starts = array("q", [0])
        self._weight_starts = array("q", [0])
        self._targets: Any = array("q")
        self._record_starts = array("q")
        self._lines = array("q")
        self._files: list[tuple[int, Place]] = []  # Each file's first conversation, and its place.
        self.bad = Tally()
        self.without_reply = Tally()
        self.dropped = Tally()
        self.truncated = Tally()
        self.omissions = OmissionCounts()
        self.longest = 0
        self.shortest_overlong = 0

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's ids, and the weight of each as a target."""
        ids = np.array(self._tokens[self._token_starts[number] : self._token_starts[number + 1]])
        bits = np.frombuffer(self._trained_bits[self._bit_starts[number] : self._bit_starts[number + 1]], np.uint8)
        weights = np.unpackbits(bits, count=len(ids)).astype(np.float32)
        if len(uneven := self._weights[self._weight_starts[number] : self._weight_starts[number + 1]]):
            weights[weights > 0] = uneven
        return ids, weights

    def place(self, number: int) -> Place:
        _, first = self._files[bisect.bisect_right(self._files, number, key=lambda entry: entry[0]) - 1]
        return first._replace(number=int(self._lines[number]))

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
        length = self._length_to_keep(place, trained)
        self._note_file(len(self), place)
        self._lines.append(place.number)
        self._tokens.extend(ids[:length])
        bits, uneven = encoded_weights(weights[:length])
        self._trained_bits.frombytes(bits.tobytes())
        self._weights.frombytes(uneven.tobytes())
        self._token_starts.append(len(self._tokens))
        self._bit_starts.append(len(self._trained_bits))
        self._weight_starts.append(len(self._weights))
        self._targets.append(np.count_nonzero(trained[:length]))

    def _length_to_keep(self, place: Place, trained: np.ndarray) -> int:
        """It counts a conversation that is cut or left out."""
        length = len(trained)
        if not trained.any():
            self.without_reply.add(place)
            return 0
        if length <= self._max_tokens:
            return length
        self.longest = max(self.longest, length)
        self.shortest_overlong = min(self.shortest_overlong or length, length)
        keep = self._truncate and trained[: self._max_tokens].any()
        (self.truncated if keep else self.dropped).add(place)
        return self._max_tokens if keep else 0

    def _note_file(self, number: int, place: Place) -> None:
        if not self._files or self._files[-1][1]._replace(number=place.number) != place:
            self._files.append((number, place))

    def length_notices(self, of_all: str, overlong: str, *, longest: int, too_late: str | None) -> Iterator[str]:
        """What was truncated or dropped for its length.

        Args:
            of_all: Such as "of 12 pairs".
            overlong: A clause that says what is too long.
            longest: The --seq-length that would hold them all.
            too_late: Why truncating could not keep one. None if the run does not truncate.
        """
        way_out = f"--seq-length {longest} would hold them all"
        if (tally := self.truncated).count:
            yield f"truncated {tally.count:,} {of_all} {overlong} (the first: {tally.first}). {way_out}."
        if (tally := self.dropped).count:
            if too_late:
                overlong += f" {too_late}"
            else:
                way_out += ", and --sft-overlong truncate keeps their beginnings"
            yield f"dropped {tally.count:,} {of_all} {overlong} (the first: {tally.first}). {way_out}."

    # The cache keeps a corpus as its columns and its account.

    def columns(self) -> dict[str, np.ndarray]:
        names = (*self.STARTS, *self.STARTS.values(), "targets", "record_starts", "lines")
        return {name: np.array(getattr(self, f"_{name}")) for name in names}

    def take_account_of(self, part: Corpus, *, first: int) -> None:
        """Add the tallies and the files of a later part, whose conversations are numbered from `first`."""
        self.bad.merge(part.bad)
        self.without_reply.merge(part.without_reply)
        self.omissions.merge(part.omissions)
        for number, place in part._files:
            self._note_file(first + number, place)

    def account(self, paths: Sequence[str]) -> dict[str, Any]:
        """As JSON. Files are told by their place in `paths`, so it holds for a copy of them too."""
        numbers = {path: number for number, path in enumerate(paths)}
        return {
            "bad": self.bad.to_json(paths),
            "without_reply": self.without_reply.to_json(paths),
            "omissions": self.omissions.to_json(paths),
            "files": [(first, numbers[place.path], place.unit) for first, place in self._files],
        }

    def restore_account(self, account: dict[str, Any], paths: Sequence[str]) -> None:
        self.bad = Tally.from_json(account["bad"], paths)
        self.without_reply = Tally.from_json(account["without_reply"], paths)
        self.omissions = OmissionCounts.from_json(account["omissions"], paths)
        self._files = [(first, Place(paths[file], 0, unit)) for first, file, unit in account["files"]]


def encoded_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A bit for each token; and the targets' weights, unless all are 1."""
    kept = weights[weights > 0]
    return np.packbits(weights > 0), kept if (kept != 1).any() else kept[:0]


def bad_record_error(record: object) -> DataError:
    return DataError(f"{record} --sft-skip-bad-lines skips and counts such records.")


def read_into(
    corpus: Corpus,
    files: Sequence[str],
    tokenizer: HuggingFaceTokenizer,
    template: ChatTemplate,
    skip_bad_lines: bool,
    progress: Callable[[int], object],
) -> None:
    """Add the files' conversations in this process, with no cache."""
    maker = ExampleMaker(template, reasoning_per_reply=False, mask_empty_reasoning=False)
    add_records(corpus, records_of(files, progress), tokenizer, maker, skip_bad_lines)


def add_records(
    corpus: Corpus,
    records: Iterable[Record | BadRecord],
    tokenizer: HuggingFaceTokenizer,
    maker: ExampleMaker,
    skip_bad_lines: bool,
) -> None:
    batch: list[tuple[Place, list[Example]]] = []
    size = 0
    for record in records:
        examples = _examples(record, maker, corpus.omissions) if isinstance(record, Record) else record
        if isinstance(examples, BadRecord):
            if not skip_bad_lines:
                raise bad_record_error(examples)
            corpus.bad.add(examples)
            continue
        batch.append((record.place, examples))
        size += sum(len(example.text) + 1 for example in examples)
        if size >= _BATCH_CHARACTERS:
            _add_batch(corpus, batch, tokenizer)
            batch, size = [], 0
    _add_batch(corpus, batch, tokenizer)


def records_of(files: Sequence[str], progress: Callable[[int], object]) -> Iterator[Record | BadRecord]:
    for path in files:
        yield from read_records(path, ReadOptions(format="json"), progress)


def _examples(record: Record, maker: ExampleMaker, omissions: OmissionCounts) -> list[Example] | BadRecord:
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
            corpus.add(place, ids, example.token_weights(offsets))
