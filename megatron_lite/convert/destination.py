"""An output that appears whole or not at all, and never in place of something else."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from megatron_lite import storage
from megatron_lite.checkpoint.folders import make_folder, sync_folder, write_error
from megatron_lite.checkpoint.lock import locked
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import Location, StrLocation, Url, lease, locate
from megatron_lite.storage.termination import sigterm_raises

_SIGNATURE_FILES = (MANIFEST, "config.json", "adapter_config.json", "latest_checkpointed_iteration.txt")


def check_destination(dest: StrLocation, *, is_file: bool = False) -> Location:
    """Refuse a destination that exists, unless a folder is wanted and it is an empty one. Returns its real path."""
    given = locate(dest)
    try:
        if isinstance(given, Url):
            _check_in_store(given, is_file=is_file)
            return given
        path = Path(os.path.realpath(given.expanduser()))
        if not os.path.lexists(path):
            return path
        if is_file or not path.is_dir() or any(path.iterdir()):
            raise _taken(dest, is_file=is_file)
        # A rename would fail on a mount point, and would leave the user's shell in a deleted folder.
        if os.path.ismount(path) or path == Path.cwd():
            raise CheckpointError(
                f"{dest} is a mount point or the current folder, so a finished output cannot take its place. "
                f"Give a folder inside it, such as {given / 'model'}."
            )
    except OSError as error:
        raise write_error(given, error) from error
    return path


@contextlib.contextmanager
def new_destination(dest: StrLocation, *, is_file: bool = False) -> Iterator[Path]:
    """Yield a path beside `dest`, which becomes `dest` if the block ends well and is removed otherwise.

    It is an empty folder; with `is_file` it is a free name, and the block creates the file.
    For a URL it is in the local temporary folder, and is uploaded at the end.
    """
    final = check_destination(dest, is_file=is_file)
    if isinstance(final, Url):
        with _uploading(final, is_file=is_file) as draft:
            yield draft
        return
    temporary = final.with_name(f".{final.name[:40]}.{secrets.token_hex(8)}.tmp")
    created: list[Path] = []
    try:
        created = make_folder(final.parent)
        if not is_file:
            temporary.mkdir()
        with sigterm_raises():
            yield temporary
            _sync(temporary)
        # The work may have taken long, and a rename replaces a file without asking.
        check_destination(dest, is_file=is_file)
        os.rename(temporary, final)
        sync_folder(final.parent)
    except BaseException as error:
        _remove(temporary, created)
        if isinstance(error, OSError):
            raise write_error(locate(dest), error) from error
        raise


@contextlib.contextmanager
def new_checkpoint_root(dest: StrLocation) -> Iterator[Location]:
    """`new_destination`, for a `CheckpointWriter`. That commits by itself in a store, with no local copy."""
    final = locate(dest)
    if not isinstance(final, Url):
        with new_destination(dest) as root:
            yield root
        return
    with sigterm_raises(), locked(final):
        check_destination(final)
        yield final


def _taken(dest: StrLocation, *, is_file: bool) -> CheckpointError:
    wanted = "the name of a new file" if is_file else "a new or empty folder"
    return CheckpointError(f"{dest} already exists, and is never overwritten. Remove it, or give {wanted}.")


def _check_in_store(dest: Url, *, is_file: bool) -> None:
    # Another rank of this job may be probing it, and the lease may be this job's own.
    has_files = any(not name.startswith(lease.FOLDER) and not storage.is_probe(name) for name in storage.files(dest))
    if has_files or storage.exists(dest) or (is_file and dest == dest.parent):
        raise _taken(dest, is_file=is_file)
    storage.check_writable(dest.parent if is_file else dest)


@contextlib.contextmanager
def _uploading(dest: Url, *, is_file: bool) -> Iterator[Path]:
    """A store cannot show many files at once. So the one by which a reader knows the folder goes last."""
    try:
        with tempfile.TemporaryDirectory() as folder, sigterm_raises():
            draft = Path(folder, dest.name)
            if not is_file:
                draft.mkdir()
            try:
                yield draft
            except OSError as error:
                raise write_error(draft, error) from error
            if is_file:
                check_destination(dest, is_file=True)
                storage.copy(draft, dest)
                return
            with new_checkpoint_root(dest), contextlib.ExitStack() as undo:
                undo.callback(_delete_quietly, [dest / name for name in storage.files(draft)])
                storage.copy_tree(draft, dest, last=_SIGNATURE_FILES)
                undo.pop_all()
    except OSError as error:
        raise write_error(dest, error) from error


def _delete_quietly(files: list[Url]) -> None:
    with contextlib.suppress(OSError):
        storage.delete(*files)


def _sync(root: Path) -> None:
    for path in (*root.rglob("*"), root) if root.is_dir() else (root,):
        if path.is_dir():
            sync_folder(path)
        else:
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _remove(temporary: Path, parents: list[Path]) -> None:
    shutil.rmtree(temporary, ignore_errors=True)
    with contextlib.suppress(OSError):
        temporary.unlink(missing_ok=True)
        for folder in parents:
            folder.rmdir()
