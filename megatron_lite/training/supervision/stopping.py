"""Why this rank would like the run to stop early: a SIGTERM, or the end of its time."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class StopRequest:
    """The ranks add their requests up in each step's all-reduce, so all stop after the same step."""

    def __init__(self, minutes: float | None) -> None:
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._signalled = False

    def signalled(self) -> bool:
        return self._signalled

    def out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    @contextmanager
    def listening(self, *, stay_deaf: bool = False) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            # torchrun passes a signal on late, or twice. That must not kill a process that is already leaving.
            deaf = stay_deaf and self._signalled
            signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else previous or signal.SIG_DFL)
