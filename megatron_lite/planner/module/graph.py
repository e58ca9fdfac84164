"""A module as a list of operators over named tensors, each operator with its rule."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from megatron_lite.errors import ConfigError
from megatron_lite.planner.module.rules import Labels, Rule, rule_for
from megatron_lite.planner.module.tracing import depends_on_mode, export, first_names
from megatron_lite.torch_private import schema_of, tree_leaves, tree_map_only

_MAX_PROBED_ELEMENTS = 1 << 24


class Value(NamedTuple):
    """One tensor of the graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Operator:
    """`kind` is "input", "state" (a parameter, buffer or constant), or the name of an ATen operator.

    Attributes:
        outputs: All take the same dims mapping.
        basis: "rule"; "batch", if a probe showed that it treats each row by itself; or "none": it is replicated.
    """

    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rule: Rule
    basis: str = "rule"
    node: Any = None


@dataclass(frozen=True)
class ModuleGraph:
    """Parameters keep their names in the module, and come just before their first reader.

    Attributes:
        names: Of each fx node's tensor.
        results: What the module returns, flattened: a tensor's name, or a constant inside a list.
        updates: For each buffer that forward changes, the tensor that replaces it.
        training: The mode that it holds for, or None if both are alike.
    """

    operators: tuple[Operator, ...]
    values: dict[str, Value]
    names: dict[Any, str]
    inputs: tuple[str, ...]
    results: tuple[Any, ...]
    updates: dict[str, str]
    program: Any
    training: bool | None

    @property
    def kept(self) -> list[str]:
        """The tensors that every rank needs whole at the end."""
        return list(dict.fromkeys([*(name for name in self.results if isinstance(name, str)), *self.updates.values()]))


def trace_module(module: nn.Module, *inputs: Tensor) -> ModuleGraph:
    """The graph for these inputs' shapes, in the module's present mode. Both may be on the meta device."""
    if not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise ConfigError("A module is planned for tensor inputs only. Bind its other arguments in a wrapper.")
    program = export(module, inputs)
    return _Builder(module, program, inputs).graph(
        module.training if depends_on_mode(module, inputs, program) else None
    )


