"""Picks a module's mesh, its stages and each operator's sharding."""

from __future__ import annotations

import heapq
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor, nn

from megatron_lite.display import format_bytes, format_table
from megatron_lite.errors import ConfigError
from megatron_lite.layout import balance_stages
from megatron_lite.planner.hardware import Hardware, load_hardware
from megatron_lite.planner.meshes import enumerate_meshes
from megatron_lite.planner.module.costs import OperatorCosts
from megatron_lite.planner.module.graph import ModuleGraph, trace_module
from megatron_lite.planner.module.shardings import (
    REPLICATED,
    Mapping,
    Sharding,
    enumerate_shardings,
    propagate_shardings,
)

# Assignments of the live tensors that the search keeps at each operator. With no more than this it is exact.
_BEAM = 128


@dataclass(frozen=True)
class ModulePlan:
    """If `pipelined`, the first axis of `mesh` numbers the stages. `seconds` is for forward, backward and Adam."""

    graph: ModuleGraph = field(repr=False)
    mesh: tuple[int, ...]
    pipelined: bool
    microbatches: int
    shardings: dict[str, Sharding] = field(repr=False)
    seconds: float
    memory_bytes: int
    fits: bool

    @property
    def mappings(self) -> dict[str, Mapping]:
        """Each tensor's dims mapping, as it is made or stored. Parameters have their names in the module."""
        operators = self.graph.operators
        return {n: m for op in operators for n, m in zip(op.outputs, self.shardings[op.name].outputs, strict=True)}

    @property
    def without_rule(self) -> list[str]:
        """The operators that run whole on every rank for lack of a rule."""
        return [str(op.node.target) for op in self.graph.operators if op.basis == "none"]

    def __str__(self) -> str:
        rows = [["tensor", "operator", "shape", "dims mapping", "stage", ""]]
        for op in self.graph.operators:
            sharding = self.shardings[op.name]
            note = {"none": "no rule: replicated", "batch": "no rule: by batch"}.get(op.basis, "")
            note = f"summed over {list(sharding.summed)}" if sharding.summed else note
            shape = self.graph.values[op.outputs[0]].shape
            rows.append([op.name, op.kind, *map(str, (list(shape), list(sharding.outputs[0]), sharding.stage)), note])
        mesh = f"{self.mesh}, pipelined" if self.pipelined else self.mesh
        heading = f"Mesh {mesh}: {1000 * self.seconds:.3g} ms a step"
        return "\n".join([f"{heading}, {format_bytes(self.memory_bytes)} a rank.", *format_table(rows)])


def plan_module(
    module: nn.Module,
    inputs: Tensor | Sequence[Tensor],
    ranks: int | Sequence[int],
    hardware: Hardware | str | os.PathLike[str] = "h100-sxm",
    *,
    pipelined: bool | None = None,
    microbatches: int = 1,
    fixed: dict[str, Mapping] | None = None,
) -> ModulePlan:
    """The cheapest plan that fits, for inputs of these shapes.

        plan = plan_module(module, ids, ranks=4)
        sharded = apply_plan(module, plan)

    Args:
        module: Is traced by `torch.export`, in its present mode. It may be on the meta device.
        inputs: Examples of its positional arguments.
        ranks: Their number, or one mesh of them.
        hardware: A shipped profile's name, a file's path, or a `Hardware`.
        pipelined: By default plans of both kinds compete.
        microbatches: Cuts every input along its first dimension. That is right only if the samples are independent.
            Outputs are joined along theirs, and a scalar becomes one value for each micro-batch.
        fixed: Dims mappings to keep, by tensor name. The splits that they propagate are kept too.
    """
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    hardware = load_hardware(hardware)
    batch = inputs
    if microbatches != 1:
        if microbatches < 1 or any(not tensor.dim() or len(tensor) % microbatches for tensor in inputs):
            raise ConfigError(f"microbatches={microbatches} must divide the first dimension of every input.")
        inputs = tuple(tensor.detach().chunk(microbatches)[0].requires_grad_(tensor.requires_grad) for tensor in inputs)
    if fixed and isinstance(ranks, int):
        raise ConfigError(f"Fixed mappings name the axes of one mesh. Give it in place of the count, as in ({ranks},).")
    meshes = enumerate_meshes(ranks) if isinstance(ranks, int) else [tuple(ranks)]
    if not all(mesh and min(mesh) >= 1 for mesh in meshes):
        raise ConfigError(f"The mesh {ranks} needs at least one axis, and at least one rank along each.")
    graph = trace_module(module, *inputs)
    if microbatches != 1:
        _check_parts_join(graph, trace_module(module, *batch), microbatches)
    kinds = [False] if fixed else [False, True]
    if pipelined is not None:
        kinds = [pipelined]
    plans = [
        _plan_on(graph, mesh, hardware, fixed or {}, pipelined=kind, microbatches=microbatches)
        for mesh in meshes
        for kind in kinds
    ]
    best = min(plans, key=lambda plan: (0 if plan.fits else plan.memory_bytes, plan.seconds))
    if best.without_rule:
        names = ", ".join(dict.fromkeys(best.without_rule))
        warnings.warn(f"These operators have no sharding rule, so they are replicated: {names}.", stacklevel=2)
    if not best.fits:
        warnings.warn(
            f"No plan fits in memory: the least takes {format_bytes(best.memory_bytes)} a rank.", stacklevel=2
        )
    return best


