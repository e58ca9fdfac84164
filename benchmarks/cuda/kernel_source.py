"""Reads from a Triton kernel's text which of its pointers it loads and stores through, and how much at most."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass

_VALUE = re.compile(r"%[\w.$-]+")
_MEMORY_OPERATION = re.compile(r"\btt\.(load|store|atomic_rmw|atomic_cas)\b[^%]*(%[\w.$-]+)")
_POINTER_BLOCK = re.compile(r"tensor<((?:\d+x)+)!tt\.ptr")
_LOOP_VARIABLE = re.compile(r"(%[\w.$-]+) = (%[\w.$-]+)")


@dataclass
class Access:
    """The most elements that go through one pointer. Infinite where a loop leaves that open."""

    loaded: float = 0
    stored: float = 0


def accesses_in_ir(ir: str) -> list[Access] | None:
    """What one program does through each pointer argument, in order, from Triton's intermediate representation.

    None if the kernel reaches memory in another way, such as through addresses that it reads from a table.
    """
    header, _, body = ir.partition("tt.func public")[2].partition("\n")
    if "tensordesc" in ir:
        return None
    arguments = {name: Access() for name in re.findall(r"(%[\w.$-]+): !tt\.ptr", header)}
    origins = {name: {name} for name in arguments}
    regions_are_loops: list[bool] = []
    for line in map(str.strip, body.splitlines()):
        if operation := _MEMORY_OPERATION.search(line):
            kind, pointer = operation.groups()
            if not origins.get(pointer):
                return None
            elements = math.inf if any(regions_are_loops) else _block_elements(line)
            for name in origins[pointer]:
                if kind != "store":
                    arguments[name].loaded += elements
                if kind != "load":
                    arguments[name].stored += elements
        elif "!tt.ptr" in line:
            _follow_pointers(line, origins)
        if line.startswith("}") and regions_are_loops:
            regions_are_loops.pop()
        if line.endswith("{"):
            regions_are_loops.append(bool(re.search(r"scf\.(for|while)\b|^} do", line)))
    return list(arguments.values())


def _block_elements(line: str) -> int:
    block = _POINTER_BLOCK.search(line)
    if block is None:
        return 1
    return math.prod(int(size) for size in block[1].rstrip("x").split("x"))


def _follow_pointers(line: str, origins: dict[str, set[str]]) -> None:
    """Notes which arguments the values that this line defines may point into."""
    if line.startswith("%"):
        result, *operands = _VALUE.findall(line)
        origins[result] = set().union(*(origins.get(operand, ()) for operand in operands))
    for variable, start in _LOOP_VARIABLE.findall(line):
        origins[variable] = origins.get(start, set())


def accesses_in_inductor_source(source: str) -> dict[str, Access]:
    """What a generated kernel does through each pointer, by name, at one point of its iteration space."""
    loads = Counter(re.findall(r"tl\.(?:load|atomic_\w+)\((\w+)", source))
    stores = Counter(re.findall(r"tl\.(?:store|atomic_\w+)\((\w+)", source))
    return {name: Access(loads[name], stores[name]) for name in loads | stores}
