"""Keeps a second job out of a folder in a store, which has no locks and does not notice a job's death.

The holder keeps rewriting a file `.lease/N`. A newcomer that sees it change gives up. One that sees it stand still
for `EXPIRY_SECONDS` creates `.lease/N+1`, with a conditional write that only one newcomer can win. The highest number
holds the lease, so a holder that was only stalled finds out before it next commits or deletes.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from megatron_lite.notices import notify
from megatron_lite.storage import remote
from megatron_lite.storage.location import StoreError, Url

FOLDER = ".lease"
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_LOOKS_PER_RENEWAL = 10
# A claim is made again only if another job came or went meanwhile.
_MOST_CLAIMS = 20


class LeaseHeldError(Exception):
    """Another live job has the lease. The message says which."""


class Lease:
    """Making one waits for the lease, and starts a thread that renews it until `release`."""

    def __init__(self, root: Url) -> None:
        self._root = root
        self._folder = root / FOLDER
        self._token = secrets.token_hex(8)
        self._renewals = 0
        self._released = threading.Event()
        self._file = self._acquire()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._thread.start()

    def is_held(self) -> bool:
        """Asks the store."""
        return self._is_ours_and_highest(self._file)

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(OSError):  # Then it expires.
            if _record_in(self._file).get("token") == self._token:
                remote.delete([self._file])

    def _acquire(self) -> Url:
        for _ in range(_MOST_CLAIMS):
            highest = max(self._numbers(), default=0)
            if highest and not self._outwait(self._folder / str(highest)):
                continue
            file = self._folder / str(highest + 1)
            # The client may have retried a write that had arrived, so only the content tells who won.
            with suppress(FileExistsError):
                remote.put(file, self._record(), exclusive=True)
            if self._is_ours_and_highest(file):
                self._warn_unless_exclusive(file)
                remote.delete([self._folder / name for name in remote.names(self._folder) if _is_older(name, file)])
                return file
        raise StoreError("the store does not list or return what was just written to it")

    def _outwait(self, file: Url) -> bool:
        """True once its holder counts as dead, and False if the file goes. It raises if the holder is alive."""
        first = _record_in(file)
        if not first:
            return False
        if _has_ended(first):
            return True
        try:
            patience = EXPIRY_SECONDS - self._age_of(file)
        except FileNotFoundError:
            return False
        holder = first.get("holder", "unknown")
        if patience > 0:
            notify(f"{self._root} is leased to {holder}. Waiting up to {patience:.0f} s to see whether it is alive.")
        deadline = time.monotonic() + patience
        while (latest := _record_in(file)) == first:
            if time.monotonic() > deadline or _has_ended(first):
                return True
            time.sleep(RENEWAL_SECONDS / _LOOKS_PER_RENEWAL)
        if latest:
            raise LeaseHeldError(latest.get("holder", "unknown"))
        return False

    def _age_of(self, file: Url) -> float:
        """The least that it can be, by the store's clock, which counts whole seconds. Ours may be minutes off."""
        clock = self._folder / f"clock.{self._token}"
        remote.put(clock, b"now", exclusive=False)
        try:
            return max(0.0, (remote.modified(clock) - remote.modified(file)).total_seconds() - 1)
        finally:
            remote.delete([clock])

    def _warn_unless_exclusive(self, file: Url) -> None:
        with suppress(FileExistsError):
            remote.put(file, self._record(), exclusive=True)
            notify(f"{self._root} ignores conditional writes, so two jobs that start at once may both get in.")

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # The store may come back. If it does not, the next save says so.
                if not self.is_held():
                    return
                self._renewals += 1
                remote.put(self._file, self._record(), exclusive=False)

    def _is_ours_and_highest(self, file: Url) -> bool:
        return max(self._numbers(), default=0) == int(file.name) and _record_in(file).get("token") == self._token

    def _numbers(self) -> list[int]:
        return [int(name) for name in remote.names(self._folder) if _is_number(name)]

    def _record(self) -> bytes:
        record = {
            "holder": f"process {os.getpid()} on {os.uname().nodename}",
            "token": self._token,
            "renewals": self._renewals,
            "process": os.getpid(),
            "machine": _machine(),
        }
        return json.dumps(record).encode()


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and name == str(int(name))


def _is_older(name: str, file: Url) -> bool:
    """Whatever has no number is a clock that a killed newcomer left."""
    return not _is_number(name) or int(name) < int(file.name)


def _record_in(file: Url) -> dict[str, Any]:
    """Empty if the file is absent. One that cannot be understood expires like any other."""
    try:
        content = remote.read(file, 0, 4096)
    except FileNotFoundError:
        return {}
    with suppress(ValueError, RecursionError):
        record = json.loads(content)
        if record and isinstance(record, dict):
            return record
    return {"unreadable": content}


def _machine() -> str | None:
    """Equal for two processes only if each can look the other up by its id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _has_ended(record: dict[str, Any]) -> bool:
    """A holder that ran on this machine need not be waited for."""
    process = record.get("process")
    if _machine() is None or record.get("machine") != _machine() or not isinstance(process, int) or process < 1:
        return False
    if process == os.getpid():  # A process takes a folder's lease once, so this is one that it could not give back.
        return True
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OverflowError):
        return False
