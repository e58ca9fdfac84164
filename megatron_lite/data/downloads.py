"""Local copies of what only a library can read: a Hugging Face or Megatron-LM folder in a store, or a tokenizer."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from pathlib import Path

import psutil
import xxhash

from megatron_lite import storage
from megatron_lite.data.cache import cache_folder, taking_turns
from megatron_lite.display import format_bytes
from megatron_lite.errors import DataError
from megatron_lite.notices import notify
from megatron_lite.storage import StrLocation, Url, remote


def local_copy(name: StrLocation, *, without: tuple[str, ...] = ()) -> Path:
    """A local path as it is. A URL's file or folder is downloaded to the cache, once for each machine and content.

    Args:
        without: Files in the folder that end so are left out.
    """
    source = storage.locate(name)
    if not isinstance(source, Url):
        return source.expanduser()
    try:
        if storage.exists(source):
            return _download(source.parent, {source.name: remote.version(source)}) / source.name
        versions = {file: version for file, version in remote.versions(source).items() if not file.endswith(without)}
        if not versions:
            raise DataError(f"{source} does not exist. Check the URL.")
        return _download(source, versions)
    except OSError as error:
        raise DataError(f"Cannot download {source}: {error.strerror}. {storage.CHECK_THE_STORE}") from error


def _download(source: Url, versions: dict[str, tuple[int, str]]) -> Path:
    digest = xxhash.xxh3_128_hexdigest(json.dumps([str(source), versions]).encode())
    target = cache_folder() / "downloads" / digest
    target.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(target):
        if target.is_dir():
            return target
        _clear_killed_drafts(target)
        needed = sum(size for size, _ in versions.values())
        usage = shutil.disk_usage(target.parent)
        if usage.total and usage.free < needed:
            raise DataError(
                f"{source} takes {format_bytes(needed)}, but {target.parent} has {format_bytes(usage.free)} free. "
                "Set MEGATRON_LITE_CACHE to a folder with room."
            )
        notify(f"Downloading {format_bytes(needed)} from {source} to {target}.")
        # Nodes that share this folder may not share its locks, so each download has a draft of its own.
        draft = target.with_name(f".{digest}.{os.uname().nodename}.{os.getpid()}.{secrets.token_hex(4)}.partial")
        try:
            storage.copy_files(source, draft, versions)
            draft.rename(target)
        except OSError:
            if not target.is_dir():  # Or another was faster.
                raise
        finally:
            # Once the target is there, no draft can take its place. So those of other machines can go too.
            for leftover in list(target.parent.glob(f".{digest}.*.partial")) if target.is_dir() else [draft]:
                shutil.rmtree(leftover, ignore_errors=True)
    return target


def _clear_killed_drafts(target: Path) -> None:
    """Only on this machine can we tell whose process has ended."""
    for draft in list(target.parent.glob(f".{target.name}.*.partial")):
        owner = re.fullmatch(r"\.\w+\.(.*)\.([0-9]{1,9})\.\w+\.partial", draft.name)
        if owner and owner[1] == os.uname().nodename and not psutil.pid_exists(int(owner[2])):
            shutil.rmtree(draft, ignore_errors=True)
