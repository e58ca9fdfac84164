"""What operators and the traffic between them cost in a training step, on the planner's hardware model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.module.graph import ModuleGraph, Operator
from megatron_lite.planner.module.rules import RESHAPES
from megatron_lite.planner.module.shardings import REPLICATED, Mapping, Sharding

_VIEWS = {*RESHAPES, "transpose", "permute", "t", "expand", "alias", "detach", "slice", "select", "split", "chunk"}
# With Adam a parameter comes with its gradient and two moments, and a step passes eight times over such a tensor.
_PARAMETER_COPIES = 4
_UPDATE_PASSES = 8


class OperatorCosts:
    def __init__(self, graph: ModuleGraph, mesh: Sequence[int], hardware: Hardware) -> None:
        self._values = graph.values
        self._mesh = mesh
        self._hardware = hardware

    def local_bytes(self, name: str, mapping: Mapping) -> float:
        return self._values[name].nbytes / math.prod(self._mesh[axis] for axis in mapping if axis != REPLICATED)

    def transfer(self, op: str, nbytes: float, axis: int) -> float:
        """The last axis of a mesh is the one of neighbouring ranks."""
        return self._hardware.transfer_seconds(op, nbytes, self._mesh[axis], math.prod(self._mesh[axis + 1 :]))

    def reshard(self, name: str, held: Mapping, wanted: Mapping) -> float:
        """A gather for each split that goes. One that comes is a slice, whose backward is a gather."""
        common = tuple(old if old == new else REPLICATED for old, new in zip(held, wanted, strict=True))
        axes = [axis for axis in held if axis not in (*common, REPLICATED)]
        if self._values[name].needs_grad:
            axes += [axis for axis in wanted if axis not in (*common, REPLICATED)]
        return sum(self.transfer("all_gather", self.local_bytes(name, common), axis) for axis in axes)

    def operator(self, op: Operator, sharding: Sharding) -> float:
        """Forward and backward, with its own collectives. For a parameter, the optimizer's update."""
        hardware = self._hardware
        trained = self._values[op.outputs[0]].needs_grad
        sizes = list(map(self.local_bytes, (*op.inputs, *op.outputs), (*sharding.inputs, *sharding.outputs)))
        if not op.inputs:
            return hardware.memory_seconds(_UPDATE_PASSES * sizes[0], 0) if op.kind == "state" and trained else 0.0
        flops = op.rule.flops / math.prod(self._mesh[axis] for axis in sharding.split)
        peak = hardware.peak_flops(self._values[op.outputs[0]].dtype.itemsize) * hardware.gemm_efficiency
        moved = 2 * sizes[-1] if op.kind == "embedding" else sum(sizes)
        passes = 1
        if op.kind in _VIEWS:
            passes = 0
        elif trained:  # A product's backward is two products.
            passes = 3 if flops else 2
        seconds = passes * (flops / peak + hardware.memory_seconds(moved))
        seconds += sum(self.transfer("all_reduce", sizes[-1], axis) for axis in sharding.summed)
        for name, mapping, size in zip(op.inputs, sharding.inputs, sizes, strict=False):
            if self._values[name].needs_grad:
                seconds += sum(
                    self.transfer("all_reduce", size, axis) for axis in sharding.split if axis not in mapping
                )
        return seconds

    def memory(self, op: Operator, sharding: Sharding) -> float:
        """As if backward needed every result."""
        if op.kind in _VIEWS:
            return 0.0
        size = sum(map(self.local_bytes, op.outputs, sharding.outputs))
        return size * _PARAMETER_COPIES if op.kind == "state" and self._values[op.name].needs_grad else size


Costs = OperatorCosts  # Its name in the first release.
