"""Tokenizes files of conversations into the cache, on every core, unless they are there already."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from megatron_lite.config.data import DataConfig
from megatron_lite.data.cache import Append, Cache, Entry
from megatron_lite.data.chat.corpus import Corpus, add_records, records_of
from megatron_lite.data.chat.examples import ExampleMaker
from megatron_lite.data.chat.template import ChatTemplate, template_origin
from megatron_lite.data.preprocess.workers import ordered_map
from megatron_lite.data.records import BadRecord, Record
from megatron_lite.data.records.files import format_suffix, total_size
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.errors import DataError
from megatron_lite.process import usable_cores

_BATCH_RECORDS = 256
# Several seconds of work, which is what a worker takes to pay for its start.
_BYTES_PER_WORKER = 2**21
# One process reads the records, and cannot feed more.
_MOST_WORKERS = 32


@dataclass(frozen=True)
class ChatEncoder:
    """From some records to a corpus of them, with nothing cut. It is sent to each worker."""

    tokenizer: HuggingFaceTokenizer
    config: DataConfig

    def __reduce__(self) -> Any:
        return type(self), (self.tokenizer, self.config)  # A compiled template cannot be pickled.

    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, template_origin(self.config.chat_template))

    @cached_property
    def _maker(self) -> ExampleMaker:
        return ExampleMaker(
            self.template(),
            reasoning_per_reply=self.config.sft_reasoning_per_reply,
            mask_empty_reasoning=self.config.sft_mask_empty_reasoning,
        )

    def __call__(self, records: list[Record | BadRecord]) -> Corpus:
        corpus = Corpus(self.tokenizer.vocab_size, sys.maxsize, truncate=False)
        add_records(corpus, records, self.tokenizer, self._maker, self.config.sft_skip_bad_lines)
        return corpus

    def key(self) -> list[Any]:
        """All that the tokens depend on, the records aside. The tokenizer's files hold the template."""
        files = {name: xxhash.xxh3_128_hexdigest(content) for name, content in sorted(self.tokenizer.files.items())}
        return [_code_version(), files, self.config.sft_reasoning_per_reply, self.config.sft_mask_empty_reasoning]


@cache
def _code_version() -> list[str]:
    """Any change to the code that reads, renders or packs may change the result."""
    digest = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), version("tokenizers"), version("jinja2")]


def tokenized(files: Sequence[str], encoder: ChatEncoder, store: Cache, flag: str) -> tuple[Entry, Any]:
    """The entry with `Corpus.columns` of all the files, and its key, which is None if one of them is a pipe."""
    contents = [(store.digest(path), format_suffix(path)) for path in files]
    key = [encoder.key(), contents] if all(digest for digest, _ in contents) else None

    def build(append: Append) -> dict[str, Any]:
        summary = _tokenize(files, encoder, flag, append)
        # Otherwise the old content's key would stand for other tokens from now on.
        for path, (digest, _) in zip(files, contents, strict=True):
            if store.digest(path) != digest:
                raise DataError(f"{flag}: {path} changed while it was read. Start again once it is complete.")
        return summary

    return store.entry("chats", key, build), key


def _tokenize(files: Sequence[str], encoder: ChatEncoder, flag: str, append: Append) -> dict[str, Any]:
    size = total_size(files)
    workers = max(1, min(size // _BYTES_PER_WORKER, usable_cores(), _MOST_WORKERS))
    whole = encoder([])  # It takes the tallies of all batches, and none of their tokens.
    ends = dict.fromkeys(whole.columns(), 0)  # How much of each the batches have given.
    for name, column in whole.columns().items():
        append(name, column)
    # Only the rank that came first gets here, so each may show its progress.
    with tqdm(total=size, unit="B", unit_scale=True, desc=flag, delay=1, leave=False, disable=None) as bar:
        batches = _batches(records_of(files, bar.update))
        with closing(ordered_map(encoder, batches, workers, import_main=False)) as parts:
            for part in parts:
                whole.take_account_of(part, first=ends["targets"])
                columns = part.columns()
                for name, column in columns.items():
                    append(name, _continued(name, column, ends))
                for name, column in columns.items():
                    ends[name] += len(column)
    return whole.account(files)


def _continued(name: str, column: np.ndarray, ends: dict[str, int]) -> np.ndarray:
    """A batch's column, as it goes on from the batches before, which filled each column up to `ends`."""
    if name == "record_starts":
        return column + ends["targets"]
    if name in Corpus.STARTS:
        return column[1:] + ends[Corpus.STARTS[name]]
    return column


def _batches(records: Iterator[Record | BadRecord]) -> Iterator[list[Record | BadRecord]]:
    while batch := list(islice(records, _BATCH_RECORDS)):
        yield batch
