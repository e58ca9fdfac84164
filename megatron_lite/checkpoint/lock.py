"""Keeps two live jobs from writing to one folder: by a lock that the kernel drops, or in a store by a lease.

`filelock` will not do. It leaves its file behind, so the folder never looks empty again; and where there is no `flock`
it falls back on a marker, which outlives a job that was killed on another machine.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from megatron_lite.checkpoint.folders import IN_DATA_FOLDER, write_error
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import CHECK_THE_STORE, Location, Url, remote
from megatron_lite.storage.lease import Lease, LeaseHeldError

LOCK = ".lock"
# A job that is being killed may need a moment to let go.
_PATIENCE_SECONDS = 3.0

_held: set[Path] = set()
_leases: dict[Url, Lease] = {}


def locked(root: Location) -> AbstractContextManager[None]:
    """Hold the lock of an existing folder, or of any folder in a store. Inside, this process may take it again."""
    if isinstance(root, Url):
        return _leased(root)
    return _file_locked(root)


def confirm(root: Location) -> None:
    """Call this just before a commit or a deletion: unlike a lock, a lease can be lost by a job that is alive."""
    if not isinstance(root, Url) or (lease := _leases.get(root)) is None:
        return
    try:
        is_held = lease.is_held()
    except OSError as error:
        raise _store_error(root, error) from error
    if not is_held:
        raise CheckpointError(
            f"This job has lost its lease on {root}: another took it while this one was stalled or cut off, or it was "
            "deleted. Nothing more is saved there. Keep one of the jobs, or give this one another --save folder."
        )


@contextmanager
def _leased(root: Url) -> Iterator[None]:
    if root in _leases:
        yield
        return
    try:
        _leases[root] = Lease(root)
    except LeaseHeldError as error:
        raise _in_use(root, str(error)) from None
    except OSError as error:
        raise _store_error(root, error) from error
    try:
        with suppress(OSError):  # It takes a permission that saving does not.
            remote.abort_uploads(root, IN_DATA_FOLDER)
        yield
    finally:
        _leases.pop(root).release()


def _store_error(root: Url, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot write {root}: {error.strerror}. {CHECK_THE_STORE}")


def _in_use(root: Location, holder: str) -> CheckpointError:
    return CheckpointError(
        f"Another live job ({holder or 'unknown'}) is saving to {root}, and holds its lock. Stop that job, "
        "or give this one another --save folder."
    )


@contextmanager
def _file_locked(root: Path) -> Iterator[None]:
    path = root.resolve() / LOCK
    if path in _held:
        yield
        return
    try:
        descriptor = _acquire(root, path)
    except OSError as error:
        raise write_error(root, error) from error
    _held.add(path)
    try:
        yield
    finally:
        _held.remove(path)
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _acquire(root: Path, path: Path) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if _try_to_lock(descriptor, root) and _is_file_at(descriptor, path):
            with suppress(OSError):  # The lock holds on a full disk too.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {os.uname().nodename}".encode())
            return descriptor
        holder = os.read(descriptor, 200).decode(errors="replace")
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise _in_use(root, holder)
        time.sleep(0.1)


def _try_to_lock(descriptor: int, root: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        warnings.warn(f"{root} has no file locks ({error.strerror}), so a second job would go unnoticed.", stacklevel=2)
    return True


def _is_file_at(descriptor: int, path: Path) -> bool:
    """The last holder may have removed the file between our opening it and locking it."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
