"""Plausible values for each of the product's reads from the device, which computes none."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.utils.checkpoint

from null_gpu import library
from null_gpu.build import NullGpuError
from null_gpu.events import Readback

# The host put these on the device itself, and small copies and all-gathers are really made.
_INTACT = (
    "barrier",
    "busy seconds",
    "loss scale",
    "message length",
    "messages",
    "peak memory",
    "replica digests",
    "seed",
)
_CONSTANTS = {
    "chosen token": ord("A"),
    "optimizer steps": 1,
    "stop requests": 0,
    "summed loss": 1.0,
    "weight norm": 1.0,
}
# A step's other named entries count the ranks that want to stop or are still saving, and are 0.
_MEASURED = ("loss", "tokens", "loss_scale", "gradient_squares", "balancing_loss", "z_loss")


class Answers:
    """An interceptor for `megatron_lite.readback`. It also puts a `Readback` in the trace.

    Args:
        skew: The standard deviation of the experts' loads, as a fraction of their mean.
        load: This rank's experts receive so many times the tokens that they would otherwise.
    """

    def __init__(self, *, skew: float = 0.0, load: float = 1.0) -> None:
        self._skew = skew
        self._load = load
        self._random = np.random.default_rng(0)

    def __call__(self, what: str, values: Any, /, **facts: Any) -> Any:
        library.trace_text(Readback, what)
        if what in _INTACT:
            return values
        if what in _CONSTANTS:
            return _CONSTANTS[what]
        if what == "step result":
            return _finite_step(values, facts["names"])
        if what == "step results":
            return [_finite_step(row, facts["names"]) for row in values]
        if what == "chosen tokens":
            return [_CONSTANTS["chosen token"]] * len(values)
        if what == "expert loads":
            return np.ones(np.shape(values), dtype=int).tolist()
        if what in ("gradient norms", "norms by layer"):
            return np.ones(np.shape(values)).tolist()
        if what == "expert counts":
            return self._expert_counts(values, facts["rows"])
        raise NullGpuError(f"The null GPU has no answer to the read of {what!r}. Add one to {__file__}.")

    def _expert_counts(self, values: Any, rows: int) -> list[Any]:
        """`[2, ranks, local experts]`: the `rows` that this rank sends to each expert, and those that it receives."""
        _, ranks, local = np.shape(values)
        # A recomputed layer must route as it did the first time, and nothing here tells which layer is asking.
        random = np.random.default_rng(0) if _is_under_recompute() else self._random
        shares = np.full(ranks * local, 1 / (ranks * local))
        if self._skew:
            shares = random.dirichlet(np.full(ranks * local, self._skew**-2))
        sent = random.multinomial(rows, shares).reshape(ranks, local)
        if ranks == 1:  # A rank that is alone receives just what it sends.
            return [sent.tolist(), sent.tolist()]
        from_each_rank = (sent[0] * self._load).astype(int)
        return [sent.tolist(), [from_each_rank.tolist()] * ranks]


def _finite_step(values: list[float], names: Sequence[str]) -> list[float]:
    expert_loads = [1.0] * (len(values) - len(names))
    return [1.0 if name in _MEASURED else 0.0 for name in names] + expert_loads


def _is_under_recompute() -> bool:
    """True in both runs of a function under torch's `checkpoint`."""
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame, _ in traceback.walk_stack(None))
