"""Reads records in this process, tokenizes batches of them on workers, and writes the results in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from megatron_lite import storage
from megatron_lite.data.indexed import IndexedDatasetWriter
from megatron_lite.data.preprocess.encoder import Encoder, Item
from megatron_lite.data.preprocess.workers import ordered_map
from megatron_lite.data.records import BadRecord, ReadOptions, Record, describe_keys, kind_of, read_records
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import ConfigError, DataError

# About a tenth of a second of tokenizing: long beside the cost of sending it, short beside the whole job.
_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 2**12
_LISTED_FAULTS = 5


@dataclass
class Output:
    """One key's dataset. `documents` includes the empty ones."""

    prefix: str
    documents: int = 0
    empty_documents: int = 0
    sequences: int = 0
    tokens: int = 0


@dataclass
class Summary:
    outputs: list[Output]
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)


def output_prefixes(prefix: str, keys: Sequence[str], overwrite: bool) -> list[str]:
    """Each key's dataset, under Megatron-LM's names. It refuses what would be found wrong only at the end."""
    location = storage.locate(prefix)
    if not os.path.basename(prefix) or (isinstance(location, storage.Url) and location == location.parent):
        example = os.path.join(prefix, "corpus")
        raise ConfigError(f"--output-prefix {prefix!r} lacks a name. Give one, such as {example}.")
    for key in keys:
        if os.sep in key or keys.count(key) > 1:
            raise ConfigError(f"--json-keys names the output files, so {key!r} cannot be repeated or hold a slash.")
    prefixes = [f"{os.path.expanduser(prefix)}_{key}_document" for key in keys]
    for path in (name + suffix for name in prefixes for suffix in (".bin", ".idx")):
        try:
            is_taken = storage.exists(storage.locate(path))
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror}. {storage.CHECK_THE_STORE}") from error
        if is_taken and not overwrite:
            raise DataError(f"{path} already exists. Add --overwrite to replace it, or choose another --output-prefix.")
    return prefixes


def preprocess(
    files: Sequence[str],
    prefix: str,
    tokenizer: Tokenizer,
    *,
    keys: Sequence[str] = ("text",),
    options: ReadOptions | None = None,
    append_eod: bool = False,
    prepend_bos: bool = False,
    special_tokens: bool = False,
    workers: int = 1,
    skip_bad_lines: bool = False,
    overwrite: bool = False,
    progress: Callable[[int], object] = lambda size: None,
) -> Summary:
    """Write `PREFIX_KEY_document.bin` and `.idx` for each key, or nothing at all.

    Args:
        files: Paths or URLs, in order. `find_files` makes them from folders and globs.
        prefix: A path or a URL.
        tokenizer: It is sent to each worker.
        keys: The fields that hold text. Each gets a dataset.
        options: The files' format, and what one document of plain text is.
        append_eod: End each document with the tokenizer's `eod`.
        prepend_bos: Start each document with the tokenizer's start token.
        special_tokens: Give each document whatever the tokenizer's own library puts around a text.
        workers: Processes that tokenize. The output is the same for any number.
        skip_bad_lines: Skip and count a broken record. It is skipped for every key, so the datasets stay aligned.
        overwrite: Replace datasets that exist.
        progress: Is given the size of each run of bytes that is read.

    Example:
        preprocess(["corpus.jsonl"], "data/web", ByteTokenizer(), append_eod=True)
    """
    if append_eod and tokenizer.eod is None:
        raise ConfigError(
            "--append-eod needs an end-of-document token, and this tokenizer has none. Drop the flag, or set "
            "eos_token in the tokenizer's tokenizer_config.json."
        )
    before, after = tokenizer.usual_ends() if special_tokens else ((), ())
    if prepend_bos:
        if tokenizer.bos is None:
            raise ConfigError(
                "--prepend-bos needs a start token, and this tokenizer has none. Drop the flag, or set bos_token in "
                "the tokenizer's tokenizer_config.json."
            )
        if tokenizer.bos not in before:
            before = (tokenizer.bos, *before)
    summary = Summary([Output(name) for name in output_prefixes(prefix, keys, overwrite)])
    options = replace(options or ReadOptions(), keys=tuple(keys))
    items = (_select(record, keys) for path in files for record in read_records(path, options, progress))
    encoder = Encoder(tokenizer, len(keys), tokenizer.eod if append_eod else None, before=before, after=after)
    with ExitStack() as stack:
        writers = [stack.enter_context(IndexedDatasetWriter(o.prefix, tokenizer.vocab_size)) for o in summary.outputs]
        batches = _batches(items, stop_at_fault=not skip_bad_lines)
        for encoded in stack.enter_context(closing(ordered_map(encoder, batches, workers))):
            if encoded.faults and not skip_bad_lines:
                raise DataError(f"{encoded.faults[0]} --skip-bad-lines skips and counts such records.")
            summary.skipped += len(encoded.faults)
            summary.first_skipped += map(str, encoded.faults[: _LISTED_FAULTS - len(summary.first_skipped)])
            for key, (writer, output) in enumerate(zip(writers, summary.outputs, strict=True)):
                writer.add_sequences(*encoded.sequences[key])
                output.empty_documents += encoded.empty_documents[key]
        for name, writer, output in zip(keys, writers, summary.outputs, strict=True):
            if not writer.num_tokens:
                raise _nothing_found(files, name, summary)
            output.documents = writer.num_documents
            output.sequences = writer.num_sequences
            output.tokens = writer.num_tokens
    return summary


def _select(record: Record | BadRecord, keys: Sequence[str]) -> Item | BadRecord:
    if isinstance(record, BadRecord):
        return record
    texts = []
    for key in keys:
        value = record.fields.get(key)
        if isinstance(value, str):
            texts.append([value])
        elif isinstance(value, list) and all(isinstance(text, str) for text in value):
            texts.append(value)
        else:
            return BadRecord(record.place, _key_problem(record, key))
    return Item(record.place, texts, record.continued, record.context)


def _key_problem(record: Record, key: str) -> str:
    if key in record.fields:
        return f"{key!r} is {kind_of(record.fields[key])}. Make it a string, or a list of strings"
    advice = "Name the right one with --json-keys"
    if record.fields.keys() & {"messages", "conversations", "instruction", "completion"}:
        advice += ", or give conversations to `train` as they are, with --sft-data-path"
    return f"the record has no key {key!r}; {describe_keys(record.fields)}. {advice}"


def _batches(items: Iterable[Item | BadRecord], stop_at_fault: bool) -> Iterator[list[Item | BadRecord]]:
    """Faults travel with the texts, so the first in the files is the one reported, whoever finds it."""
    batch: list[Item | BadRecord] = []
    size = 0
    for item in items:
        batch.append(item)
        if isinstance(item, Item):
            for texts in item.texts:
                size += sum(map(len, texts))
        elif stop_at_fault:
            break
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _nothing_found(files: Sequence[str], key: str, summary: Summary) -> DataError:
    source = files[0] if len(files) == 1 else f"the {len(files):,} input files"
    advice = "Check that --input and --json-keys name the data."
    if summary.skipped:
        advice = f"{summary.skipped:,} record(s) were skipped. The first is {summary.first_skipped[0]}"
    return DataError(f"There is no text under {key!r} in {source}, so nothing was written. {advice}")
