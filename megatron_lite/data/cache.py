"""Arrays that are slow to work out, kept on disk under a digest of all that they depend on.

An entry is one file: the arrays, a JSON summary, then the summary's length and checksum. It appears by a rename, so a
reader sees all of it or none.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from megatron_lite import storage
from megatron_lite.data.mapped import MappedFile
from megatron_lite.errors import DataError
from megatron_lite.paths import local_path
from megatron_lite.storage import remote

_FOOTER = struct.Struct("<QQ")
_BYTE = np.dtype(np.uint8)
_BLOCK_BYTES = 2**20
# A file that changed this recently could change again and keep its time stamps.
_SETTLED_SECONDS = 2

Append = Callable[[str, np.ndarray], None]
"""(an array's name, more of its items)"""


def cache_folder(given: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron_lite")
    chosen = given or os.environ.get("MEGATRON_LITE_CACHE") or default
    return local_path(os.path.expanduser(chosen), "--data-cache-path" if given else "MEGATRON_LITE_CACHE")


class Entry:
    """An open entry. A file that is cut short, or is something else, raises `ValueError`."""

    def __init__(self, path: Path) -> None:
        self._file = MappedFile(path)
        end = self._file.size - _FOOTER.size
        if end <= 0:
            raise ValueError(f"{path} is damaged")
        length, checksum = _FOOTER.unpack(self._file.read(_BYTE, end, _FOOTER.size).tobytes())
        text = self._file.read(_BYTE, end - length, length).tobytes() if length <= end else b""
        if xxhash.xxh3_64_intdigest(text) != checksum:
            raise ValueError(f"{path} is damaged")
        self.summary, self._arrays = json.loads(text)

    def view(self, name: str) -> np.ndarray:
        dtype, offset, count = self._arrays[name]
        return self._file.view(dtype, offset, count)

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """A copy of some items, which leaves no page resident."""
        dtype, offset, _ = self._arrays[name]
        return self._file.read(np.dtype(dtype), offset + start * np.dtype(dtype).itemsize, stop - start)


class Cache:
    """Any number of processes may share a folder. `warn` is told once if it cannot be written."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._is_writable = True

    def entry(self, kind: str, key: Any, build: Callable[[Append], Any]) -> Entry:
        """The entry for `key`, a JSON value. If there is none, `build` appends its arrays and returns its summary.

        With None for a key, nothing is looked up or kept.
        """
        path = self._folder / f"{kind}-{xxhash.xxh3_128_hexdigest(json.dumps(key).encode())}"
        if key is not None:
            if entry := _open(path):
                return entry
            if self._can_write():
                with taking_turns(path):
                    return _open(path) or _build(path, build)
        with tempfile.TemporaryDirectory() as folder:
            return _build(Path(folder, kind), build)

    def digest(self, path: str) -> str | None:
        """Of a file's content. A large file is read again only once it has changed. A pipe has no digest."""
        location = storage.locate(path)
        if isinstance(location, storage.Url):
            with _reading(path):
                version = remote.version(location)
            return self.entry("digest", [path, *version], lambda _: _digest(path)).summary
        if not os.path.isfile(path):
            return None
        with _reading(path), open(path, "rb") as file:  # NFS answers a stat by name from memory, for up to a minute.
            facts = os.fstat(file.fileno())
        if facts.st_size < _BLOCK_BYTES or time.time() - facts.st_ctime < _SETTLED_SECONDS:
            return _digest(path)
        key = [os.path.realpath(path), facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
        return self.entry("digest", key, lambda _: _digest(path)).summary

    def _can_write(self) -> bool:
        if self._is_writable:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._folder).close()
            except OSError as error:
                self._is_writable = False
                self._warn(
                    f"Cannot write to the cache {self._folder}: {error.strerror}. What it lacks is worked out again "
                    "at every start. Give a writable --data-cache-path."
                )
        return self._is_writable


def _digest(path: str) -> str:
    with _reading(path), storage.open_stream(storage.locate(path)) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check it and its permissions.") from error


def _open(path: Path) -> Entry | None:
    with suppress(DataError, ValueError):
        return Entry(path)
    return None


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Saves work, and no more: where a file system has no locks, several processes build the same entry."""
    lock = path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX)
            stack.callback(lock.unlink, missing_ok=True)
        yield


def _build(path: Path, build: Callable[[Append], Any]) -> Entry:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    # These files have no names, so a process that is killed while it fills them leaves nothing behind.
    spools: dict[str, tuple[np.dtype, IO[bytes]]] = {}
    try:
        with ExitStack() as stack:

            def append(name: str, items: np.ndarray) -> None:
                if name not in spools:
                    spools[name] = items.dtype, stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                spools[name][1].write(items.tobytes())

            summary = build(append)
            stack.callback(partial.unlink, missing_ok=True)
            with partial.open("xb") as file:
                _write(file, spools, summary)
            if entry := _open(path):  # On NFS, to replace a file would take it from those who have it open.
                return entry
            return Entry(partial.replace(path))
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache {path.parent}: {error.strerror}. Make room, or give another --data-cache-path."
        ) from error


def _write(file: IO[bytes], spools: dict[str, tuple[np.dtype, IO[bytes]]], summary: Any) -> None:
    arrays = {}
    for name, (dtype, spool) in spools.items():
        file.write(bytes(-file.tell() % dtype.itemsize))
        arrays[name] = dtype.str, file.tell(), spool.tell() // dtype.itemsize
        spool.seek(0)
        shutil.copyfileobj(spool, file, _BLOCK_BYTES)
        spool.close()
    text = json.dumps([summary, arrays]).encode()
    file.write(text + _FOOTER.pack(len(text), xxhash.xxh3_64_intdigest(text)))
    file.flush()
    os.fsync(file.fileno())