class _Builder:
    def __init__(self, module: nn.Module, program: Any, examples: Sequence[Tensor]) -> None:
        self._program = program
        self._examples = list(examples)
        self._operators: list[Operator] = []
        self._values: dict[str, Value] = {}
        self._names: dict[Any, str] = {}
        self._inputs: list[str] = []
        self._unread: dict[str, Operator] = {}
        self._parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self._first_name = first_names(module)

    def graph(self, training: bool | None) -> ModuleGraph:
        signature = self._program.graph_signature
        nodes = list(self._program.graph.nodes)
        for node, spec in zip(nodes, signature.input_specs, strict=False):
            self._add_source(node, spec.target)
        for node in nodes[len(signature.input_specs) : -1]:
            if node.target is operator.getitem:
                self._names[node] = f"{node.args[0].name}[{node.args[1]}]"
            elif isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
                raise ConfigError("The module's forward reads a number from a tensor, as item() does. Keep the tensor.")
            elif node.op != "call_function" or not hasattr(node.target, "overloadpacket"):
                raise ConfigError(f"The planner cannot run {node.target}. Move it out of the module.")
            elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(node.meta.get("val"))):
                self._add_call(node)
        results = []
        updates = {}
        for spec, returned in zip(signature.output_specs, nodes[-1].args[0], strict=True):
            name = self._read(returned) if isinstance(returned, fx.Node) else [returned]
            if spec.kind.name == "USER_OUTPUT":
                results.append(name)
            elif spec.kind.name == "BUFFER_MUTATION":
                updates[self._first_name[spec.target]] = str(name)
            else:
                raise ConfigError(f"The module's forward changes {spec.target} in place. Change a copy instead.")
        operators = (*self._operators, *self._unread.values())
        return ModuleGraph(
            operators, self._values, self._names, (*self._inputs,), (*results,), updates, self._program, training
        )

    def _add_source(self, node: fx.Node, target: str | None) -> None:
        fake = node.meta["val"]
        parameter = self._parameters.get(target or "")
        name = self._first_name.get(target, target) if target else node.name
        if target is None:
            parameter = self._examples[len(self._inputs)]
            self._inputs.append(name)
        self._names[node] = name
        self._values[name] = Value(tuple(fake.shape), fake.dtype, parameter is not None and parameter.requires_grad)
        # Buffers stay whole, since forward may replace them.
        labels = tuple(None if parameter is None else dim for dim in range(fake.dim()))
        self._unread[name] = Operator(name, "state" if target else "input", (), (name,), Rule([], labels))

    def _read(self, node: fx.Node) -> str:
        name = self._names[node]
        if name in self._unread:
            self._operators.append(self._unread.pop(name))
        return name

    def _add_call(self, node: Any) -> None:
        read = [self._read(leaf) for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, fx.Node)]
        fake = node.meta["val"]
        several = isinstance(fake, list | tuple)
        results = {f"{node.name}[{n}]": t for n, t in enumerate(fake)} if several else {node.name: fake}
        results = {name: tensor for name, tensor in results.items() if tensor is not None}
        kind = node.target.overloadpacket.__name__
        needs_grad = kind != "detach" and any(self._values[name].needs_grad for name in read)
        for name, tensor in results.items():
            if not all(isinstance(size, int) for size in tensor.shape):
                raise ConfigError(f"The shape of {node.target}'s result depends on values, so it cannot be planned.")
            self._values[name] = Value(tuple(tensor.shape), tensor.dtype, needs_grad and tensor.is_floating_point())
        self._names[node] = node.name

        shapes, outs = ([self._values[name].shape for name in names] for names in (read, results))
        rule = rule_for(node.target, shapes, outs[0], arguments_of(node))
        basis = "rule"
        if rule is None and not several and (rows := self._batched_inputs(node, read)):
            labels: list[Labels] = [
                (0 if batched else None, *[None] * 8)[: len(s)] for batched, s in zip(rows, shapes, strict=True)
            ]
            rule = Rule(labels, (0, *[None] * (len(outs[0]) - 1)))
            basis = "batch"
        if rule is None:
            rule = Rule([(None,) * len(shape) for shape in shapes], ())
            basis = "none" if read else "rule"
        self._operators.append(Operator(node.name, kind, (*read,), (*results,), rule, basis, node))

    def _batched_inputs(self, node: Any, read: list[str]) -> list[bool] | None:
        """The default rule splits the first dimension. A try on random values tells whether that changes the result."""
        out = self._values[node.name].shape
        values = [self._values[name] for name in read]
        state = {op.name for op in self._operators if op.kind == "state"}
        rows = [name not in state and value.shape[:1] == out[:1] for name, value in zip(read, values, strict=True)]
        if not (out and out[0] > 1 and any(rows)) or sum(math.prod(v.shape) for v in values) > _MAX_PROBED_ELEMENTS:
            return None
        generator = torch.Generator().manual_seed(0)
        tensors = [
            torch.rand(v.shape, generator=generator, dtype=torch.float64).mul(2).to(_probe_dtype(v.dtype))
            for v in values
        ]

        def run(part: slice) -> Tensor:
            originals = [tensor[part] if batched else tensor for tensor, batched in zip(tensors, rows, strict=True)]
            given = iter(copies := [tensor.clone() for tensor in originals])
            args, kwargs = tree_map_only(fx.Node, lambda _: next(given), (node.args, node.kwargs))
            result = node.target(*args, **kwargs)
            if not all(map(torch.equal, originals, copies)):
                raise ValueError("It keeps running statistics.")
            return result

        try:
            with torch.random.fork_rng(devices=[]):
                whole = run(slice(None))
                parts = [run(slice(row, row + 1)) for row in range(out[0])]
            alike = torch.cat(parts).shape == whole.shape and torch.allclose(torch.cat(parts), whole, 1e-9, 1e-12)
        except (RuntimeError, IndexError, ValueError):
            return None
        return rows if alike else None


def _probe_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def arguments_of(node: Any) -> dict[str, Any]:
    """An ATen call's arguments by name, with their defaults."""
    schema = schema_of(node.target).arguments
    defaults = {entry.name: entry.default_value for entry in schema if entry.has_default_value()}
    return defaults | {entry.name: value for entry, value in zip(schema, node.args, strict=False)} | dict(node.kwargs)
