"""The folders under a `--save` root: their names, which are checkpoints, and how one is swapped in."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import TypeAlias

from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.errors import CheckpointError

StrPath: TypeAlias = str | os.PathLike[str]

_REPLACED = ".replaced"
_COMMITTED = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,})(\.replaced)?")
_TEMPORARY = re.compile(r"\.iter_[0-9]{7,}\.[0-9a-f]+\.tmp")


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def tensor_file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"


def temporary_folder(final: Path, token: str | None = None) -> Path:
    """A name that is never taken for a checkpoint. Without a token it is a new one."""
    return final.with_name(f".{final.name}.{token or secrets.token_hex(8)}.tmp")


def list_checkpoints(root: StrPath) -> dict[int, Path]:
    """The committed checkpoints in a `--save` folder by iteration, oldest first."""
    found: dict[int, Path] = {}
    for iteration, folder in _iteration_folders(Path(root)):
        # A folder sorts before its ".replaced" twin, which therefore counts only in its absence.
        if MANIFEST in _names_in(folder):
            found.setdefault(iteration, folder)
    return found


def list_incomplete(root: StrPath) -> dict[int, Path]:
    """By iteration, the folders that have tensor files but have lost their manifest. No save leaves such a one."""
    folders = _iteration_folders(Path(root))
    return {n: folder for n, folder in folders if _has_tensor_files(folder) and MANIFEST not in _names_in(folder)}


def find_checkpoint(path: StrPath) -> Path | None:
    """The newest committed checkpoint in a `--save` folder, or `path` if it is a checkpoint itself."""
    path = Path(path)
    if _TEMPORARY.fullmatch(os.path.basename(os.path.realpath(path))):
        return None
    for _, folder in sorted(_iteration_folders(path), key=lambda found: -found[0]):
        if MANIFEST in _names_in(folder):
            return folder
        if _has_tensor_files(folder):
            warnings.warn(f"Passing over {folder}: it has no {MANIFEST}. Was a copy cut short?", stacklevel=2)
    candidates = [path, _replaced(path)] if _COMMITTED.fullmatch(path.name) else [path]
    return next((folder for folder in candidates if MANIFEST in _names_in(folder)), None)


def explain_absence(path: Path) -> str:
    """Why `find_checkpoint` found nothing, and what to do."""
    wanted = "Give a folder that --save wrote, or one iter_* folder inside it."
    if not os.path.isdir(path):
        return f"{path} {'is not a folder' if os.path.exists(path) else 'does not exist'}. {wanted}"
    if _TEMPORARY.fullmatch(path.resolve().name):
        return f"{path} belongs to a save that did not finish. {wanted}"
    folders = [path, *(folder for _, folder in _iteration_folders(path)[-1:])]
    names = {name for folder in folders for name in _names_in(folder)}
    convert = f"Convert it first: megatron-lite import {path} DEST"
    if "latest_checkpointed_iteration.txt" in names or any(
        name.startswith("mp_rank_") or name.endswith(".distcp") for name in names
    ):
        return f"{path} looks like a Megatron-LM checkpoint. {convert}"
    if "quantization_report.json" in names:
        return f"{path} is a quantised folder, for transformers and vLLM. Give the checkpoint that it was made from."
    if "config.json" in names:
        return f"{path} looks like a Hugging Face model. {convert}"
    if incomplete := next(filter(_has_tensor_files, folders), None):
        return f"{incomplete} has tensor files but no {MANIFEST}. If it is a copy, copy it again."
    return f"{path} holds no checkpoint. {wanted}"


def check_writable(root: StrPath) -> None:
    """Create `root` and prove that a save can write there, so that a run fails at its start instead."""
    root = Path(root)
    try:
        make_folder(root)
        with tempfile.TemporaryFile(dir=root, buffering=0) as probe:
            probe.write(bytes(4096))
            os.fsync(probe.fileno())
    except OSError as error:
        raise write_error(root, error) from error
    for _, folder in _iteration_folders(root):
        check_replaceable(folder)


def check_replaceable(folder: Path) -> None:
    """Megatron-LM names its folders as we do, and a save must not delete one of those."""
    names = _names_in(folder)
    empty = not names and (os.path.isdir(folder) or not os.path.lexists(folder))
    if not (empty or MANIFEST in names or _has_tensor_files(folder)):
        raise CheckpointError(
            f"{folder} is not a megatron-lite checkpoint, and a save must not replace it. "
            f"Move it away, or save to another folder."
        )


def write_error(path: Path, error: OSError) -> CheckpointError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    way_out = "Free some space" if full else "Check the path and its permissions"
    where = "" if error.filename in (None, str(path)) else f" ({error.filename})"
    cause = error.strerror or error
    return CheckpointError(f"Cannot write {path}: {cause}{where}. {way_out}, or save elsewhere.")


def make_folder(path: Path) -> list[Path]:
    """Create a folder and its parents durably. Returns those that were missing, innermost first."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync_folder(folder.parent)
    return missing


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def clear_leftovers(final: Path) -> None:
    """Tidy up after a save of this iteration, whether it ended or was killed."""
    replaced = _replaced(final)
    if os.path.lexists(replaced):
        if MANIFEST in _names_in(final):
            # Renamed first, since a half-deleted folder must not have a checkpoint's name.
            os.rename(replaced, temporary_folder(final))
        else:
            if os.path.lexists(final):
                os.rename(final, temporary_folder(final))
            os.rename(replaced, final)
    for name in _names_in(final.parent):
        if name.startswith(f".{final.name}.") and _TEMPORARY.fullmatch(name):
            if (leftover := final.with_name(name)).is_symlink():
                leftover.unlink()
            else:
                shutil.rmtree(leftover, ignore_errors=True)


