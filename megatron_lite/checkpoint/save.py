"""A save across ranks, in which all of them succeed or all raise the same error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from megatron_lite.checkpoint.chunks import Shard
from megatron_lite.checkpoint.folders import StrPath
from megatron_lite.checkpoint.lock import locked
from megatron_lite.checkpoint.manifest import JSON
from megatron_lite.checkpoint.writer import CheckpointWriter
from megatron_lite.comm import Group, together
from megatron_lite.errors import CheckpointError
from megatron_lite.paths import local_path

Extras = Callable[[Path], None] | None

_POLL_SECONDS = 0.02


class Save:
    """Every rank of `group` makes one, and calls its methods together. Only the caller's thread communicates.

    Between them the ranks must pass each element of each tensor exactly once. Iterating over the shards must not
    communicate, since a rank that fails stops early. Only rank 0's `metadata` is stored, and only rank 0 calls
    `extras`, with the folder to add its files to.
    """

    def __init__(
        self, root: StrPath, iteration: int, metadata: Mapping[str, JSON], group: Group, extras: Extras = None
    ) -> None:
        local_path(root, "The checkpoint folder")
        self._group, self._metadata, self._extras = group, metadata, extras
        self._tidy, self._cancelled = ExitStack(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._errors: dict[str, Exception] = {}

        def begin() -> JSON:
            if group.rank():
                return None
            with ExitStack() as lock:
                if Path(root).is_dir():
                    lock.enter_context(locked(Path(root)))
                self._writer = CheckpointWriter(root, iteration)
                self._tidy = lock.pop_all()
            self._tidy.callback(self._writer.abort)
            return iteration, self._writer.token

        def join() -> None:
            if iteration != agreed:
                raise CheckpointError(f"Rank 0 is saving iteration {agreed}. Give every rank the same one.")
            if group.rank():
                self._writer = CheckpointWriter(root, iteration, token=token)

        agreed, token = self._together(begin)[0]
        self._together(join)

    @property
    def path(self) -> Path:
        return self._writer.path

    def write(self, shards: Iterable[Shard]) -> Path:
        """Write and commit, before returning."""
        self._together(lambda: self._writer.write_file(self._group.rank(), shards))
        self._together(self._commit)
        self.close()
        return self.path

    def start(self, shards: Iterable[Shard]) -> None:
        """Write and commit on threads, which die with the process. `shards` must not change until `finish`."""
        self._in_background("write", lambda: self._writer.write_file(self._group.rank(), shards))
        if self._group.rank() == 0:
            self._in_background("commit", self._commit_when_all_have_written)

    @property
    def failed(self) -> bool:
        """Whether this rank's threads have met an error, which `finish` will raise on all."""
        return bool(self._errors)

    @property
    def running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def finish(self) -> Path:
        """Wait for what `start` began."""

        def join(name: str) -> None:
            for thread in self._threads:
                if thread.name == name:
                    thread.join()
            if name in self._errors:
                raise self._errors[name]

        def commit() -> None:
            self._cancelled.set()  # All have written. Whatever is missing now, `commit` reports.
            join("commit")
            if self._group.rank() == 0 and not self._writer.committed:
                self._commit()

        self._together(lambda: join("write"))
        self._together(commit)
        self.close()
        return self.path

    def close(self, patience_seconds: float | None = None) -> None:
        """Remove whatever has not been committed, and let go of the folder. It needs no other rank."""
        self._cancelled.set()
        for thread in self._threads:
            thread.join(patience_seconds)
        if not self.running:
            self._tidy.close()

    def _commit(self) -> None:
        if self._group.rank() == 0:
            self._writer.commit(self._metadata, extras=self._extras, ranks=range(self._group.size()))

    def _commit_when_all_have_written(self) -> None:
        """The folder tells when they have: a collective from this thread would need a group of its own."""
        self._threads[0].join()
        while self._writer.files_written() < self._group.size():
            if self._cancelled.wait(_POLL_SECONDS):
                return
        self._commit()

    def _in_background(self, name: str, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:
                self._errors[name] = error

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()

    def _together(self, step: Callable[[], JSON]) -> list[JSON]:
        try:
            return together(self._group, step, "The save", CheckpointError)
        except BaseException as error:
            self.close()
            if isinstance(error, CheckpointError):
                # The first rank to exit gets the others killed, so all wait for rank 0 to tidy up.
                self._group.barrier()
            raise


def save_checkpoint(
    root: StrPath,
    iteration: int,
    shards: Iterable[Shard],
    metadata: Mapping[str, JSON],
    group: Group,
    *,
    extras: Extras = None,
) -> Path:
    """Write `root/iter_NNNNNNN`, replacing any checkpoint there. See `Save`."""
    return Save(root, iteration, metadata, group, extras).write(shards)
