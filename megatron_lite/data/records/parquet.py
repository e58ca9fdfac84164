"""Records from Parquet, a few rows at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from megatron_lite import storage
from megatron_lite.data.records.record import MAX_CHARACTERS, TOO_LONG, BadRecord, Place, Record
from megatron_lite.data.tokenizer.base import first_line
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(path: str, keys: Sequence[str], progress: Callable[[int], object]) -> Iterator[Record | BadRecord]:
    """Only the columns `keys` if it has them all, and otherwise every column."""
    pyarrow, parquet = (import_extra(name, f"Reading {path}", "data") for name in ("pyarrow", "pyarrow.parquet"))
    number = reported = 0
    try:
        # Given an open file, the library cannot take the path for the address of a remote store.
        with storage.open_stream(storage.locate(path), request_bytes=_BUFFER_BYTES) as file:
            size = file.seek(0, os.SEEK_END)
            table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            columns = list(keys) if keys and set(keys) <= set(table.schema_arrow.names) else None
            for batch in table.iter_batches(_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    place = Place(path, number, "row")
                    too_long = sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_CHARACTERS
                    yield BadRecord(place, TOO_LONG) if too_long else Record(place, row)
                done = size * number // max(table.metadata.num_rows, 1)
                progress(done - reported)
                reported = done
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, storage.StoreError):
            raise DataError(f"Cannot read {path}: {error.strerror}. {storage.CHECK_THE_STORE}") from error
        where = f" after row {number}" if number else ""
        raise DataError(
            f"{path} cannot be read as Parquet{where}: {first_line(error)}. Copy it again, as a whole file with "
            "no compression around it."
        ) from error
