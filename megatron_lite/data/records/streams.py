"""Opens a file as bytes or text, whatever its compression and encoding. Nothing seeks, so a pipe works.

fsspec's own decompression goes by the file's name, which a pipe lacks, and takes a truncated .zst for a whole one.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from megatron_lite import storage
from megatron_lite.data.text_encoding import encoding_of
from megatron_lite.data.tokenizer.base import first_line
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

_BUFFER_BYTES = 2**16
# Zstandard can expand its input 32,000 times, and its streaming decoder has no limit on output.
_ZSTD_FEED_BYTES = 2**11
_ZSTD_MAX_WINDOW = 2**31
# A data frame, or the skippable one that pzstd starts with.
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


class _Blocks(io.RawIOBase):
    """A stream over blocks of any size. A read is short only at the end, so a peek sees a whole buffer."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                if (block := next(self._blocks, None)) is None:
                    break
                self._rest = memoryview(block)
            part = self._rest[: len(buffer) - filled]
            buffer[filled : filled + len(part)] = part
            self._rest = self._rest[len(part) :]
            filled += len(part)
        return filled


def _buffered(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), _BUFFER_BYTES)


def _blocks_of(file: io.BufferedIOBase, progress: Callable[[int], object] | None = None) -> Iterator[bytes]:
    while block := file.read(_BUFFER_BYTES):
        if progress:
            progress(len(block))
        yield block


def _zstd_blocks(file: io.BufferedReader, path: str) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a truncated file for a whole one."""
    zstandard = import_extra("zstandard", f"Reading {path}", "data")
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_MAX_WINDOW)
    frame: Any = None
    rest = b""
    while data := rest or file.read(_ZSTD_FEED_BYTES):
        frame = frame or decompressor.decompressobj()
        rest = b""
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from error
        if frame.eof:
            rest = frame.unused_data
            frame = None
    if frame is not None:
        raise EOFError("it ends in the middle of a zstd frame")


def _decompressed(file: io.BufferedReader, path: str) -> io.BufferedReader:
    head = file.peek()
    if head.startswith(b"\x1f\x8b"):
        return _buffered(_blocks_of(gzip.GzipFile(fileobj=file)))
    if _ZSTD_MAGIC.match(head):
        return _buffered(_zstd_blocks(file, path))
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return _buffered(_blocks_of(bz2.BZ2File(file)))
    if head.startswith(b"\xfd7zXZ\0"):
        return _buffered(_blocks_of(lzma.LZMAFile(file)))
    return file


@contextmanager
def open_bytes(path: str, progress: Callable[[int], object]) -> Iterator[io.BufferedReader]:
    """The decompressed content. `progress` is told of the bytes taken from the file itself."""
    try:
        with storage.open_stream(storage.locate(path)) as file:
            yield _decompressed(_buffered(_blocks_of(file, progress)), path)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"Cannot read {path}: {error.strerror}. Check it and its permissions.") from error
        raise DataError(f"{path} is truncated or damaged: {first_line(error)}. Copy or download it again.") from error


def as_text(content: io.BufferedReader) -> tuple[str, TextIO]:
    """The start of the text, and a stream of all of it, in which CRLF and CR are LF."""
    head = content.peek()
    encoding = encoding_of(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    start = head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    return start, io.TextIOWrapper(content, encoding, errors)
