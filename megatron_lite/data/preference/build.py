"""From --preference-data-path to packed datasets, with an account of every pair that was cut or left out."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from megatron_lite.config.blend import parse_split, split_ranges
from megatron_lite.config.data import DataConfig
from megatron_lite.data.chat.build import HOLD_OUT_KEY, SPLIT_NAMES
from megatron_lite.data.chat.corpus import Corpus, bad_record_error, records_of
from megatron_lite.data.chat.omissions import Tally
from megatron_lite.data.chat.packing import PackedDataset, shuffled
from megatron_lite.data.preference.sides import PairEncoder, Side
from megatron_lite.data.records import BadRecord, Place, Record, find_files
from megatron_lite.data.records.files import total_size
from megatron_lite.data.sample import SampleFormat
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import ConfigError, DataError

_LEFT_OUT = Side([], np.zeros(0, np.float32))


def build_preference_datasets(
    config: DataConfig,
    tokenizer: Tokenizer | None,
    form: SampleFormat,
    keys: Sequence[int],
    notify: Callable[[str], None] | None,
    *,
    scores_last_token: bool,
) -> list[PackedDataset | None]:
    """The training, validation and test datasets. Without `notify`, what is left out becomes a warning.

    In a sample, document 2k is pair k's prompt with the chosen reply, and the next is its prompt with the rejected one.
    The loss mask marks the replies' targets, or with `scores_last_token` the place of each side's last token.
    """
    if tokenizer is None:
        raise ConfigError("--preference-data-path needs a tokenizer. Give --tokenizer-model, or a checkpoint with one.")

    def read(patterns: Sequence[str], flag: str) -> Corpus:
        reader = _Reader(config, tokenizer, form, scores_last_token=scores_last_token)
        return reader.read(patterns, flag, notify or warnings.warn)

    corpus = read(config.preference_data_path, "--preference-data-path")
    order = shuffled(corpus.num_records, HOLD_OUT_KEY)
    ranges = split_ranges(parse_split("1" if config.split is None else config.split), corpus.num_records)
    shares = [(corpus, order[share.start : share.stop]) for share in ranges]
    if config.preference_valid_data_path:
        held_out = read(config.preference_valid_data_path, "--preference-valid-data-path")
        shares[1] = (held_out, np.arange(held_out.num_records))

    datasets: list[PackedDataset | None] = []
    for name, (source, pairs), key in zip(SPLIT_NAMES, shares, keys, strict=True):
        chosen = 2 * pairs[source.lengths[2 * pairs] > 0]
        if not len(chosen):
            datasets.append(None)
            continue
        dataset = PackedDataset(source, chosen, form.seq_length, tokenizer.eod or 0, key, together=2)
        datasets.append(dataset)
        if notify:
            full = dataset.num_tokens / (dataset.samples_per_epoch * form.seq_length)
            notify(f"{name} data: {len(chosen):,} pair(s) in {dataset.samples_per_epoch:,} sample(s), {full:.1%} full.")
    if datasets[0] is None:
        raise DataError(
            f"--split {config.split} leaves training none of the {np.count_nonzero(corpus.lengths) // 2:,} usable "
            "pair(s). Give training a larger share, or add data."
        )
    return datasets


class _Reader:
    """Fills a corpus with two conversations for each pair. A pair that is too long keeps its two numbers."""

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, form: SampleFormat, *, scores_last_token: bool
    ) -> None:
        self._config = config
        self._seq_length = form.seq_length
        self._scores_last_token = scores_last_token
        self._encoder = PairEncoder(tokenizer, config, form.vocab_size)
        self._corpus = Corpus(tokenizer.vocab_size, sys.maxsize, truncate=False)
        self._equal = Tally()
        self._longest = 0

    def read(self, patterns: Sequence[str], flag: str, warn: Callable[[str], None]) -> Corpus:
        files = find_files(patterns, flag, text=False, notify=warn)
        size = total_size(files)
        hidden = None if os.environ.get("RANK", "0") == "0" else True
        with tqdm(total=size, unit="B", unit_scale=True, desc=flag, delay=1, leave=False, disable=hidden) as bar:
            for record in records_of(files, bar.update):
                self._take(record)
        notices = list(self._notices())
        if not self._corpus.lengths.any():
            source = files[0] if len(files) == 1 else f"the {len(files):,} files"
            raise DataError(f"{flag}: no usable pair is in {source}: {' '.join(notices) or 'it has no records.'}")
        for notice in notices:
            warn(f"{flag}: {notice}")
        return self._corpus

    def _take(self, record: Record | BadRecord) -> None:
        if isinstance(record, BadRecord):
            self._skip(record)
            return
        try:
            sides, omissions = self._encoder.encode(record)
        except DataError as error:
            self._skip(BadRecord(record.place, str(error).rstrip(".")))
            return
        corpus = self._corpus
        corpus.omissions.add(record.place, omissions)
        corpus.start_record()
        sides = self._fitted(sides, record.place)
        if sides[0].ids and sides[0].ids == sides[1].ids:
            self._equal.add(record.place)
        for ids, weights in sides:
            if ids and self._scores_last_token:  # The last token becomes an input, with a label that nothing reads.
                weights = (np.arange(len(ids) + 1) == len(ids)).astype(np.float32)
                ids = [*ids, ids[-1]]
            corpus.add(record.place, ids, weights)

    def _skip(self, record: BadRecord) -> None:
        if not self._config.sft_skip_bad_lines:
            raise bad_record_error(record)
        self._corpus.bad.add(record)

    def _fitted(self, sides: list[Side], place: Place) -> list[Side]:
        """Both sides share one sample. To truncate, the longer gives way first."""
        only_labels = 0
        if not self._scores_last_token:
            only_labels = 2  # Each side's last token.
            sides = [side.cut(np.flatnonzero(side.weights)[-1] + 1) for side in sides]
        room = self._seq_length + only_labels
        lengths = [len(side.ids) for side in sides]
        if sum(lengths) <= room:
            return sides
        self._longest = max(self._longest, sum(lengths) - only_labels)
        sides = [side.cut(max(room // 2, room - min(lengths))) for side in sides]
        has_replies = all(side.weights.any() for side in sides) and sides[0].ids != sides[1].ids
        if self._config.sft_overlong == "truncate" and has_replies:
            self._corpus.truncated.add(place)
            return sides
        self._corpus.dropped.add(place)
        return [_LEFT_OUT, _LEFT_OUT]

    def _notices(self) -> Iterator[str]:
        corpus = self._corpus
        of_all = f"of {corpus.num_records:,} pairs"
        if corpus.bad.count:
            yield f"skipped {corpus.bad.count:,} bad record(s). The first is {corpus.bad.first}"
        yield from corpus.length_notices(
            of_all,
            f"whose two sides together are longer than --seq-length {self._seq_length}",
            longest=self._longest,
            too_late="before the replies differ" if self._config.sft_overlong == "truncate" else None,
        )
        if (tally := self._equal).count:
            yield f"in {tally.count:,} {of_all} the replies are equal, and teach nothing (the first: {tally.first})."
        yield from corpus.omissions.notices(corpus.num_records, "pairs")
