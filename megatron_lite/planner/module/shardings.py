"""Dims mappings: for each dimension of a tensor, the mesh axis that splits it, or -1 for none."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from megatron_lite.errors import ConfigError
from megatron_lite.planner.module.graph import ModuleGraph, Operator

REPLICATED = -1

Mapping = tuple[int, ...]


class Sharding(NamedTuple):
    """One way to run an operator.

    Attributes:
        split: The mesh axes that share out its work. The gradient of an input that one leaves whole is summed over it.
        summed: Those over which its result is a sum.
        stage: Its pipeline stage.
    """

    inputs: tuple[Mapping, ...]
    outputs: tuple[Mapping, ...]
    split: tuple[int, ...] = ()
    summed: tuple[int, ...] = ()
    stage: int = 0


def _sharding(graph: ModuleGraph, op: Operator, axis_of: dict[Hashable, int], mesh: Sequence[int]) -> Sharding | None:
    """None if a split does not divide."""
    mappings = []
    for name, labels in zip(
        (*op.inputs, *op.outputs), (*op.rule.inputs, *[op.rule.output] * len(op.outputs)), strict=True
    ):
        shape = graph.values[name].shape
        mapping = tuple(axis_of.get(label, REPLICATED) for label in labels or (None,) * len(shape))
        if any(axis != REPLICATED and size % mesh[axis] for axis, size in zip(mapping, shape, strict=True)):
            return None
        mappings.append(mapping)
    summed = sorted(axis for label, axis in axis_of.items() if label not in op.rule.output)
    count = len(op.inputs)
    return Sharding((*mappings[:count],), (*mappings[count:],), (*sorted(axis_of.values()),), (*summed,))


def enumerate_shardings(graph: ModuleGraph, mesh: Sequence[int], pipelined: bool = False) -> dict[str, list[Sharding]]:
    """Every valid way to run each operator on a mesh, by its name. The first is the replicated one.

    If `pipelined`, the mesh's first axis numbers the stages, and splits no tensor.
    """
    axes = [axis for axis in range(1 if pipelined else 0, len(mesh)) if mesh[axis] > 1]
    found = {}
    for op in graph.operators:
        labels = list(dict.fromkeys([None, *itertools.chain(op.rule.output, *op.rule.inputs)]))
        options = []
        for chosen in itertools.product(labels, repeat=len(axes)):
            axis_of = {label: axis for axis, label in zip(axes, chosen, strict=True) if label is not None}
            if len(axis_of) == len(chosen) - chosen.count(None) and (sharding := _sharding(graph, op, axis_of, mesh)):
                options.append(sharding)
        found[op.name] = [option._replace(stage=n) for n in range(mesh[0] if pipelined else 1) for option in options]
    return found


def check_mappings(graph: ModuleGraph, mesh: Sequence[int], mappings: dict[str, Mapping]) -> None:
    for name, mapping in mappings.items():
        if name not in graph.values:
            raise ConfigError(f"The graph has no tensor {name!r}. Its names are the keys of `graph.values`.")
        shape = graph.values[name].shape
        axes = [axis for axis in mapping if axis != REPLICATED]
        valid = len(mapping) == len(shape) and len(set(axes)) == len(axes) and set(axes) <= set(range(len(mesh)))
        if not valid or any(
            axis != REPLICATED and size % mesh[axis] for axis, size in zip(mapping, shape, strict=True)
        ):
            raise ConfigError(
                f"{mapping} is no dims mapping of {name}, of shape {list(shape)}, on the mesh {tuple(mesh)}. Give each "
                "dimension -1, or an axis of its own that divides it."
            )


def propagate_shardings(graph: ModuleGraph, mesh: Sequence[int], mappings: dict[str, Mapping]) -> bool:
    """Spread `mappings`, by tensor name, forward and backward through the rules. Returns whether anything changed.

    It fills the dict in place, up to a fixed point: afterwards every tensor has a mapping. A split is only ever
    added, so where two disagree both stay, and the tensor is resharded between them.
    """
    check_mappings(graph, mesh, mappings)
    before = dict(mappings)
    for name, value in graph.values.items():
        mappings[name] = tuple(mappings.get(name, (REPLICATED,) * len(value.shape)))
    while sum(_propagate_through(graph, op, mesh, mappings) for op in (*graph.operators, *graph.operators[::-1])):
        pass
    return mappings != before


def _propagate_through(graph: ModuleGraph, op: Operator, mesh: Sequence[int], mappings: dict[str, Mapping]) -> bool:
    names = (*op.inputs, *op.outputs)
    axis_of = dict[Hashable, int]()
    for name, labels in zip(names, (*op.rule.inputs, *[op.rule.output] * len(op.outputs)), strict=True):
        for label, axis in zip(labels, mappings[name], strict=False):
            new = label is not None and axis != REPLICATED and label not in axis_of and axis not in axis_of.values()
            if new and _sharding(graph, op, axis_of | {label: axis}, mesh):
                axis_of[label] = axis
    sharding = _sharding(graph, op, axis_of, mesh)
    changed = False
    assert sharding is not None, "every split was tried before it was added"
    for name, wanted in zip(names, (*sharding.inputs, *sharding.outputs), strict=True):
        known = mappings[name]
        mappings[name] = tuple(
            new if old == REPLICATED and new not in known else old for old, new in zip(known, wanted, strict=True)
        )
        changed |= mappings[name] != known
    return changed
