"""Plays a trace on its streams under a cost model. The result is a model of GPU time, and no measurement."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.cuda.activities import Activity, HostWait, Launch, Record, Transfer, Wait
from benchmarks.cuda.cost_model import CostModel


class Times(NamedTuple):
    """Modelled seconds: from start to end, and the sums of the kernels' and the transfers' own times."""

    total: float
    compute: float
    traffic: float

    @property
    def exposed_share(self) -> float | None:
        """The share of the transfers' time in which no kernel runs. Only for a replay without host time."""
        if not self.traffic:
            return None
        return min(max((self.total - self.compute) / self.traffic, 0.0), 1.0)


class _Resource:
    """The multiprocessors, or a link: busy with one thing at a time.

    Work that is issued later may be ready sooner, on another stream. It then fills the gaps that earlier work left.
    """

    def __init__(self) -> None:
        self._gap_starts = [0.0]
        self._gap_ends = [math.inf]

    def use(self, ready: float, seconds: float) -> float:
        """Takes the first free `seconds` from `ready` on, and returns when they end."""
        index = bisect_right(self._gap_ends, ready)
        while True:
            if self._gap_starts[index] < ready:
                self._gap_starts.insert(index + 1, ready)
                self._gap_ends.insert(index, ready)
                index += 1
            start = self._gap_starts[index]
            if start + seconds < self._gap_ends[index]:
                self._gap_starts[index] = start + seconds
                return start + seconds
            end = self._gap_ends.pop(index)
            del self._gap_starts[index]
            if start + seconds == end:
                return end
            seconds -= end - start


class Replay:
    """One GPU and its host, which spends `host_seconds` before each launch and transfer."""

    def __init__(self, model: CostModel, host_seconds: float = 0.0) -> None:
        self._model = model
        self._host_seconds = host_seconds
        self._host = 0.0
        self._streams: dict[int, float] = defaultdict(float)
        self._events: dict[int, float] = defaultdict(float)
        self._resources: dict[str, _Resource] = defaultdict(_Resource)
        self._compute = 0.0
        self._traffic = 0.0

    def play(self, activities: Iterable[Activity]) -> Times:
        """Goes on from what was played before, and returns the times of all of it."""
        for activity in activities:
            match activity:
                case Launch():
                    seconds = self._model.launch_seconds(activity)
                    self._compute += seconds
                    self._run(activity.stream, "multiprocessors", seconds)
                case Transfer():
                    seconds = self._model.transfer_seconds(activity)
                    self._traffic += seconds
                    self._run(activity.stream, "network" if activity.ports else "nvlink", seconds)
                case Record(stream, event):
                    self._events[event] = self._streams[stream]
                case Wait(stream, event):
                    self._streams[stream] = max(self._streams[stream], self._events[event])
                case HostWait(None, None):
                    self._host = self._end()
                case HostWait(None, event):
                    self._host = max(self._host, self._events[event])
                case HostWait(stream, None):
                    self._host = max(self._host, self._streams[stream])
                case _:
                    raise ValueError(f"Cannot replay {activity!r}.")
        return Times(self._end(), self._compute, self._traffic)

    def _run(self, stream: int, resource: str, seconds: float) -> None:
        self._host += self._host_seconds
        ready = max(self._host, self._streams[stream])
        self._streams[stream] = self._resources[resource].use(ready, seconds)

    def _end(self) -> float:
        return max([self._host, *self._streams.values()])


def steady_step(first: list[Activity], second: list[Activity], model: CostModel, host_seconds: float = 0.0) -> Times:
    """What the second of two consecutive steps adds, so that work may hide behind the next step as in a long run.

    Args:
        host_seconds: The host's time for a whole step, which is spread evenly over its launches and transfers.
    """
    issued = sum(isinstance(activity, Launch | Transfer) for activity in second)
    replay = Replay(model, host_seconds / max(issued, 1))
    before = replay.play(first)
    after = replay.play(second)
    return Times(after.total - before.total, after.compute - before.compute, after.traffic - before.traffic)
