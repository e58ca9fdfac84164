"""Tells a file's format from its content and name, and reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megatron_lite.data.records.files import JSON_SUFFIXES, format_suffix
from megatron_lite.data.records.json_values import read_json, starts_with_object
from megatron_lite.data.records.parquet import read_parquet
from megatron_lite.data.records.plain_text import read_text
from megatron_lite.data.records.record import BadRecord, Record
from megatron_lite.data.records.streams import as_text, open_bytes
from megatron_lite.errors import DataError

# What people give by mistake: where its signature lies, the signature, and what to say.
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the data. Run `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive or an Office document. Unpack it, or export it as text or JSON Lines"),
    (0, b"%PDF-", "a PDF. Extract its text first"),
    (0, b"MMIDIDX", "the index of a dataset that is already tokenized. Give its prefix as --data-path"),
    (0, b"ARROW1", "an Arrow file. Export it as Parquet or JSON Lines"),
    (0, b"\xff\xff\xff\xff", "an Arrow stream. Export it as Parquet or JSON Lines"),
    (257, b"ustar\0", "a tar archive. Unpack it, and give the folder"),
    (257, b"ustar  \0", "a tar archive. Unpack it, and give the folder"),
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read what is not Parquet, and which columns of Parquet are needed.

    Attributes:
        format: "auto", "json" or "text".
        text_unit: What one record of plain text is: a "file", a "paragraph" or a "line".
        keys: The fields that the caller needs. Others may be left unread.
    """

    format: str = "auto"
    text_unit: str = "file"
    keys: tuple[str, ...] = ()


def read_records(
    path: str, options: ReadOptions | None = None, progress: Callable[[int], object] = lambda size: None
) -> Iterator[Record | BadRecord]:
    """The records of one file, in bounded memory. A fault that reading cannot pass is a `DataError`.

    `progress` is told of each run of bytes that is taken from the file.
    """
    options = options or ReadOptions()
    suffix = format_suffix(path)
    # A Parquet file is opened again, so bytes count only once the format is known to be a stream.
    unreported: list[int] = []
    with open_bytes(path, unreported.append) as content:
        signature = content.peek()
        for offset, magic, explanation in _OTHER_FORMATS:
            if signature.startswith(magic, offset):
                raise DataError(f"{path} is {explanation}.")
        if suffix == ".parquet" or signature.startswith(b"PAR1\x15"):
            yield from read_parquet(path, options.keys, progress)
            return
        if suffix in (".csv", ".tsv") and options.format != "text":
            raise DataError(f"{path} is a table, which is not read. Export it as JSON Lines or Parquet.")
        head, stream = as_text(content)
        looks_like_json = suffix in JSON_SUFFIXES or starts_with_object(head)
        is_json = looks_like_json if options.format == "auto" else options.format == "json"
        for record in read_json(path, head, stream) if is_json else read_text(path, stream, options.text_unit):
            while unreported:
                progress(unreported.pop())
            yield record
        progress(sum(unreported))