def _check_parts_join(part: ModuleGraph, whole: ModuleGraph, count: int) -> None:
    if any("batch_norm" in op.kind for op in part.operators) and part.updates:
        raise ConfigError(
            "Batch norm mixes the samples of a batch, so micro-batches would change it. Use microbatches=1."
        )
    for small, large in zip(part.results, whole.results, strict=True):
        shape = part.values[small].shape if isinstance(small, str) else ()
        if shape and whole.values[large].shape != (count * shape[0], *shape[1:]):
            raise ConfigError(
                f"The output {small} does not have the samples along its first dimension, so those of micro-batches "
                "cannot be joined. Put the batch first, or use microbatches=1."
            )


def _plan_on(
    graph: ModuleGraph,
    mesh: tuple[int, ...],
    hardware: Hardware,
    fixed: dict[str, Mapping],
    *,
    pipelined: bool,
    microbatches: int,
) -> ModulePlan:
    costs = OperatorCosts(graph, mesh, hardware)
    options = enumerate_shardings(graph, mesh, pipelined)
    options = {name: [option for option in some if option.stage == 0] for name, some in options.items()}
    if fixed:
        options = _restricted(graph, mesh, options, fixed)
    # If the fastest plan is too large, bytes get a price, and a higher one each time.
    for price in (0.0, *(hardware.memory_seconds(10.0**power, 0) for power in range(5))):
        path = _cheapest(graph, options, costs, microbatches, price)
        plan = _assemble(graph, mesh, path, costs, hardware, pipelined=pipelined, microbatches=microbatches)
        if plan.fits:
            break
    return plan


def _restricted(
    graph: ModuleGraph, mesh: tuple[int, ...], options: dict[str, list[Sharding]], fixed: dict[str, Mapping]
) -> dict[str, list[Sharding]]:
    implied = dict(fixed)
    kept = {}
    propagate_shardings(graph, mesh, implied)
    for op in graph.operators:
        name = op.outputs[0]
        exact = [option for option in options[op.name] if option.outputs[0] == tuple(fixed.get(name, ()))]
        if name in fixed and not exact:
            raise ConfigError(f"{op.kind} cannot give {name} the dims mapping {fixed[name]}. Fix another tensor's.")
        alike = [
            option
            for option in options[op.name]
            if all(axis in (REPLICATED, made) for axis, made in zip(implied[name], option.outputs[0], strict=True))
        ]
        kept[op.name] = exact if name in fixed else alike or options[op.name]
    return kept


