"""Local copies of what only a library can read: a Hugging Face or Megatron-LM folder in a store, or a tokenizer."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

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
        draft = target.with_name(f".{digest}.partial")
        storage.delete_tree(draft)
        needed = sum(size for size, _ in versions.values())
        usage = shutil.disk_usage(target.parent)
        if usage.total and usage.free < needed:
            raise DataError(
                f"{source} takes {format_bytes(needed)}, but {target.parent} has {format_bytes(usage.free)} free. "
                "Set MEGATRON_LITE_CACHE to a folder with room."
            )
        notify(f"Downloading {format_bytes(needed)} from {source} to {target}.")
        storage.copy_files(source, draft, versions)
        draft.rename(target)
    return target