def clear_all_leftovers(root: Path) -> None:
    """Tidy up after every save or deletion that was killed. The caller must hold the folder's lock."""
    names = [name for name in _names_in(root) if _TEMPORARY.fullmatch(name) or name.endswith(_REPLACED)]
    try:
        for final in {match[0] for name in names if (match := re.match(r"iter_[0-9]+", name.lstrip(".")))}:
            clear_leftovers(root / final)
    except OSError as error:
        raise write_error(root, error) from error


def surplus_checkpoints(root: Path, keep: int, *, retain_interval: int | None = None) -> list[Path]:
    """The committed checkpoints before the newest `keep`, but for those at a multiple of `retain_interval`."""
    older = list(list_checkpoints(root).items())[:-keep]
    return [folder for iteration, folder in older if not retain_interval or iteration % retain_interval]


def prune_checkpoints(root: Path, keep: int, *, retain_interval: int | None = None) -> None:
    """Delete the `surplus_checkpoints`."""
    for folder in surplus_checkpoints(root, keep, retain_interval=retain_interval):
        # Renamed first, since a half-deleted folder must not have a checkpoint's name.
        os.rename(folder, temporary_folder(folder.with_suffix("")))
        clear_leftovers(folder.with_suffix(""))


def publish(temporary: Path, final: Path) -> None:
    """Rename a finished folder into place, or on an error put back what was there.

    No portable call swaps two folders, so an older one steps aside under a name that
    `find_checkpoint` accepts for as long as the final name is free.
    """
    with contextlib.ExitStack() as undo:
        if os.path.lexists(final):
            check_replaceable(final)
            os.rename(final, _replaced(final))
            undo.callback(os.rename, _replaced(final), final)
        os.rename(temporary, final)
        undo.callback(os.rename, final, temporary)
        sync_folder(final.parent)
        undo.pop_all()
    # The checkpoint is committed, whatever becomes of the older one.
    with contextlib.suppress(OSError, CheckpointError):
        clear_leftovers(final)


def _replaced(final: Path) -> Path:
    return final.with_name(final.name + _REPLACED)


def _has_tensor_files(folder: Path) -> bool:
    return any(re.fullmatch(r"rank_[0-9]+\.safetensors", name) for name in _names_in(folder))


def _iteration_folders(root: Path) -> list[tuple[int, Path]]:
    matches = filter(None, map(_COMMITTED.fullmatch, _names_in(root)))
    return sorted((int(match[1]), root / match[0]) for match in matches)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        # To call an unreadable folder empty would restart a run from scratch.
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error
