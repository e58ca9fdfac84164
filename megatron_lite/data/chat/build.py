"""From the --sft flags to packed datasets, with an account of every conversation that was left out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from megatron_lite.config.blend import parse_split, split_ranges
from megatron_lite.config.data import DataConfig
from megatron_lite.data.cache import Append, Cache, cache_folder
from megatron_lite.data.chat.cached_corpus import CachedCorpus
from megatron_lite.data.chat.corpus import Corpus, bad_record_error
from megatron_lite.data.chat.dialect import Dialect
from megatron_lite.data.chat.install import chat_tokenizer
from megatron_lite.data.chat.packing import PackedDataset, Packing, shuffled
from megatron_lite.data.chat.tokenizing import ChatEncoder, tokenized
from megatron_lite.data.records import find_files
from megatron_lite.data.sample import SampleFormat
from megatron_lite.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron_lite.errors import ConfigError, DataError

SPLIT_NAMES = ("Training", "Validation", "Test")
# Not the run's seed, so that runs with different seeds are validated on the same conversations.
HOLD_OUT_KEY = 0


def build_chat_datasets(
    config: DataConfig,
    tokenizer: Tokenizer | None,
    form: SampleFormat,
    keys: Sequence[int],
    notify: Callable[[str], None] | None,
) -> list[PackedDataset | None]:
    """The training, validation and test datasets. Without `notify`, what is left out becomes a warning."""
    if tokenizer is None:
        raise ConfigError("--sft-data-path needs a tokenizer. Give --tokenizer-model, or a checkpoint that has one.")
    tokenizer = chat_tokenizer(tokenizer, config.chat_template, form.vocab_size)
    warn = notify or warnings.warn
    store = Cache(cache_folder(config.data_cache_path), warn)
    reader = _Reader(config, tokenizer, form.seq_length, store, warn)
    corpus = reader.read(config.sft_data_path, "--sft-data-path")
    ranges = split_ranges(parse_split("1" if config.split is None else config.split), corpus.num_records)
    shares: list[tuple[CachedCorpus, range | None]] = [(corpus, share) for share in ranges]
    if config.sft_valid_data_path:
        shares[1] = (reader.read(config.sft_valid_data_path, "--sft-valid-data-path"), None)

    datasets: list[PackedDataset | None] = []
    for name, (source, share), key in zip(SPLIT_NAMES, shares, keys, strict=True):
        dataset = None
        if packing := _packing(source, share, form.seq_length, key, store):
            dataset = PackedDataset(source, packing, form.seq_length, tokenizer.eod or 0, key)
        datasets.append(dataset)
        if dataset and notify:
            notify(
                f"{name} data: {dataset.num_conversations:,} conversation(s) in {dataset.samples_per_epoch:,} "
                f"sample(s), {dataset.num_tokens / (dataset.samples_per_epoch * form.seq_length):.1%} full; "
                f"{dataset.num_targets:,} of {dataset.num_tokens:,} tokens take a loss."
            )
    if datasets[0] is None:
        raise DataError(
            f"--split {config.split} leaves training none of the {corpus.usable:,} usable "
            "conversation(s). Give training a larger share, or add data."
        )
    return datasets


def _packing(corpus: CachedCorpus, share: range | None, seq_length: int, key: int, store: Cache) -> Packing | None:
    """Of a share of the shuffled records, or with None of all. It is None if they have no usable conversation."""

    def build(append: Append) -> list[int] | None:
        if share is None:
            numbers = np.arange(len(corpus))
        else:
            numbers = corpus.conversations_of(shuffled(corpus.num_records, HOLD_OUT_KEY)[share.start : share.stop])
        numbers = numbers[corpus.lengths[numbers] > 0]
        if not len(numbers):
            return None
        packing = Packing.of(corpus, numbers, seq_length, key)
        append("members", packing.members.ravel())
        append("first_members", packing.first_members)
        return [packing.num_tokens, packing.num_targets]

    if share is not None and not share:
        return None
    entry = store.entry("chat-packing", corpus.key and [corpus.key, str(share), key], build)
    return entry.summary and Packing(entry.view("members"), entry.view("first_members"), *entry.summary)


class _Reader:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: HuggingFaceTokenizer,
        seq_length: int,
        store: Cache,
        warn: Callable[[str], None],
    ) -> None:
        self._config = config
        self._seq_length = seq_length
        self._store = store
        self._warn = warn
        self._encoder = ChatEncoder(tokenizer, config)
        template = self._encoder.template()
        if openers := Dialect(template, {}).turn_openers:
            warn(
                "The chat template ends a reply with no special token, so the model learns to stop with the one that "
                f"opens the next turn: {' or '.join(dict.fromkeys(openers))}. It is added after the last reply, and "
                "to the tokenizer's stop tokens."
            )
        elif template.frame.stop_token is None:
            warn(
                "The chat template ends a reply with no special token, so generation will not stop by itself. "
                "Use a --chat-template that prints eos_token after each reply."
            )

    def read(self, patterns: Sequence[str], flag: str) -> CachedCorpus:
        files = find_files(patterns, flag, text=False, notify=self._warn)
        entry, key = tokenized(files, self._encoder, self._store, flag)
        truncate = self._config.sft_overlong == "truncate"
        corpus = CachedCorpus(entry, key, files, self._store, max_tokens=self._seq_length + 1, truncate=truncate)
        if corpus.bad.count and not self._config.sft_skip_bad_lines:  # An earlier run skipped them.
            raise bad_record_error(corpus.bad.first)
        if not corpus.usable:
            raise DataError(f"{flag}: {self._why_empty(corpus, files)}")
        for message in self._losses(corpus):
            self._warn(f"{flag}: {message}")
        return corpus

    def _losses(self, corpus: Corpus) -> Iterator[str]:
        of_all = f"of {len(corpus):,} conversations"
        if corpus.bad.count:
            yield f"skipped {corpus.bad.count:,} bad record(s). The first is {corpus.bad.first}"
        if (tally := corpus.without_reply).count:
            yield f"dropped {tally.count:,} {of_all} that have no reply to train on (the first: {tally.first})."
        yield from corpus.length_notices(
            of_all,
            f"that are longer than --seq-length {self._seq_length}",
            longest=corpus.longest - 1,
            too_late="before any reply starts" if self._config.sft_overlong == "truncate" else None,
        )
        if len(corpus) > corpus.num_records:
            yield f"--sft-reasoning-per-reply makes {len(corpus):,} conversations of {corpus.num_records:,}."
        yield from corpus.omissions.notices(corpus.num_records)

    def _why_empty(self, corpus: Corpus, files: Sequence[str]) -> str:
        source = files[0] if len(files) == 1 else f"the {len(files):,} files"
        if corpus.dropped.count:
            other = "" if self._config.sft_overlong == "truncate" else ", or add --sft-overlong truncate"
            return (
                f"none of the {len(corpus):,} conversations in {source} fits in --seq-length {self._seq_length}. Raise "
                f"it to {corpus.shortest_overlong - 1} for the shortest or {corpus.longest - 1} for all{other}."
            )
        if corpus.without_reply.count:
            return (
                f"no conversation in {source} has a reply to train on. Give the replies the role 'assistant', and a "
                "weight above 0."
            )
        if corpus.bad.count:
            return f"all {corpus.bad.count:,} records in {source} are bad. The first is {corpus.bad.first}"
        return f"there are no conversations in {source}. Check the path."
