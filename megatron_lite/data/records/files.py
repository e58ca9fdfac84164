"""From files, folders and globs to a list of files, in an order that no file system changes."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePath

from megatron_lite import storage
from megatron_lite.errors import DataError
from megatron_lite.paths import is_url

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text", ".md")
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# These come with a downloaded dataset, and describe it.
_NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict")


def format_suffix(path: str) -> str:
    """The extension under any compression's: ".jsonl" for "part.jsonl.gz"."""
    name = PurePath(path.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSION_SUFFIXES else name).suffix


def find_files(
    patterns: Sequence[str], flag: str, *, text: bool = True, notify: Callable[[str], None] | None = None
) -> list[str]:
    """Each file once, in the order of `patterns` and then by name. `text` is whether folders give plain text."""
    suffixes = (*JSON_SUFFIXES, ".parquet", *(TEXT_SUFFIXES if text else ()))
    files: dict[str, str] = {}
    left_out: list[str] = []
    repeated: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        found: list[str] = []
        for path, is_named in _expand(pattern, flag):
            is_data = format_suffix(path) in suffixes and PurePath(path).stem.lower() not in _NOT_DATA
            (found if is_named or is_data else left_out).append(path)
        if not found:
            raise DataError(
                f"{flag}: {pattern} holds no data files ({', '.join(suffixes)}, compressed or not). To read "
                "files with other names, give them one by one or as a glob."
            )
        for path in found:
            if (identity := os.path.realpath(path)) in files:
                repeated.append(path)
            files.setdefault(identity, path)
    left_out = [path for path in left_out if os.path.realpath(path) not in files]
    if notify and left_out:
        notify(f"{flag}: left out {len(left_out):,} file(s) that do not look like data, such as {left_out[0]}.")
    if notify and repeated:
        notify(f"{flag}: a file that is given twice is read once, such as {repeated[0]}.")
    return list(files.values())


def total_size(files: Sequence[str]) -> int:
    """In bytes, for a progress bar. A pipe has none, and a file that cannot be read is left for its reader to name."""
    total = 0
    for path in files:
        with suppress(OSError):
            total += storage.size(storage.locate(path))
    return total


def _expand(pattern: str, flag: str) -> list[tuple[str, bool]]:
    """Each file, and whether the pattern names it, or only a folder above it."""
    if not pattern.strip():
        raise DataError(f"{flag} has an empty entry. Is a shell variable in it unset?")
    location = storage.locate(pattern)
    found: list[tuple[str, bool]] = []
    if isinstance(location, storage.Url):
        try:
            found = _in_store(location)
        except OSError as error:
            raise DataError(f"{flag}: cannot list {location}: {error.strerror}. {storage.CHECK_THE_STORE}") from error
        is_matched = bool(found)
    else:
        path = os.path.expanduser(location if is_url(pattern) else pattern)
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        for match in matches:
            found += [(below, False) for below in _walk(match, flag)] if os.path.isdir(match) else [(match, True)]
        is_matched = bool(matches)
    if not is_matched:
        raise DataError(f"{flag}: no file or folder matches {pattern}. Check the path.")
    return found


def _in_store(pattern: storage.Url) -> list[tuple[str, bool]]:
    """From one listing, and in the order that the same files have on a disk."""
    if storage.exists(pattern):
        return [(str(pattern), True)]
    root = pattern
    while glob.has_magic(str(root)) and root != root.parent:
        root = root.parent
    globs = pattern.parts[len(root.parts) :]
    found = []
    for name in storage.files(root):
        parts = name.split("/")
        depth = next((n for n in range(len(parts) + 1) if _fits(parts[:n], globs)), None)
        if depth is not None and not any(part.startswith(".") for part in parts):
            found.append(("/".join(parts[:depth]), parts[depth:], str(root / name)))
    return [(url, not below) for _, below, url in sorted(found)]


def _fits(parts: Sequence[str], globs: Sequence[str]) -> bool:
    if not globs:
        return not parts
    if globs[0] == "**":
        return any(_fits(parts[skipped:], globs[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], globs[0]) and _fits(parts[1:], globs[1:])


def _walk(folder: str, flag: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    if (identity := os.path.realpath(folder)) in parents:  # A link back to a folder above.
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise DataError(f"{flag}: cannot list {folder}: {error.strerror}. Check its permissions.") from error
    for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
        if os.path.isdir(path):
            yield from _walk(path, flag, (*parents, identity))
        else:
            yield path
