"""Measures one job's contenders side by side. One that is missing or fails is reported, and the others go on."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from benchmarks.cuda.cost_model import CostModel
from benchmarks.cuda.figures import figures
from benchmarks.cuda.jobs import Contender, Job
from benchmarks.cuda.messages import Ready, Recording, Size
from benchmarks.cuda.process import ContenderError, ContenderProcess

_LEAST_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    """
    Attributes:
        host_seconds: How long a job's contenders are timed, together. 0 leaves host time out.
        counts: Whether to record steps, for the counts and the model.
        parallel: How many contenders may start or be recorded at once. They are always timed one at a time.
    """

    host_seconds: float
    counts: bool = True
    parallel: int = 1
    timeout_seconds: float = 900
    progress: Callable[[str], None] = print


class _Entry:
    """A contender, and what is known of it so far."""

    def __init__(self, job: Job, contender: Contender, settings: Settings) -> None:
        self.contender = contender
        self.process = ContenderProcess(job, contender, settings.timeout_seconds)
        self.error: str | None = None
        self._progress = settings.progress
        self._versions: dict[str, str] = {}
        self._ready: Ready | None = None
        self._recordings: dict[Size, Recording] = {}
        self._seconds: dict[Size, list[float]] = {}

    def attempt(self, action: Callable[[_Entry], None]) -> None:
        if self.error is not None:
            return
        try:
            action(self)
        except ContenderError as error:
            self.error = str(error)
            self.process.stop()
            self._progress(f"{self.contender.name} failed:\n{error}")

    def start(self) -> None:
        for package in ("torch", *self.contender.packages):
            try:
                self._versions[package] = metadata.version(package)
            except metadata.PackageNotFoundError:
                raise ContenderError(f"{package} is not installed; `make benchmark-cuda` installs it") from None
        self._ready = self.process.start()
        self._progress(f"{self.contender.name} has started")

    def time(self) -> None:
        assert self._ready is not None
        sizes = random.sample(self._ready.sizes, len(self._ready.sizes))
        for size, seconds in self.process.time(sizes).items():
            self._seconds.setdefault(size, []).append(seconds)

    def record(self) -> None:
        assert self._ready is not None
        self._recordings = {size: self.process.record(size) for size in self._ready.sizes}
        self._progress(f"{self.contender.name} is recorded")

    def result(self, model: CostModel) -> dict[str, Any]:
        if self.error is not None or self._ready is None:
            return {"error": self.error}
        facts = {"versions": self._versions, "unequal": self.contender.unequal}
        return facts | figures(self._ready, self._recordings, self._seconds, model)


def measure_job(job: Job, settings: Settings, model: CostModel) -> dict[str, Any]:
    entries = [_Entry(job, contender, settings) for contender in job.contenders]
    pool = ThreadPoolExecutor(settings.parallel)
    try:
        list(pool.map(lambda entry: entry.attempt(_Entry.start), entries))
        if settings.host_seconds:
            settings.progress(f"timing for {settings.host_seconds:g} s")
            _time_in_turn(entries, settings.host_seconds)
        if settings.counts:
            list(pool.map(lambda entry: entry.attempt(_Entry.record), entries))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for entry in entries:
            entry.process.stop()
        pool.shutdown()
        for entry in entries:
            entry.process.close()
    results = {entry.contender.name: entry.result(model) for entry in entries}
    return {"title": job.title, "contenders": results, "host_ratios": _host_ratios(job, results)}


def _time_in_turn(entries: list[_Entry], seconds: float) -> None:
    """In a new order each round, so that whatever else the machine does falls on all alike."""
    deadline = time.monotonic() + seconds
    rounds = 0
    while rounds < _LEAST_ROUNDS or time.monotonic() < deadline:
        alive = [entry for entry in entries if entry.error is None]
        if not alive:
            return
        for entry in random.sample(alive, len(alive)):
            entry.attempt(_Entry.time)
        rounds += 1


def _host_ratios(job: Job, results: dict[str, Any]) -> list[dict[str, Any]]:
    """Each form of ours in this checkout over each other contender, as ratios of medians and of minima."""
    timed = [contender for contender in job.contenders if results[contender.name].get("timed_steps")]
    ours = [contender.name for contender in timed if contender.module == "ours" and contender.checkout is None]
    others = [contender.name for contender in timed if contender.name not in ours]
    ratios = []
    for name in ours:
        for other in others:
            ratio: dict[str, Any] = {"ours": name, "other": other}
            for scope in ("layer", "step"):
                for statistic, key in (("medians", "host_ms"), ("minima", "least_host_ms")):
                    if results[other][scope].get(key, 0) > 0:
                        ratio[f"{scope}_{statistic}"] = results[name][scope][key] / results[other][scope][key]
            ratios.append(ratio)
    return ratios
