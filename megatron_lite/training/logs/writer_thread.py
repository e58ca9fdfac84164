"""Runs a log's writes behind training, so that a slow or failing one costs a warning and no time."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

_MAX_WAITING = 1000  # Reports. Beyond that the log has stalled, and new ones are dropped.
PATIENCE_SECONDS = 10.0  # At the end of the run. torchrun allows 30 s for everything.


class WriterThread:
    """Does its tasks in order. `warn` is given the cause of the first failure, and of no other."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned = False
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        """Returns at once."""
        if self._tasks.qsize() < _MAX_WAITING:
            self._tasks.put(task)
        else:
            self._fail("the writes have stalled")

    def close(self, last: Callable[[], None] | None = None) -> None:
        """Wait a while for the tasks so far, and then for `last`."""
        if last is not None:
            self._tasks.put(last)
        self._tasks.put(None)
        self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._fail("the last writes did not finish in time")

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:  # A remote service's client raises errors of its own.
                self._fail(str(error) or type(error).__name__)

    def _fail(self, cause: str) -> None:
        if not self._warned:
            self._warn(cause)
        self._warned = True
