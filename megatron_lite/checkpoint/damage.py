"""Reads of a checkpoint's files, whose failures name the file and tell damage from a store that is out of reach."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from megatron_lite import storage
from megatron_lite.checkpoint.chunks import checksum
from megatron_lite.checkpoint.folders import what_to_check
from megatron_lite.checkpoint.manifest import FormatError, NewerFormatError
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import Location


class DamagedCheckpointError(CheckpointError):
    """A checkpoint whose files are missing, truncated or altered. An older one may still be whole."""

    finding = ""
    """The message without its way out, for a caller that takes one itself."""

    @classmethod
    def at(cls, path: Location, cause: object) -> DamagedCheckpointError:
        return cls.of(f"{path} is damaged: {cause}")

    @classmethod
    def of(cls, finding: str) -> DamagedCheckpointError:
        error = cls(f"{finding}. Restore it from a copy, or load an earlier iter_* folder.")
        error.finding = finding
        return error


@contextlib.contextmanager
def blaming(path: Location) -> Iterator[None]:
    """An error of the store itself is no damage: to fall back then would throw away a good checkpoint."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError.at(path, "the file is missing") from None
    except NewerFormatError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Upgrade megatron-lite.") from None
    except FormatError as error:
        raise DamagedCheckpointError.at(path, error) from None
    except storage.SpecialFileError as error:
        raise DamagedCheckpointError.at(path, error.strerror) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}. {what_to_check(path)}.") from error


def size_of(path: Location) -> int:
    with blaming(path):
        return storage.size(path)


def check_size(path: Location, expected: int) -> None:
    if (size := size_of(path)) != expected:
        change = "was truncated" if size < expected else "has grown"
        raise DamagedCheckpointError.at(path, f"it {change} from {expected:,} to {size:,} bytes")


def read_checked(path: Location, start: int, size: int, expected: str, what: str, files: storage.ReadAhead) -> bytes:
    """A range whose checksum is `expected`. `what` names it in an error."""
    with blaming(path):
        data = files.read(path, start, size) if size else b""
        if len(data) != size:
            raise FormatError(f"it is truncated before the end of {what}")
        if checksum(data) != expected:
            raise FormatError(f"{what} fails its checksum")
    return data
