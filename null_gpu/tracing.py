"""Records what some work asks of the device, and measures a step."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from null_gpu import library
from null_gpu.events import Counts, Event, Mark, count, read_trace


@contextmanager
def tracing_into(path: Path) -> Iterator[None]:
    """Write the events of all threads to a file, for `read_trace`."""
    library.start_trace(path)
    try:
        yield
    finally:
        library.stop_trace()


def trace(work: Callable[[], object]) -> list[Event]:
    with tempfile.NamedTemporaryFile() as file:
        with tracing_into(Path(file.name)):
            work()
        return read_trace(Path(file.name))


def mark(text: str) -> None:
    """Put a `Mark` in the running trace, if there is one."""
    library.trace_text(Mark, text)


def host_seconds(step: Callable[[], object], repeats: int = 5) -> float:
    """The least CPU time of a few calls, over all threads. It leaves out what the real libraries would spend."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        step()
        seconds.append(time.process_time() - start)
    return min(seconds)


@dataclass(frozen=True)
class Measurement:
    """The events of one step, and the allocator's peaks over that step and those that warmed up."""

    events: list[Event]
    peak_allocated_bytes: int
    peak_reserved_bytes: int

    @property
    def counts(self) -> Counts:
        return count(self.events)


def measure(step: Callable[[], object], warm_up: int = 2) -> Measurement:
    """The first step compiles kernels, and the second is the first to run beside the optimizer's state."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(warm_up):
        step()
    events = trace(step)
    return Measurement(events, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
