"""Ranged read, put, list and delete, for either kind of location. All are safe in threads."""

from __future__ import annotations

import io
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from megatron_lite.storage import local, remote
from megatron_lite.storage.location import Location, Url

# Large enough that a request's delay is a small share of its time.
_REQUEST_BYTES = 16 << 20
_COPIES_AT_ONCE = 8


def read(file: Location, start: int = 0, size: int | None = None) -> bytes:
    """`size` bytes from byte `start`, or as many as the file has. By default all of them."""
    if isinstance(file, Url):
        return remote.read(file, start, size)
    return local.read(file, start, size)


def reading(file: Location) -> AbstractContextManager[local.Reader | remote.Reader]:
    """For several ranges of one file, each with `read_into(offset, memory)`."""
    if isinstance(file, Url):
        return remote.Reader(file)
    return local.reading(file)


def open_stream(file: Location, *, request_bytes: int = _REQUEST_BYTES) -> io.BufferedReader:
    """As `open(file, "rb")`. From a store it reads ahead by `request_bytes`."""
    if isinstance(file, Url):
        return io.BufferedReader(remote.Reader(file), request_bytes)
    return file.open("rb")


def size(file: Location) -> int:
    if isinstance(file, Url):
        return remote.size(file)
    return local.size(file)


def exists(file: Location) -> bool:
    """Whether there is a file of this name. A folder is none."""
    if isinstance(file, Url):
        return remote.kind(file) == "file"
    return os.path.isfile(file)


def is_folder(folder: Location) -> bool:
    """In a store, a folder is there for as long as some file is below it."""
    if isinstance(folder, Url):
        return remote.kind(folder) == "directory"
    return os.path.isdir(folder)


def put(file: Location, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
    """Write a file so that it is whole or absent. After an error in a store, it may be either.

    Args:
        exclusive: Raise `FileExistsError` in place of replacing a file.
        durable: Wait until a local file and its name are on the disk.
    """
    if isinstance(file, Url):
        remote.put(file, data, exclusive=exclusive)
    else:
        local.put(file, data, exclusive=exclusive, durable=durable)


@contextmanager
def create(file: Location, *, seekable: bool = False) -> Iterator[BinaryIO]:
    """A new file of any size, which is durable when the block ends well. In a store it appears only then.

    Args:
        seekable: Allow seeking and reading in a store too, by filling a local temporary file first.
    """
    if not isinstance(file, Url):
        with local.create(file) as stream:
            yield stream
    elif not seekable:
        with remote.create(file) as upload:
            yield cast(BinaryIO, upload)
    else:
        with tempfile.TemporaryFile() as draft:
            yield draft
            written = draft.seek(0, os.SEEK_END)
            draft.seek(0)
            with remote.create(file, expected_bytes=written) as upload:
                shutil.copyfileobj(draft, upload, _REQUEST_BYTES)


def names(folder: Location) -> list[str]:
    """As `os.listdir`, but a folder that is absent has none."""
    if isinstance(folder, Url):
        return remote.names(folder)
    return local.names(folder)


def files(folder: Location) -> dict[str, int]:
    """The size of every file at any depth, by its name relative to `folder`."""
    if isinstance(folder, Url):
        return remote.files(folder)
    return local.files(folder)


def delete(*doomed: Location) -> None:
    """Delete files, the first before the others. One that is absent is no error."""
    local.delete(file for file in doomed if isinstance(file, Path))
    remote.delete([file for file in doomed if isinstance(file, Url)])


def delete_tree(folder: Location) -> None:
    """Delete a folder and all in it, in no given order."""
    if isinstance(folder, Url):
        remote.delete([folder / name for name in remote.files(folder)])
    else:
        local.delete_tree(folder)


def copy(source: Location, target: Location) -> None:
    """Copy a file to a new name. Within one store, the bytes do not pass through this machine."""
    if isinstance(target, Url) and isinstance(source, Path):
        remote.upload(source, target)
    elif isinstance(target, Url) and isinstance(source, Url) and source.scheme == target.scheme:
        remote.copy(source, target)
    else:
        local.make_folder(target.parent)
        with open_stream(source) as original, create(target) as duplicate:
            shutil.copyfileobj(original, duplicate, _REQUEST_BYTES)


def copy_tree(source: Location, target: Location, *, last: tuple[str, ...] = ()) -> None:
    """Copy every file below a folder. Those with a name in `last` arrive after all the others."""
    found = files(source)
    early = [name for name in found if name.rpartition("/")[2] not in last]
    late = [name for name in found if name.rpartition("/")[2] in last]
    copy_files(source, target, early)
    copy_files(source, target, late)


def copy_files(source: Location, target: Location, chosen: Iterable[str]) -> None:
    """Copy the files of these relative names, several at once."""
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(lambda name: copy(source / name, target / name), chosen))


def check_writable(folder: Location) -> None:
    """Create a folder, and prove that a file can be written there and deleted."""
    if isinstance(folder, Url):
        probe = folder / f".{secrets.token_hex(8)}.probe"
        remote.names(folder)  # Some servers make a missing bucket at the first write, and that would hide a typo.
        remote.put(probe, b"probe", exclusive=False)
        remote.delete([probe])
        return
    local.make_folder(folder)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as stream:
        stream.write(bytes(4096))
        os.fsync(stream.fileno())


def is_probe(name: str) -> bool:
    """Whether `check_writable` made this file. A kill can leave one in a store."""
    return bool(re.fullmatch(r"\.[0-9a-f]{16}\.probe", name))
