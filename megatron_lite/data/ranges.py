"""Reads a dataset's files where they lie in an object store, through a cache of ranges on the local disk."""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megatron_lite import storage
from megatron_lite.data.cache import cache_folder
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.notices import notify
from megatron_lite.storage import Url, remote

# A request takes about as long for this as for one sample.
BLOCK_BYTES = 2**18
_CHECKSUM_BYTES = 8
_SLOT_BYTES = _CHECKSUM_BYTES + BLOCK_BYTES
_RECHECK_SECONDS = 60.0
_LIMIT_VARIABLE = "MEGATRON_LITE_RANGE_CACHE_GIB"
_DEFAULT_GIB = "10"

_unwritable: set[Path] = set()


@dataclass(frozen=True)
class RangeCache:
    """One sparse file of at most `limit` bytes, which any number of processes share.

    Each block has one slot that it can be in, and replaces whatever was there. A slot starts with a checksum of the
    block and its name, so one that holds another block, or half of one, is just a miss. There is no index to keep.
    """

    file: Path
    limit: int

    def block(self, source: int, number: int, size: int, fetch: Callable[[], bytes]) -> bytes:
        """Block `number` of the file whose digest is `source`. It has `size` bytes, and `fetch` gets them."""
        slots = self.limit // _SLOT_BYTES
        if slots == 0 or self.file in _unwritable:
            return fetch()
        # Neighbours take neighbouring slots, so a file that is smaller than the cache never displaces itself.
        offset = (source + number) % slots * _SLOT_BYTES
        seed = (source + number) % 2**64
        with self._opened(offset) as descriptor:
            if descriptor is None:
                return fetch()
            with suppress(OSError):
                slot = os.pread(descriptor, _CHECKSUM_BYTES + size, offset)
                block = slot[_CHECKSUM_BYTES:]
                if len(block) == size and slot[:_CHECKSUM_BYTES] == xxhash.xxh3_64_digest(block, seed):
                    return block
            block = fetch()
            with suppress(OSError):  # On a full disk, the block is fetched again next time.
                if os.fstat(descriptor).st_size > self.limit:  # An earlier job had a larger limit.
                    os.ftruncate(descriptor, self.limit)
                os.pwrite(descriptor, xxhash.xxh3_64_digest(block, seed) + block, offset)
            return block

    @contextmanager
    def _opened(self, offset: int) -> Iterator[int | None]:
        with ExitStack() as stack:
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.file, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                _unwritable.add(self.file)
                notify(f"Cannot write {self.file}: {error.strerror}. Set MEGATRON_LITE_CACHE to another folder.")
                yield None
                return
            stack.callback(os.close, descriptor)
            # A node's TP ranks want the same block at the same moment. The lock only saves them the requests.
            with suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, offset)
            yield descriptor


def range_cache() -> RangeCache:
    """This machine's. All its jobs share it, so the environment sets it and no flag does."""
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIB
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text):
        raise ConfigError(f"{_LIMIT_VARIABLE} is {text!r}. Give a number of GiB, such as {_DEFAULT_GIB}, or 0.")
    return RangeCache(cache_folder() / "ranges", int(float(text) * 2**30))


class RemoteFile:
    """Stands in for a `MappedFile`. Safe to read from several threads."""

    def __init__(self, path: Url) -> None:
        self.path = path
        self._cache = range_cache()
        with _reporting(path):
            self.size, self._version = remote.version(path)
        self._checked = time.monotonic()
        self._digest = xxhash.xxh3_64_intdigest(f"{path} {self._version}".encode())

    def view(self, dtype: np.dtype | str, offset: int, count: int) -> Any:
        """`count` items from byte `offset`. Nothing is read until it is indexed."""
        return _RemoteArray(self, np.dtype(dtype), offset, count)

    def read(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        """A copy of `count` items from byte `offset`."""
        if count == 0:
            return np.empty(0, dtype)
        first = offset // BLOCK_BYTES
        last = (offset + count * dtype.itemsize - 1) // BLOCK_BYTES
        content = b"".join(self._block(number) for number in range(first, last + 1))
        return np.frombuffer(content, dtype, count, offset - first * BLOCK_BYTES).copy()

    def _block(self, number: int) -> bytes:
        start = number * BLOCK_BYTES
        size = min(BLOCK_BYTES, self.size - start)
        return self._cache.block(self._digest, number, size, lambda: self._fetch(start, size))

    def _fetch(self, start: int, size: int) -> bytes:
        with _reporting(self.path):
            block = storage.read(self.path, start, size)
            changed = len(block) != size
            # A local file that is replaced stays readable as it was. This one would turn into other data.
            if time.monotonic() - self._checked > _RECHECK_SECONDS:
                changed |= remote.version(self.path) != (self.size, self._version)
                self._checked = time.monotonic()
        if changed:
            raise DataError(f"{self.path} was replaced while in use. Restore it, or start the run again to use it.")
        return block


@dataclass(frozen=True)
class _RemoteArray:
    file: RemoteFile
    dtype: np.dtype
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(self.count)[index]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1][0]
        if chosen.step != 1:
            return self[:][index]
        return self.file.read(self.dtype, self.offset + chosen.start * self.dtype.itemsize, len(chosen))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@contextmanager
def _reporting(path: Url) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {storage.CHECK_THE_STORE}") from error
