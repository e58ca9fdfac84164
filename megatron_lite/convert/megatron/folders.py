"""The folders and files of a Megatron-LM checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from megatron_lite.errors import CheckpointError

TRACKER_FILE = "latest_checkpointed_iteration.txt"
RELEASE = "release"
INDEX_FILE = ".metadata"
COMMON_FILE = "common.pt"
BACKENDS_FILE = "metadata.json"
TOKENIZER_FOLDER = "tokenizer"


def _is_iteration(folder: Path) -> bool:
    return os.path.isfile(folder / INDEX_FILE) or any(folder.glob("mp_rank_*")) or any(folder.glob("*.distcp"))


def _iterations(root: Path) -> list[Path]:
    return [folder for folder in [root / RELEASE, *sorted(root.glob("iter_*"))] if _is_iteration(folder)]


def is_megatron_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether `path` looks like Megatron-LM's --save folder, or like one iteration inside it."""
    return os.path.isdir(path) and (_is_iteration(Path(path)) or bool(_iterations(Path(path))))


def find_iteration(path: Path) -> Path:
    """`path` itself, or the iteration that its tracker names: a later one may be unfinished."""
    folder = path if _is_iteration(path) else _tracked(path)
    if not _is_iteration(folder):
        raise CheckpointError(
            f"{path / TRACKER_FILE} names {folder.name}, which holds no torch or torch_dist checkpoint. "
            "Give the path of an iter_* folder that does."
        )
    if any(folder.glob("*.distcp")) and not os.path.exists(folder / INDEX_FILE):
        raise CheckpointError(
            f"{folder} lacks {INDEX_FILE}: its save did not finish, or a copy left out this hidden file. "
            "Copy it too, or import an earlier iter_* folder."
        )
    return folder


def _tracked(root: Path) -> Path:
    tracker = root / TRACKER_FILE
    try:
        if not tracker.is_file():
            if len(found := _iterations(root)) == 1:
                return found[0]
            raise CheckpointError(f"{root} has no {TRACKER_FILE} to choose an iteration. Give one iter_* folder.")
        with open(tracker, "rb") as file:
            text = file.read(64).decode("ascii", "replace").strip()
    except OSError as error:
        raise CheckpointError(f"Cannot read {tracker}: {error.strerror}. Check its permissions.") from None
    if text != RELEASE and not text.isdecimal():
        raise CheckpointError(f"{tracker} holds {text!r}, not an iteration or 'release'. Give one iter_* folder.")
    return root / (RELEASE if text == RELEASE else f"iter_{int(text):07d}")
