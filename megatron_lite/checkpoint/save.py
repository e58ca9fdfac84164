"""A save across ranks, in which all of them succeed or all raise the same error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_lite import storage
from megatron_lite.checkpoint.chunks import Shard
from megatron_lite.checkpoint.lock import locked
from megatron_lite.checkpoint.manifest import JSON
from megatron_lite.checkpoint.merging import group_size, groups_of, have_arrived, reporting
from megatron_lite.checkpoint.writer import CheckpointWriter
from megatron_lite.comm import Group, together
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import Location, StrLocation, Url

Extras = Callable[[Path], None] | None

# A wait for other ranks' files looks often at first, and then less, since a store bills each look.
_FIRST_POLL_SECONDS = 0.02
_LAST_POLL_SECONDS = 0.5
# After the ranks' own files: the groups, the parts and the manifest.
_ROUNDS = 3


class _Step(NamedTuple):
    """This rank's share of one round of the commit, and the files that it needs from the round before."""

    needs: Sequence[Location]
    run: Callable[[], object]


class Save:
    """Every rank of `group` makes one, and calls its methods together. Only the caller's thread communicates.

    Between them the ranks must pass each element of each tensor exactly once. Iterating over the shards must not
    communicate, since a rank that fails stops early. Only rank 0's `metadata` is stored, and only rank 0 calls
    `extras`, with the folder to add its files to.

    The first rank of each group of about sqrt(n) merges that group's receipts, and writes one part of the index.
    """

    def __init__(
        self, root: StrLocation, iteration: int, metadata: Mapping[str, JSON], group: Group, extras: Extras = None
    ) -> None:
        folder = storage.locate(root)
        self._group = group
        self._metadata = metadata
        self._extras = extras
        self._tidy = ExitStack()
        self._cancelled = threading.Event()
        self._steps_done = 0
        self._threads: list[threading.Thread] = []
        self._errors: dict[str, Exception] = {}

        def begin() -> JSON:
            if group.rank():
                return None
            with ExitStack() as lock:
                if isinstance(folder, Url) or folder.is_dir():
                    lock.enter_context(locked(folder))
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
        self._steps = self._plan_steps()

    @property
    def path(self) -> Location:
        return self._writer.path

    def write(self, shards: Iterable[Shard]) -> Location:
        """Write and commit, before returning."""
        self._together(lambda: self._writer.write_file(self._group.rank(), shards))
        return self._finish_steps()

    def start(self, shards: Iterable[Shard]) -> None:
        """Write and commit on threads, which die with the process. `shards` must not change until `finish`."""
        self._in_background("write", lambda: self._writer.write_file(self._group.rank(), shards))
        if self._steps:
            self._in_background("commit", self._take_steps_when_ready)

    @property
    def failed(self) -> bool:
        """Whether this rank's threads have met an error, which `finish` will raise on all."""
        return bool(self._errors)

    @property
    def running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def finish(self) -> Location:
        """Wait for what `start` began."""

        def join(name: str) -> None:
            for thread in self._threads:
                if thread.name == name:
                    thread.join()
            if name in self._errors:
                raise self._errors[name]

        self._together(lambda: join("write"))
        self._cancelled.set()  # All have written. Whatever is missing now, the steps report.
        self._together(lambda: join("commit"))
        return self._finish_steps()

    def close(self, patience_seconds: float | None = None) -> None:
        """Remove whatever has not been committed, and let go of the folder. It needs no other rank."""
        self._cancelled.set()
        for thread in self._threads:
            thread.join(patience_seconds)
        if not self.running:
            self._tidy.close()

    def _plan_steps(self) -> list[_Step]:
        ranks = range(self._group.size())
        number, place = divmod(self._group.rank(), group_size(len(ranks)))
        if place:
            return []
        groups = groups_of(ranks)
        parts = len(groups)
        rounds = self._writer.rounds
        receipts = [rounds.receipt(rank) for rank in groups[number]]
        steps = [
            _Step(receipts, lambda: rounds.merge_group(number, groups[number], parts)),
            _Step([rounds.merged_group(other) for other in range(parts)], lambda: rounds.write_part(number, parts)),
        ]
        if number == 0:
            pages = [rounds.page(other) for other in range(parts)]
            steps.append(_Step(pages, lambda: self._writer.commit(self._metadata, extras=self._extras, ranks=ranks)))
        return steps

    def _take_step(self, number: int) -> None:
        """Unless this rank has none in that round, or has taken it in the background."""
        if number == self._steps_done < len(self._steps):
            self._steps[number].run()
            self._steps_done += 1

    def _finish_steps(self) -> Location:
        for number in range(_ROUNDS):
            self._together(partial(self._take_step, number))
        self.close()
        return self.path

    def _take_steps_when_ready(self) -> None:
        """The store tells when the other ranks are: a collective from this thread would need a group of its own."""
        self._threads[0].join()
        for number, step in enumerate(self._steps):
            pause = _FIRST_POLL_SECONDS
            while not self._have_arrived(step.needs):
                if self._cancelled.wait(pause):
                    return
                pause = min(1.5 * pause, _LAST_POLL_SECONDS)
            self._take_step(number)

    def _have_arrived(self, paths: Sequence[Location]) -> bool:
        with reporting(self.path):
            return have_arrived(paths)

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
    root: StrLocation,
    iteration: int,
    shards: Iterable[Shard],
    metadata: Mapping[str, JSON],
    group: Group,
    *,
    extras: Extras = None,
) -> Location:
    """Write `root/iter_NNNNNNN`, in place of any checkpoint there, and return that path. All ranks call this together.

    Args:
        root: A folder that every rank can reach, or a URL.
        iteration: The same on every rank.
        shards: This rank's. Between them the ranks must give each element of each tensor exactly once. Iterating
            over them must not communicate, since a rank that fails stops early.
        metadata: JSON values. Only rank 0's are stored.
        group: The ranks that save.
        extras: Rank 0 calls it with an empty folder, whose files join the checkpoint.
    """
    return Save(root, iteration, metadata, group, extras).write(shards)