def _cheapest(
    graph: ModuleGraph, options: dict[str, list[Sharding]], costs: OperatorCosts, microbatches: int, price: float
) -> list[tuple[Sharding, float]]:
    """Each operator's sharding and seconds, by dynamic programming over the mappings of the tensors still needed."""
    last_read = {name: index for index, op in enumerate(graph.operators) for name in op.inputs}
    reshard = cache(costs.reshard)
    kept = set(graph.kept)
    live: list[str] = []
    # For each assignment of the live tensors: the least total, and its choices as a linked list.
    beam: dict[tuple[Mapping, ...], tuple[float, Any]] = {(): (0.0, None)}
    for index, op in enumerate(graph.operators):
        read = [live.index(name) for name in op.inputs]
        live += op.outputs
        staying = [place for place, name in enumerate(live) if last_read.get(name, -1) > index]
        following: dict[tuple[Mapping, ...], tuple[float, Any]] = {}
        for option in options[op.name]:
            own = costs.operator(op, option)
            for name, made in zip(op.outputs, option.outputs, strict=True):
                whole = (REPLICATED,) * len(made)
                gathering = reshard(name, made, whole) if name in kept else 0.0
                cutting = reshard(name, whole, made) if op.kind == "input" else 0.0
                own += gathering + cutting
            times = 1 if op.kind == "state" else microbatches
            weight = price * costs.memory(op, option)
            for held, (total, choices) in beam.items():
                seconds = own + sum(map(reshard, op.inputs, (held[place] for place in read), option.inputs))
                after = held + option.outputs
                key = tuple(after[place] for place in staying)
                total = total + times * seconds + weight
                if key not in following or total < following[key][0] * (1 - 1e-9):
                    following[key] = total, (option, seconds, choices)
        live = [live[place] for place in staying]
        # A parameter's choice shows its worth only at the operator that reads it.
        beam = following
        if op.inputs or len(beam) > _BEAM**2:
            width = _BEAM if op.inputs else _BEAM**2
            beam = dict(heapq.nsmallest(width, beam.items(), key=lambda item: item[1][0]))
    path = []
    choices = beam[()][1]
    while choices:
        *choice, choices = choices
        path.append((choice[0], choice[1]))
    return path[::-1]


def _assemble(
    graph: ModuleGraph,
    mesh: tuple[int, ...],
    path: list[tuple[Sharding, float]],
    costs: OperatorCosts,
    hardware: Hardware,
    *,
    pipelined: bool,
    microbatches: int,
) -> ModulePlan:
    """Cut the operators into stages of even time, each with the parameters that it reads first."""
    operators = graph.operators
    depth = mesh[0] if pipelined else 1
    starts = [n for n, op in enumerate(operators) if n == 0 or operators[n - 1].node is not None]
    runs = [range(*ends) for ends in zip(starts, [*starts[1:], len(operators)], strict=True)]
    counts = balance_stages([round(1e9 * sum(path[n][1] for n in run)) + 1 for run in runs], depth)
    stage_of = [stage for stage, count in enumerate(counts) for _ in range(count)]
    shardings = {operators[n].name: path[n][0]._replace(stage=stage_of[i]) for i, run in enumerate(runs) for n in run}

    passes = [0.0] * depth
    updates = [0.0] * depth
    memory = [0.0] * depth
    for op, (option, seconds) in zip(operators, path, strict=True):
        stage = shardings[op.name].stage
        is_state = op.kind == "state"
        (updates if is_state else passes)[stage] += seconds
        memory[stage] += costs.memory(op, option) * (1 if is_state else microbatches)
    made = {
        name: mapping for op in operators for name, mapping in zip(op.outputs, shardings[op.name].outputs, strict=True)
    }
    for stage in range(depth - 1):
        for name in crossing(graph, shardings, stage):
            messages = 2 if graph.values[name].needs_grad else 1
            passes[stage] += messages * costs.transfer("send", costs.local_bytes(name, made[name]), 0)
    shared = 0.0
    if pipelined:  # Every stage gets the results.
        shared = sum(costs.transfer("all_gather", graph.values[name].nbytes, 0) for name in graph.kept)
    seconds = sum(passes) + (microbatches - 1) * max(passes) + max(updates) + microbatches * shared
    peak = math.ceil(max(memory))
    return ModulePlan(graph, mesh, pipelined, microbatches, shardings, seconds, peak, peak <= hardware.memory_bytes)


def crossing(graph: ModuleGraph, shardings: dict[str, Sharding], stage: int) -> list[str]:
    """The tensors that `stage` hands to the next."""
    needed = {name for op in graph.operators if shardings[op.name].stage > stage for name in op.inputs} | {*graph.kept}
    return [
        name for op in graph.operators if shardings[op.name].stage <= stage for name in op.outputs if name in needed
    ]
