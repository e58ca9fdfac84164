"""The name of a file or folder: a `Path`, or a `Url` in an object store."""

from __future__ import annotations

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from megatron_lite.errors import ConfigError
from megatron_lite.paths import is_url, refuse_credentials

CHECK_THE_STORE = "Check the URL, the endpoint (AWS_ENDPOINT_URL) and the credentials."


class StoreError(OSError):
    """A failure for which Python has no more exact class, such as a store that does not answer."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.EIO, reason)

    def __reduce__(self) -> tuple[type[StoreError], tuple[str | None]]:
        return type(self), (self.strerror,)


class SpecialFileError(OSError):
    """A folder, a pipe or a device where a file should be. Reading one of the last two might never end."""

    def __init__(self, number: int = errno.EIO, reason: str = "it is not a regular file") -> None:
        super().__init__(number, reason)


@dataclass(frozen=True, order=True)
class Url:
    """A name in a store, which is joined and taken apart as a `Path` is.

    It is not `os.PathLike`, so that `open` and `Path` refuse it, where they would make a local folder named "s3:".

    Attributes:
        scheme: fsspec's name for the kind of store, such as "s3".
        parts: The bucket, and then each name on the way down.
    """

    scheme: str
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts)}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, relative: str) -> Url:
        return Url(self.scheme, self.parts + _split(relative))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> Url:
        """A bucket is its own parent, as the root folder is."""
        return Url(self.scheme, self.parts[:-1] or self.parts)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def expanduser(self) -> Url:
        return self


Location: TypeAlias = Path | Url
StrLocation: TypeAlias = str | os.PathLike[str] | Url


def locate(name: StrLocation) -> Location:
    """A `Url` for "s3://bucket/run", and a `Path` for a local name. It looks at neither."""
    if isinstance(name, Url):
        return name
    if not is_url(name):
        return Path(name)
    text = os.fspath(name)
    refuse_credentials(text)
    scheme, _, rest = text.partition(":")
    scheme = scheme.lower()
    if scheme == "file":
        return Path(re.sub(r"^//(localhost)?(?=/)", "", rest))
    if scheme in ("http", "https"):
        raise ConfigError(f"{text} is a web address. Download it, or give a store's own URL, such as s3://BUCKET/NAME.")
    parts = _split(rest)
    if not parts or ".." in parts:
        raise ConfigError(f"{text} is no name in a store. Write it as {scheme}://BUCKET/NAME, without '..'.")
    return Url(scheme, parts)


def _split(text: str) -> tuple[str, ...]:
    return tuple(part for part in text.split("/") if part not in ("", "."))
