"""The store's operations on an object store. The client library retries, and cuts large uploads into parts."""

from __future__ import annotations

import errno
import glob
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from megatron_lite.storage.client import PastTheEndError, calling
from megatron_lite.storage.location import Url

# Each client has its own names for them.
_VERSION_KEYS = ("ETag", "LastModified", "etag", "generation", "last_modified", "mtime", "created")
_PART_BYTES = 50 << 20
_MOST_PARTS = 10_000  # Of one upload to S3.


class Reader(io.RawIOBase):
    """Each read is one request for a range, unless `fetch(file, start, size)` has a better way."""

    def __init__(self, file: Url, fetch: Callable[[Url, int, int], bytes] | None = None) -> None:
        self._file = file
        self._fetch = fetch or read
        self._position = 0

    def read_into(self, offset: int, memory: memoryview) -> int:
        """Fill `memory` from byte `offset`. Returns the count of bytes, which is less only at the end of the file."""
        data = self._fetch(self._file, offset, memory.nbytes)
        if data:
            memory.cast("B")[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.read_into(self._position, memoryview(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        data = read(self._file, self._position, None)  # The base class would ask for 8 KiB at a time.
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += size(self._file)
        self._position = offset
        return offset


class Upload(io.RawIOBase):
    """A file that is being written from its start to its end."""

    def __init__(self, file: Url, expected_bytes: int) -> None:
        self._file = file
        self._written = 0
        part_bytes = math.ceil(expected_bytes / _MOST_PARTS)
        with calling(file) as client:
            self._stream = client.open(str(file), "wb", block_size=part_bytes if part_bytes > _PART_BYTES else None)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with calling(self._file):
            count = self._stream.write(data)
        self._written += count
        return count

    def tell(self) -> int:
        return self._written

    def commit(self) -> None:
        with calling(self._file):
            self._stream.close()

    def discard(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        with suppress(OSError), calling(self._file) as client:
            if isinstance(self._stream, AbstractBufferedFile):
                # Closing would publish the part that was written, and the garbage collector closes what is open.
                self._stream.closed = True
                self._stream.discard()
            else:
                client.rm_file(str(self._file))


def read(file: Url, start: int, count: int | None) -> bytes:
    if count == 0:
        return b""
    try:
        with calling(file) as client:
            return client.cat_file(str(file), start=start, end=None if count is None else start + count)
    except PastTheEndError:
        return b""


def details(name: Url) -> dict[str, Any]:
    """fsspec's record of a file or folder, with at least "type" and "size"."""
    with calling(name) as client:
        return client.info(str(name))


def kind(name: Url) -> str | None:
    """Either "file" or "directory", or None if nothing has this name."""
    if len(name.parts) == 1:
        names(name)  # Asked about by itself, a missing bucket looks like a missing file.
        return "directory"
    try:
        return details(name)["type"]
    except FileNotFoundError:
        return None


def size(file: Url) -> int:
    return version(file)[0]


def version(file: Url) -> tuple[int, str]:
    """Its size, and a text that changes whenever it is written again."""
    found = details(file)
    if found["type"] != "file":
        raise FileNotFoundError(errno.ENOENT, "no such file", str(file))
    return _version_in(found)


def modified(file: Url) -> datetime:
    """By the store's own clock."""
    with calling(file) as client:
        return client.modified(str(file))


def put(file: Url, data: bytes, *, exclusive: bool) -> None:
    with calling(file) as client:
        client.pipe_file(str(file), bytes(data), mode="create" if exclusive else "overwrite")


@contextmanager
def create(file: Url, *, expected_bytes: int = 0) -> Iterator[Upload]:
    """A file above 500 GB must be announced by `expected_bytes`, so that it goes in larger parts."""
    upload = Upload(file, expected_bytes)
    try:
        yield upload
        upload.commit()
    except BaseException:
        upload.discard()
        raise


def upload(source: Path, target: Url) -> None:
    with calling(target) as client:
        client.put_file(str(source), str(target))


def copy(source: Url, target: Url) -> None:
    with calling(target) as client:
        client.cp_file(str(source), str(target))


def names(folder: Url) -> list[str]:
    try:
        with calling(folder) as client:
            listed = client.ls(str(folder), detail=False)
            prefix = client._strip_protocol(str(folder)) + "/"
    except FileNotFoundError:
        return []
    # A console's "new folder" is an empty object with the folder's own name.
    return sorted({name.removeprefix(prefix).rstrip("/") for name in listed if name.startswith(prefix)} - {""})


def files(folder: Url) -> dict[str, int]:
    return {name: count for name, (count, _) in versions(folder).items()}


def versions(folder: Url) -> dict[str, tuple[int, str]]:
    """The `version` of every file at any depth."""
    with calling(folder) as client:
        listed = client.find(str(folder), detail=True)
        prefix = client._strip_protocol(str(folder)) + "/"
    below = {name.removeprefix(prefix): found for name, found in listed.items() if name.startswith(prefix)}
    # A store allows names such as "a/../b" and "a/", which no path can stand for.
    return {name: _version_in(below[name]) for name in sorted(below) if not {"", ".", ".."} & set(name.split("/"))}


def delete(urls: Sequence[Url]) -> None:
    # A batch takes its names for globs, and does not report those that it may not delete.
    batch = [url for url in urls[1:] if not glob.has_magic(str(url))]
    singles = [*urls[:1], *(url for url in urls[1:] if glob.has_magic(str(url)))]
    _delete_each(singles)
    if batch:
        try:
            with calling(batch[0]) as client:
                client.rm([str(url) for url in batch])
        except FileNotFoundError:  # Some clients stop at the first that is absent.
            _delete_each(batch)


def abort_uploads(folder: Url, pattern: re.Pattern[str]) -> None:
    """Drop the parts of killed uploads whose names in `folder` match `pattern`. S3 hides them, and bills them."""
    bucket = folder.parts[0]
    prefix = "/".join((*folder.parts[1:], ""))
    with calling(folder) as client:
        if not hasattr(client, "abort_mpu"):
            return
        aborted: set[str] = set()
        while True:  # A reply lists at most 1,000.
            reply = client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            left = [found for found in reply.get("Uploads", []) if found["UploadId"] not in aborted]
            if not left:
                return
            for found in left:
                aborted.add(found["UploadId"])
                if found["Key"].startswith(prefix) and pattern.match(found["Key"].removeprefix(prefix)):
                    client.abort_mpu(bucket, found["Key"], found["UploadId"])


def _version_in(found: dict[str, Any]) -> tuple[int, str]:
    return found["size"], " ".join(str(found[key]) for key in _VERSION_KEYS if key in found)


def _delete_each(urls: Sequence[Url]) -> None:
    for url in urls:
        with suppress(FileNotFoundError), calling(url) as client:
            client.rm_file(str(url))
