"""An output that appears whole or not at all, and never in place of something else."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.checkpoint.folders import make_folder, sync_folder, write_error
from megatron_lite.errors import CheckpointError
from megatron_lite.paths import local_path


def check_destination(dest: str | os.PathLike[str], *, is_file: bool = False) -> Path:
    """Refuse a destination that exists, unless a folder is wanted and it is an empty one. Returns its real path."""
    try:
        path = Path(os.path.realpath(local_path(dest, "The destination").expanduser()))
        if not os.path.lexists(path):
            return path
        if is_file or not path.is_dir() or any(path.iterdir()):
            wanted = "the name of a new file" if is_file else "a new or empty folder"
            raise CheckpointError(f"{dest} already exists, and is never overwritten. Remove it, or give {wanted}.")
        # A rename would fail on a mount point, and would leave the user's shell in a deleted folder.
        if os.path.ismount(path) or path == Path.cwd():
            raise CheckpointError(
                f"{dest} is a mount point or the current folder, so a finished output cannot take its place. "
                f"Give a folder inside it, such as {Path(dest, 'model')}."
            )
    except OSError as error:
        raise write_error(Path(dest), error) from error
    return path


@contextlib.contextmanager
def new_destination(dest: str | os.PathLike[str], *, is_file: bool = False) -> Iterator[Path]:
    """Yield a path beside `dest`, which becomes `dest` if the block ends well and is removed otherwise.

    It is an empty folder; with `is_file` it is a free name, and the block creates the file.
    """
    final = check_destination(dest, is_file=is_file)
    temporary = final.with_name(f".{final.name[:40]}.{secrets.token_hex(8)}.tmp")
    created: list[Path] = []
    try:
        created = make_folder(final.parent)
        if not is_file:
            temporary.mkdir()
        with _sigterm_raises():
            yield temporary
            _sync(temporary)
        # The work may have taken long, and a rename replaces a file without asking.
        check_destination(dest, is_file=is_file)
        os.rename(temporary, final)
        sync_folder(final.parent)
    except BaseException as error:
        _remove(temporary, created)
        if isinstance(error, OSError):
            raise write_error(Path(dest), error) from error
        raise


@contextlib.contextmanager
def _sigterm_raises() -> Iterator[None]:
    """By default it would end the process with no tidying up. Only the main thread can set a handler."""
    is_free = threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM)
    if is_free:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if is_free:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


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
