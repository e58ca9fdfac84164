"""When a layer's buckets are whole: gathered ahead of its passes, and reduced and freed behind them.

Every collective starts at a boundary between two units, which all ranks of a group reach in the same order whatever
their data. Nothing waits to see which gradients arrive, so an unused weight or an idle expert changes no order.

Autograd runs its nodes from the newest to the oldest. So when backward reaches a unit's output, it has finished every
later unit, and one hook on each output marks both boundaries.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from megatron_lite.optim.gradients import GradientReducer, Task
from megatron_lite.optim.layer_bucket import LayerBucket
from megatron_lite.schedule import Compute, Exchange, Pass

Role = Literal["embedding", "layer", "mtp", "head", "unused"]

# The unit that runs, and the next one.
_UNITS_HELD = 2


@dataclass(eq=False)
class Unit:
    """A part of the model whose buckets come and go together."""

    role: Role
    buckets: list[LayerBucket] = field(default_factory=list)

    def acquire(self) -> None:
        for bucket in self.buckets:
            bucket.acquire()

    def wait(self) -> None:
        for bucket in self.buckets:
            bucket.wait_for_weights()

    def release(self) -> None:
        for bucket in self.buckets:
            bucket.release()


class Residency:
    """Follows one rank's passes through its units.

    Args:
        stages: By virtual stage, each module with its unit, in forward order.
        prefetch: Gather a unit's weights behind the compute of the one before.
    """

    def __init__(
        self, stages: Mapping[int, Sequence[tuple[nn.Module, Unit]]], reducer: GradientReducer, *, prefetch: bool
    ) -> None:
        self._stages = {stage: [unit for _, unit in pairs] for stage, pairs in stages.items()}
        self._heads = {stage: unit for stage, units in self._stages.items() for unit in units if unit.role == "head"}
        self._reducer = reducer
        self._units_held = _UNITS_HELD if prefetch else 1
        self._held: list[Unit] = []
        # The step's uses of units, each with whether it is in backward, and how far the step has come.
        self._route: list[tuple[Unit, bool]] = []
        self._position = 0
        self._in_step = False
        self._in_backward = False
        self._differentiating: Unit | None = None
        self._recomputed: list[Unit] = []
        for pairs in stages.values():
            for module, unit in pairs:
                self._follow(module, unit)

    def _follow(self, module: nn.Module, unit: Unit) -> None:
        # Plain functions, so that a copy of the module does not copy the engine.
        module.register_forward_pre_hook(lambda *_: self._enter(unit))
        if unit.role != "head":
            module.register_forward_hook(lambda _module, _inputs, output: self._leave(unit, output))

    @contextmanager
    def step(self, program: Iterable[Compute | Exchange], *, training: bool) -> Iterator[None]:
        """Surrounds a rank's passes. Their `program` tells what to prefetch, from one pass to the next too."""
        skipped = ("unused",) if training else ("unused", "mtp")
        self._route = []
        for action in program:
            if isinstance(action, Compute) and action.kind is not Pass.BACKWARD_WEIGHT:
                units = [unit for unit in self._stages[action.stage] if unit.role not in skipped]
                if action.kind is Pass.FORWARD:
                    self._route += [(unit, False) for unit in units]
                else:  # A lookup's backward does not read the table.
                    self._route += [(unit, True) for unit in reversed(units) if unit.role != "embedding"]
        self._position = 0
        self._hold([])
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False
        self._hold([])

    @contextmanager
    def backward_pass(self, last: bool, deferred: list[Task] | None) -> Iterator[None]:
        """As `GradientReducer.backward_pass`, which it includes."""
        self._in_backward = True
        try:
            with self._reducer.backward_pass(last, deferred):
                yield
                self._finish_backward()
        finally:
            self._in_backward = False
            self._differentiating = None
            self._recomputed = []

    def enter_head(self, stage: int) -> None:
        """The head and its loss are several calls, so the passes mark where they begin and end."""
        self._enter(self._heads[stage])

    def leave_head(self, stage: int, objective: Tensor) -> None:
        self._leave(self._heads[stage], objective)

    def gather_all(self) -> None:
        """Make every weight whole, until the next step. All ranks call this together."""
        for units in self._stages.values():
            for unit in units:
                self._add(unit)

    def release_all(self) -> None:
        """Undo `gather_all`."""
        self._hold([])

    def most_whole_bytes(self) -> int:
        """A bound on the memory that comes and goes: that of two neighbouring units."""
        sizes = [
            sum(bucket.whole_bytes() for bucket in unit.buckets) for units in self._stages.values() for unit in units
        ]
        return max(map(sum, pairwise([0, *sizes])), default=0)

    def each_bucket_whole(self) -> Iterator[LayerBucket]:
        """Every bucket, with one unit's weights whole at a time. All ranks go through this together."""
        for units in self._stages.values():
            for unit in units:
                unit.acquire()
                unit.wait()
                yield from unit.buckets
                if unit not in self._held:
                    unit.release()

    def _enter(self, unit: Unit) -> None:
        if self._in_backward:
            # It is being recomputed, and stays for its own backward, which comes before any other run's.
            self._add(unit)
            self._recomputed.append(unit)
            self._reducer.recomputing = True
        elif self._in_step:
            self._advance(unit, backward=False)
        else:
            self._add(unit)

    def _leave(self, unit: Unit, output: Tensor) -> None:
        if self._in_backward or not self._in_step:
            return
        if unit.role != "embedding":  # There has been some compute to hide the last backward pass's traffic.
            self._reducer.finish_layer_reductions()
        if torch.is_grad_enabled() and output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(self._start_backward, unit))

    def _start_backward(self, unit: Unit, _gradients: object) -> None:
        if not self._in_backward:
            return
        self._finish_backward()
        self._differentiating = unit
        if unit.role != "embedding":
            self._advance(unit, backward=True)

    def _finish_backward(self) -> None:
        self._reducer.recomputing = False
        if self._differentiating is not None:
            self._reducer.reduce_layer(self._differentiating.buckets)
            self._recomputed = [unit for unit in self._recomputed if unit is not self._differentiating]
            self._differentiating = None

    def _advance(self, unit: Unit, *, backward: bool) -> None:
        """Hold `unit` and the next one on the route, and wait for `unit`."""
        self._position = self._route.index((unit, backward), self._position)
        wanted: list[Unit] = []
        for position in range(self._position, len(self._route)):
            upcoming, _ = self._route[position]
            if upcoming not in wanted:
                wanted.append(upcoming)
            if len(wanted) == self._units_held:
                break
        self._hold([*wanted, *(other for other in self._recomputed if other not in wanted)])
        unit.wait()

    def _hold(self, units: list[Unit]) -> None:
        for unit in self._held:
            if unit not in units:
                unit.release()
        self._held = units
        for unit in units:
            unit.acquire()

    def _add(self, unit: Unit) -> None:
        if unit not in self._held:
            self._held.append(unit)
            unit.acquire()
        unit.wait()
