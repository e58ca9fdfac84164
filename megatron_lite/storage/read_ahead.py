"""Turns many small reads of a store's files into few requests."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

from megatron_lite.storage import local, operations, remote
from megatron_lite.storage.location import Location, Url

_BLOCK_BYTES = 64 << 10
_BLOCKS = 64


class ReadAhead:
    """`storage.read` and `storage.reading`, for files that do not change. Threads may share one.

    A small read from a store fetches the whole block around it, and the latest blocks are kept. A local file is left
    to the kernel, which does the same.
    """

    def __init__(self) -> None:
        self._block = functools.lru_cache(_BLOCKS)(_fetch_block)

    def __reduce__(self) -> tuple[type[ReadAhead], tuple[()]]:
        return ReadAhead, ()

    def read(self, file: Location, start: int, size: int) -> bytes:
        if not isinstance(file, Url) or not 0 < size < _BLOCK_BYTES:
            return operations.read(file, start, size)
        number, offset = divmod(start, _BLOCK_BYTES)
        data = self._block(file, number)[offset : offset + size]
        if offset + size > _BLOCK_BYTES:
            data += self._block(file, number + 1)[: offset + size - _BLOCK_BYTES]
        return data

    def reading(self, file: Location) -> AbstractContextManager[local.Reader | remote.Reader]:
        if isinstance(file, Url):
            return remote.Reader(file, self.read)
        return local.reading(file)


def _fetch_block(file: Url, number: int) -> bytes:
    return remote.read(file, number * _BLOCK_BYTES, _BLOCK_BYTES)
