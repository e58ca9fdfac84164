"""Which call this process is waiting in, and for how long, in a form that another thread can read."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch

from megatron_lite.comm.group import Call

Result = TypeVar("Result")


class BrokenCallError(RuntimeError):
    """The back end gave a call up: it has failed itself, or a peer has gone or has not come in time."""


class _Marks(NamedTuple):
    """On a GPU it is the stream that waits and not the host. These events stand before and after that wait."""

    before: torch.Event
    after: torch.Event
    timed: bool


class Wait:
    """One call as a report names it. It holds no tensor, so it may outlive the call's memory."""

    __slots__ = ("group", "marks", "on_gpu", "op", "shape", "since")

    def __init__(self, call: Call, group: str) -> None:
        tensor = (call.outputs or call.inputs)[0]
        self.op: str = call.op
        if call.op == "exchange":
            self.op = "receive" if call.outputs else "send"
        self.shape = tensor.shape
        self.on_gpu = tensor.is_cuda
        self.group = group
        self.since = 0.0
        self.marks: _Marks | None = None

    def is_reached(self) -> bool:
        """A GPU that hangs in a kernel never gets to a call, though its host has queued it."""
        marks = self.marks
        with suppress(RuntimeError):
            return marks is None or marks.before.query()
        return False

    def __str__(self) -> str:
        return f"{self.op} of {list(self.shape)} in the group '{self.group}'"


class Activity:
    """A GPU's waits are recorded only while `watched` is set, since `oldest_unfinished` must clear them.

    torch's own work objects cannot serve instead of events. They keep their tensors alive, a blocking call has none,
    and they do not say whether the GPU has got as far as the call.

    Attributes:
        timed: Whether to add up `waited_seconds` on a GPU too.
        last, finished_at: The latest call to have finished, and when that was seen.
    """

    def __init__(self) -> None:
        self.watched = self.timed = False
        self.waited_seconds = 0.0
        self.last: Wait | None = None
        self.finished_at = time.monotonic()
        self._on_host: Wait | None = None
        self._on_device: deque[Wait] = deque()
        # Making an event costs several times as much as recording one, so finished ones are used again.
        self._spare_marks: deque[_Marks] = deque()
        self._lock = threading.Lock()

    def during(self, wait: Wait, action: Callable[..., Result], *arguments: Any) -> Result:
        """Run a back end's `action` for a call. Even starting one can block: NCCL connects a group at its first."""
        wait.since = time.monotonic()
        self._on_host = wait
        try:
            result = action(*arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise BrokenCallError(f"The {wait} failed: {error}") from error
        self._on_host = None
        return result

    def complete(self, wait: Wait, action: Callable[..., object], *arguments: Any) -> None:
        """As `during`, for the action after which the call's results may be used."""
        if wait.on_gpu and self.watched:
            marks = self._take_marks()
            marks.before.record()
            self.during(wait, action, *arguments)
            marks.after.record()
            wait.marks = marks
            self._on_device.append(wait)
        else:
            self.during(wait, action, *arguments)
            self.last = wait
            self.finished_at = time.monotonic()
            self.waited_seconds += self.finished_at - wait.since

    def _take_marks(self) -> _Marks:
        while self._spare_marks:
            marks = self._spare_marks.pop()
            if marks.timed == self.timed:
                return marks
        # torch.cuda.Event would look the current stream up in Python at every record.
        before, after = (torch.Event("cuda", enable_timing=self.timed) for _ in range(2))
        return _Marks(before, after, self.timed)

    def oldest_unfinished(self) -> Wait | None:
        with self._lock:
            with suppress(RuntimeError):  # After a device error, no call will finish.
                self._clear_finished()
            return self._on_device[0] if self._on_device else self._on_host

    def _clear_finished(self) -> None:
        while self._on_device and (marks := self._on_device[0].marks) and marks.after.query():
            self.last = self._on_device.popleft()
            self.last.marks = None
            self.finished_at = time.monotonic()
            if marks.timed:
                self.waited_seconds += marks.before.elapsed_time(marks.after) / 1000
            self._spare_marks.append(marks)


ACTIVITY = Activity()
