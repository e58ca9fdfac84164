"""The folders under a `--save` root: their names, which are checkpoints, and how one is swapped in or deleted.

Whatever changes a checkpoint first makes a `temporary_folder`, which tells the next job what a kill has left undone.
On a file system the files lie in it, and are renamed. An object store has no rename. There a save writes to
`iter_N/data_TOKEN/`, the manifest's arrival commits it, and the temporary folder is only a marker.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias, TypeVar

from megatron_lite import storage
from megatron_lite.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import Location, StrLocation, Url
from megatron_lite.storage import make_folder as make_folder
from megatron_lite.storage import sync_folder as sync_folder

StrPath: TypeAlias = str | os.PathLike[str]
Place = TypeVar("Place", Path, Url, Location)
Item = TypeVar("Item")
Result = TypeVar("Result")

# In a store, the file in a temporary folder that says what it marks.
SAVING = "saving"
_DELETING = "deleting"
# Below a root in a store, the start of every name that a save uploads in parts.
IN_DATA_FOLDER = re.compile(r"iter_[0-9]{7,}/data_[0-9a-f]{16}/")

_REPLACED = ".replaced"
_COMMITTED = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,})(\.replaced)?")
_TEMPORARY = re.compile(r"\.iter_[0-9]{7,}\.[0-9a-f]+\.tmp")
_TENSOR_DATA = re.compile(r"rank_[0-9]+\.safetensors|data_[0-9a-f]{16}")
_REQUESTS_AT_ONCE = 16


def iteration_folder(root: Place, iteration: int) -> Place:
    return root / f"iter_{iteration:07d}"


def tensor_file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"


def data_folder_name(token: str) -> str:
    return f"data_{token}"


def temporary_folder(final: Place, token: str | None = None) -> Place:
    """A name that is never taken for a checkpoint. Without a token it is a new one."""
    return final.with_name(f".{final.name}.{token or secrets.token_hex(8)}.tmp")


def side_by_side(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, for many small requests, whose time is mostly the store's delay."""
    if len(items) <= 4:
        return [request(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


def list_checkpoints(root: StrLocation) -> dict[int, Location]:
    """The committed checkpoints in a `--save` folder by iteration, oldest first."""
    folders = _iteration_folders(storage.locate(root))
    are_committed = side_by_side(has_manifest, [folder for _, folder in folders])
    found: dict[int, Location] = {}
    for (iteration, folder), is_committed in zip(folders, are_committed, strict=True):
        # A folder sorts before its ".replaced" twin, which therefore counts only in its absence.
        if is_committed:
            found.setdefault(iteration, folder)
    return found


def list_incomplete(root: StrLocation) -> dict[int, Location]:
    """By iteration, the folders that have tensor files but have lost their manifest. No save leaves such a one."""
    folders = _iteration_folders(storage.locate(root))
    return {iteration: folder for iteration, folder in folders if not has_manifest(folder) and _is_incomplete(folder)}


def find_checkpoint(path: StrLocation) -> Location | None:
    """The newest committed checkpoint in a `--save` folder, or `path` if it is a checkpoint itself."""
    path = storage.locate(path)
    if _is_temporary(path):
        return None
    for _, folder in sorted(_iteration_folders(path), key=lambda found: -found[0]):
        if has_manifest(folder):
            return folder
        if _is_incomplete(folder):
            warnings.warn(f"Passing over {folder}: it has no {MANIFEST}. Was a copy cut short?", stacklevel=2)
    candidates = [path, _replaced(path)] if _COMMITTED.fullmatch(path.name) else [path]
    return next(filter(has_manifest, candidates), None)


def is_committed_iteration(folder: Location) -> bool:
    """Unlike `find_checkpoint`, this does not list a folder that may hold a file for every rank."""
    return bool(_COMMITTED.fullmatch(folder.name)) and not _is_temporary(folder) and has_manifest(folder)


def has_manifest(folder: Location) -> bool:
    """One that is no regular file counts, so that opening reports it."""
    with _reading(folder):
        try:
            storage.size(folder / MANIFEST)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except storage.SpecialFileError:
            pass
    return True


def explain_absence(path: Location) -> str:
    """Why `find_checkpoint` found nothing, and what to do."""
    wanted = "Give a folder that --save wrote, or one iter_* folder inside it."
    with _reading(path):
        if not storage.is_folder(path):
            return f"{path} {'is not a folder' if storage.exists(path) else 'does not exist'}. {wanted}"
    if _is_temporary(path):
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
    if incomplete := next(filter(_is_incomplete, folders), None):
        return f"{incomplete} has tensor files but no {MANIFEST}. If it is a copy, copy it again."
    return f"{path} holds no checkpoint. {wanted}"


def check_writable(root: StrLocation) -> None:
    """Create `root` and prove that a save can write there, so that a run fails at its start instead."""
    root = storage.locate(root)
    try:
        storage.check_writable(root)
    except OSError as error:
        raise write_error(root, error) from error
    side_by_side(check_replaceable, [folder for _, folder in _iteration_folders(root)])


def check_replaceable(folder: Location) -> None:
    """Megatron-LM names its folders as we do, and a save must not delete one of those."""
    if has_manifest(folder):
        return
    names = _names_in(folder)
    is_no_folder = isinstance(folder, Path) and os.path.lexists(folder) and not os.path.isdir(folder)
    if is_no_folder or (names and not any(map(_TENSOR_DATA.fullmatch, names))):
        raise CheckpointError(
            f"{folder} is not a megatron-lite checkpoint, and a save must not replace it. "
            f"Move it away, or save to another folder."
        )


def write_error(path: Location, error: OSError) -> CheckpointError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    way_out = "Free some space" if full else what_to_check(path)
    where = "" if error.filename in (None, str(path)) else f" ({error.filename})"
    cause = error.strerror or error
    return CheckpointError(f"Cannot write {path}: {cause}{where}. {way_out}, or save elsewhere.")


def what_to_check(path: Location) -> str:
    if isinstance(path, Url):
        return "Check the URL, the endpoint and the credentials"
    return "Check the path and its permissions"


def clear_leftovers(final: Location) -> None:
    """Tidy up after a save or a deletion of this iteration, whether it ended or was killed."""
    if isinstance(final, Path):
        _settle_replacement(final)
    for leftover in _temporary_folders(final):
        clear_temporary(final, leftover)


def clear_temporary(final: Location, temporary: Location) -> None:
    """Remove one of the temporary folders of `final`, and in a store what it marks."""
    if isinstance(temporary, Path):
        if temporary.is_symlink():
            temporary.unlink()
        else:
            shutil.rmtree(temporary, ignore_errors=True)
        return
    marks = storage.files(temporary)
    if not marks:
        return
    data = _data_folder_of(temporary)
    # From a listing: a failing gateway's "no such file" looks like the store's own, but it cannot feign a listing.
    names = set(storage.names(final))
    is_committed = MANIFEST in names
    if not is_committed and _DELETING in marks:
        storage.delete_tree(final)
    elif is_committed and data.encode() in storage.read(final / MANIFEST, 0, MAX_MANIFEST_BYTES):
        # The save arrived, so all else is the checkpoint that it replaced.
        if names - {MANIFEST, data}:
            older = [name for name in storage.files(final) if name.partition("/")[0] not in (MANIFEST, data)]
            storage.delete(*(final / name for name in older))
    else:
        storage.delete_tree(final / data)
    storage.delete(*(temporary / name for name in marks))


def clear_all_leftovers(root: StrLocation) -> None:
    """Tidy up after every save or deletion that was killed. The caller must hold the folder's lock."""
    root = storage.locate(root)
    everything = _names_in(root)
    names = [name for name in everything if _TEMPORARY.fullmatch(name) or name.endswith(_REPLACED)]
    try:
        storage.delete(*(root / name for name in everything if storage.is_probe(name)))
        for final in {match[0] for name in names if (match := re.match(r"iter_[0-9]+", name.lstrip(".")))}:
            clear_leftovers(root / final)
    except OSError as error:
        raise write_error(root, error) from error


def surplus_checkpoints(root: Location, keep: int, *, spares: Callable[[int], bool] | None = None) -> list[Location]:
    """The committed checkpoints before the newest `keep`, but for the iterations of which `spares` is true."""
    older = list(list_checkpoints(root).items())[:-keep]
    return [folder for iteration, folder in older if not (spares and spares(iteration))]


def prune_checkpoints(root: Location, keep: int, *, spares: Callable[[int], bool] | None = None) -> None:
    """Delete the `surplus_checkpoints`."""
    for folder in surplus_checkpoints(root, keep, spares=spares):
        delete_checkpoint(folder)


def delete_checkpoint(folder: Location) -> None:
    """Delete an `iter_*` folder. It stops being a checkpoint in one step, so a kill leaves it whole or a leftover."""
    final = folder.with_name(folder.name.removesuffix(_REPLACED))
    if isinstance(final, Url):
        storage.put(temporary_folder(final) / _DELETING, b"")
        storage.delete(folder / MANIFEST)
    else:
        os.rename(str(folder), temporary_folder(final))
    clear_leftovers(final)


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


def _settle_replacement(final: Path) -> None:
    replaced = _replaced(final)
    if not os.path.lexists(replaced):
        return
    if has_manifest(final):
        # Renamed first, since a half-deleted folder must not have a checkpoint's name.
        os.rename(replaced, temporary_folder(final))
    else:
        if os.path.lexists(final):
            os.rename(final, temporary_folder(final))
        os.rename(replaced, final)


def _replaced(final: Place) -> Place:
    return final.with_name(final.name + _REPLACED)


def _is_temporary(path: Location) -> bool:
    name = path.name if isinstance(path, Url) else os.path.basename(os.path.realpath(path))
    return bool(_TEMPORARY.fullmatch(name))


def _temporary_folders(final: Location) -> list[Location]:
    names = filter(_TEMPORARY.fullmatch, _names_in(final.parent))
    return [final.with_name(name) for name in names if name.startswith(f".{final.name}.")]


def _is_incomplete(folder: Location) -> bool:
    """Of a folder with no manifest. In a store, the files of a save or a deletion that is marked do not count."""
    names = set(filter(_TENSOR_DATA.fullmatch, _names_in(folder)))
    if names and isinstance(folder, Url):
        # Some stores go on listing a folder whose files have all gone, so only files count.
        with _reading(folder):
            for temporary in _temporary_folders(folder):
                marks = storage.files(temporary)
                if _DELETING in marks:
                    return False
                if marks:
                    names.discard(_data_folder_of(temporary))
            return any(not name.startswith("data_") or storage.files(folder / name) for name in names)
    return bool(names)


def _data_folder_of(temporary: Location) -> str:
    return data_folder_name(temporary.name.split(".")[2])


def _iteration_folders(root: Location) -> list[tuple[int, Location]]:
    matches = filter(None, map(_COMMITTED.fullmatch, sorted(_names_in(root))))
    return sorted(((int(match[1]), root / match[0]) for match in matches), key=lambda found: found[0])


def _names_in(folder: Location) -> list[str]:
    with _reading(folder):
        return storage.names(folder)


@contextlib.contextmanager
def _reading(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # To call an unreadable folder empty would restart a run from scratch.
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}. {what_to_check(folder)}.") from error
