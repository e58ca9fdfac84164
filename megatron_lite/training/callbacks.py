"""A user's code inside the training loop, and what it may ask of the run."""

from __future__ import annotations

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch

from megatron_lite import readback
from megatron_lite.engine.result import StepResult
from megatron_lite.errors import ConfigError
from megatron_lite.storage import Location
from megatron_lite.training.from_flags import Engine
from megatron_lite.training.report import RECORD_KEYS

_ARGUMENTS = {
    "after_step": ("run", "result"),
    "after_evaluation": ("run", "split", "loss"),
    "after_save": ("run", "path"),
}


class Run:
    """What `train` hands to each callback. Any ranks may call its methods: one, some or all.

    Attributes:
        engine: This rank's engine, with `iteration`, `model` and `context`.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._stop_reason: str | None = None

    def log(self, **metrics: SupportsFloat) -> None:
        """Add numbers to the console, the metrics file and TensorBoard, as in `run.log(accuracy=0.9)`.

        From `after_step` they join the next training line, as means over its steps. From the other callbacks they
        get a line of their own at once. What several ranks log under one name is averaged.
        """
        for name, value in metrics.items():
            if name in RECORD_KEYS or re.fullmatch(r"mtp_\d+_loss", str(name)):
                raise ConfigError(f"The run logs {name!r} itself. Give your metric another name.")
            if not isinstance(value, SupportsFloat) or math.prod(getattr(value, "shape", ())) != 1:
                raise ConfigError(f"The metric {name!r} is a {type(value).__name__}, but must be one number.")
            self._metrics[name].append(float(value.item() if hasattr(value, "item") else value))

    def stop(self, reason: str = "a callback asked for it") -> None:
        """Have every rank save and return from `train`, before another step.

        Args:
            reason: For the notice "Stopping after iteration N: REASON."
        """
        self._stop_reason = str(reason) or "a callback asked for it"


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """The functions that `train` was given."""

    after_step: Callable[[Run, StepResult], object] | None = None
    after_evaluation: Callable[[Run, str, float], object] | None = None
    after_save: Callable[[Run, Location], object] | None = None

    def __post_init__(self) -> None:
        for name in self.given():
            _check_signature(name, getattr(self, name))

    def given(self) -> list[str]:
        return [name for name in _ARGUMENTS if getattr(self, name) is not None]


def _check_signature(name: str, function: Any) -> None:
    """Now, since the first evaluation or save may be hours away."""
    wanted = f"`{name}` must be a function of ({', '.join(_ARGUMENTS[name])})"
    if not callable(function):
        raise ConfigError(f"{wanted}, but is a {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(*_ARGUMENTS[name])
    except TypeError:
        raise ConfigError(f"{wanted}, but takes {signature}.") from None


class CallbackRunner:
    """Calls the callbacks, and has the ranks agree on what those asked for. All ranks use it together.

    Attributes:
        stop_reason: The same on every rank.
    """

    def __init__(self, callbacks: Callbacks, engine: Engine, report: Callable[[dict[str, float]], None]) -> None:
        self._callbacks = callbacks
        self._world = engine.context.world
        self._report = report
        self._run = Run(engine)
        self.stop_reason: str | None = None

    def after_step(self, result: StepResult) -> None:
        if self._callbacks.after_step is not None:
            self._callbacks.after_step(self._run, result)
            self._agree_on_stopping()

    def after_evaluation(self, split: str, loss: float) -> None:
        self._call_and_report(self._callbacks.after_evaluation, split, loss)

    def after_save(self, path: Location) -> None:
        self._call_and_report(self._callbacks.after_save, path)

    def take_step_metrics(self) -> dict[str, float]:
        """The means of what `after_step` has logged since the last call."""
        return {} if self._callbacks.after_step is None else self._take_metrics()

    def _call_and_report(self, callback: Callable[..., object] | None, *arguments: object) -> None:
        if callback is None:
            return
        of_steps = self._run._metrics  # These still wait for the next training line.
        self._run._metrics = defaultdict(list)
        callback(self._run, *arguments)
        if metrics := self._take_metrics():
            self._report(metrics)
        self._run._metrics = of_steps
        self._agree_on_stopping()

    def _take_metrics(self) -> dict[str, float]:
        mine = {name: sum(values) / len(values) for name, values in self._run._metrics.items()}
        self._run._metrics.clear()
        by_name = defaultdict(list)
        for metrics in self._world.all_gather_json(mine):
            for name, value in metrics.items():
                by_name[name].append(value)
        return {name: sum(values) / len(values) for name, values in by_name.items()}

    def _agree_on_stopping(self) -> None:
        mine = self._run._stop_reason
        requests = torch.full((1,), int(mine is not None), device=self._world.device)
        self._world.all_reduce(requests)
        if readback.read(requests[0], "stop requests"):
            self.stop_reason = next(filter(None, self._world.all_gather_json(mine)))
