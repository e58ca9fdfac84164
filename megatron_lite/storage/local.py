"""The store's operations on a file system. What is written is on the disk when a call returns."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from megatron_lite.storage.location import Location, SpecialFileError, Url


class Reader:
    """An open file. Threads may share it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read_into(self, offset: int, memory: memoryview) -> int:
        """Fill `memory` from byte `offset`. Returns the count of bytes, which is less only at the end of the file."""
        memory = memory.cast("B")
        filled = 0
        while filled < len(memory):
            count = os.preadv(self._descriptor, [memory[filled:]], offset + filled)
            if count == 0:
                break
            filled += count
        return filled


@contextmanager
def reading(file: Path) -> Iterator[Reader]:
    with _open_regular(file) as stream:
        yield Reader(stream.fileno())


def read(file: Path, start: int, count: int | None) -> bytes:
    with _open_regular(file) as stream:
        # Python allocates what is asked for, and a damaged index may ask for terabytes.
        available = os.fstat(stream.fileno()).st_size - start
        if available <= 0:
            return b""
        stream.seek(start)
        return stream.read(available if count is None else min(count, available))


def size(file: Path) -> int:
    return _regular(file.stat()).st_size


def put(file: Path, data: bytes, *, exclusive: bool, durable: bool) -> None:
    draft = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with _new_file(draft) as stream:
            stream.write(data)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        if exclusive:
            os.link(draft, file)  # Unlike a rename, it fails if the name is taken.
            draft.unlink()
        else:
            os.replace(draft, file)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        sync_folder(file.parent)


@contextmanager
def create(file: Path) -> Iterator[BinaryIO]:
    with _new_file(file) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def files(folder: Path) -> dict[str, int]:
    found = {}
    for name in sorted(names(folder)):
        path = folder / name
        if path.is_file():
            found[name] = path.stat().st_size
        elif path.is_dir() and not path.is_symlink():
            found |= {f"{name}/{below}": count for below, count in files(path).items()}
    return found


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def delete_tree(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def make_folder(folder: Location) -> list[Path]:
    """Create a folder and its parents durably. Returns those that were missing, innermost first. A store has none."""
    if isinstance(folder, Url):
        return []
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)
    return missing


def sync_folder(folder: Location) -> None:
    """Make the names in a folder durable. In a store they are already."""
    if isinstance(folder, Url):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _new_file(file: Path) -> Iterator[BinaryIO]:
    stream = file.open("x+b")
    try:
        yield stream
    except BaseException:
        # Closing flushes and fails again, which would hide the first error.
        with suppress(OSError):
            stream.close()
        raise
    stream.close()


@contextmanager
def _open_regular(file: Path) -> Iterator[BinaryIO]:
    def without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    try:
        with open(file, "rb", opener=without_waiting) as stream:
            _regular(os.fstat(stream.fileno()))
            yield stream
    except IsADirectoryError:
        raise SpecialFileError from None


def _regular(status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise SpecialFileError
    return status
