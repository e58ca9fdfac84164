"""What a long conversion tells its user: a bar and notices while it runs, and its time and peak memory at the end."""

from __future__ import annotations

import json
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
from tqdm import tqdm

from megatron_lite.display import format_bytes
from megatron_lite.notices import notify
from megatron_lite.process import peak_resident_bytes, release_large_blocks


def progress_bar(total: int, description: str, *, unit: str = " weights", show: bool = True) -> tqdm[Any]:
    """A bar on standard error, for a `with` block; call its `update(n)`. Short work shows none."""
    # A log file keeps every redraw.
    interval = 0.1 if sys.stderr.isatty() else 10.0
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        unit_scale=True,
        file=sys.stderr,
        disable=not show,
        delay=0.5,
        mininterval=interval,
    )


@contextmanager
def plain_warnings(*, show: bool = True) -> Iterator[None]:
    """For a command: each warning is one line on standard error, without the source line that raised it.

    They come at the end, since writing past a bar that is still hidden would draw it and leave its line open.
    Where every rank raises the same ones, only one should `show` them.
    """
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            if show:
                notify(*(f"note: {warning.message}" for warning in caught))


class Usage:
    """Time and memory from now on. Make it after importing torch, which counts as start-up.

    It is for commands, since by default the whole process then gives large blocks back as soon as they are freed.

        usage = Usage()
        ...
        print(usage.report())
    """

    def __init__(self, return_large_blocks: bool = True) -> None:
        if return_large_blocks:
            release_large_blocks()
        self._started = time.perf_counter()
        self._start_up_bytes = psutil.Process().memory_info().rss

    def as_json(self) -> dict[str, float | int]:
        peak = max(peak_resident_bytes(), self._start_up_bytes)
        return {
            "seconds": time.perf_counter() - self._started,
            "peak_memory_bytes": peak,
            "peak_memory_above_start_up_bytes": peak - self._start_up_bytes,
        }

    def report(self) -> str:
        seconds, peak, above = self.as_json().values()
        return f"Time: {seconds:.1f} s. Peak memory: {format_bytes(peak)} ({format_bytes(above)} above start-up)."

    def print_result(self, text: str, facts: Mapping[str, object], *, as_json: bool) -> None:
        """A command's last words: the `text`, or with --json the `facts`; and either way the time and memory."""
        print(json.dumps({**facts, **self.as_json()}) if as_json else f"{text}\n{self.report()}")
