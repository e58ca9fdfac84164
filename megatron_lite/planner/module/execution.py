"""Runs a module as its plan says.

A tensor that an axis leaves whole has the same value, and the same complete gradient, on all of that axis' ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from megatron_lite import parallel_state, rng
from megatron_lite.comm import Group, as_group, autograd
from megatron_lite.errors import ConfigError
from megatron_lite.planner.module.graph import Operator, arguments_of
from megatron_lite.planner.module.rules import CONVOLUTIONS, RESHAPES
from megatron_lite.planner.module.search import ModulePlan, crossing
from megatron_lite.planner.module.shardings import REPLICATED, Mapping, Sharding
from megatron_lite.planner.module.tracing import first_names
from megatron_lite.torch_private import tree_map_only, tree_unflatten


class _Handover(torch.autograd.Function):
    """Sends tensors to a neighbouring stage, or fills them from one, and passes their gradients the other way.

    A token runs through all of a rank's handovers. So backward reaches each, in reverse order on every rank.
    """

    @staticmethod
    def forward(ctx: Any, group: Group, peer: int, trained: list[bool], token: Tensor, *tensors: Tensor) -> Any:
        ctx.group = group
        ctx.peer = peer
        ctx.trained = trained
        ctx.like = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if peer > group.rank():
            group.exchange(sends=[(tensor.contiguous(), peer) for tensor in tensors])
            return (token.clone(),)
        received = [torch.empty_like(tensor) for tensor in tensors]
        group.exchange(receives=[(tensor, peer) for tensor in received])
        ctx.mark_non_differentiable(*(tensor for tensor, wanted in zip(received, trained, strict=True) if not wanted))
        return token.clone(), *received

    @staticmethod
    def backward(ctx: Any, token: Tensor, *grads: Tensor) -> Any:
        found: list[Tensor | None] = [None] * len(ctx.like)
        if ctx.peer > ctx.group.rank():
            pairs = zip(ctx.like, ctx.trained, strict=True)
            found = [token.new_empty(shape, dtype=dtype) if wanted else None for (shape, dtype), wanted in pairs]
            ctx.group.exchange(receives=[(grad, ctx.peer) for grad in found if grad is not None])
        else:
            ctx.group.exchange(sends=[(g.contiguous(), ctx.peer) for g, t in zip(grads, ctx.trained, strict=True) if t])
        return None, None, None, token, *found


class _FromLastStage(torch.autograd.Function):
    """Every stage gets a result. Only the last one's gradient counts; the others' start their handovers."""

    @staticmethod
    def forward(ctx: Any, group: Group, token: Tensor, tensor: Tensor) -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        group.broadcast(result, group.size() - 1)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad.new_zeros((), dtype=torch.float32), grad


class PlannedModule(nn.Module):
    """Every rank calls it with the same whole inputs, gets the whole outputs, and computes the same loss from them.

    Its parameters are this rank's shards, with complete gradients, so an optimizer that treats each element by
    itself works.
    """

    def __init__(self, module: nn.Module, plan: ModulePlan, world: Group) -> None:
        super().__init__()
        if world.size() != math.prod(plan.mesh):
            raise ConfigError(
                f"The plan is for {math.prod(plan.mesh)} rank(s), but there are {world.size()}. Plan again."
            )
        self._plan = plan
        self._world = world
        self._graph = plan.graph
        self._mappings = plan.mappings
        state = {**plan.graph.program.constants, **dict(module.named_buffers()), **dict(module.named_parameters())}
        self._check_is_the_planned_one(state)
        first = first_names(module)
        self._saved_names = {name: first[name] for name in module.state_dict() if name in first}
        ranks = np.arange(world.size()).reshape(plan.mesh)
        lines = [np.moveaxis(ranks, axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(plan.mesh)]
        self._groups = [world.split(line, f"mesh axis {axis}") for axis, line in enumerate(lines)]
        self._stage, self._depth = (self._groups[0].rank(), plan.mesh[0]) if plan.pipelined else (0, 1)
        self._groups[0].barrier()  # NCCL wants a group's first call to be one that all its members make.
        self._seed = world.all_gather_json(rng.draw_seed())[0]
        self._calls = 0
        self._handed = [crossing(plan.graph, plan.shardings, stage) for stage in range(self._depth - 1)]
        self.train(module.training)
        for op in self._state():
            self._adopt(op, state[op.name])

    def _state(self) -> Iterator[Operator]:
        return (op for op in self._graph.operators if op.kind == "state")

    def _check_is_the_planned_one(self, state: dict[str, Tensor]) -> None:
        planned = {op.name: self._graph.values[op.name] for op in self._state()}
        for name in planned | {name: None for name, tensor in state.items() if isinstance(tensor, nn.Parameter)}:
            tensor = state.get(name)
            trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if tensor is None or planned.get(name) != (tensor.shape, tensor.dtype, trained):
                raise ConfigError(
                    f"{name} is not as it was planned, in its presence, shape, dtype or requires_grad. Plan again."
                )
            if tensor.is_meta:
                raise ConfigError(f"{name} is on the meta device. Apply the plan to a module that has its weights.")

    def _adopt(self, op: Operator, tensor: Tensor) -> None:
        """Keep this rank's shard of rank 0's tensor, under its name in the module."""
        whole = tensor.detach().to(self._world.device).clone(memory_format=torch.contiguous_format)
        self._world.broadcast(whole)
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and self._plan.shardings[op.name].stage != self._stage:
            return
        shard = self._reshard(whole, (REPLICATED,) * whole.dim(), self._mappings[op.name])
        owner, name = self._home(op.name)
        if is_parameter:
            owner.register_parameter(name, nn.Parameter(shard, tensor.requires_grad))
        else:
            owner.register_buffer(name, shard)

    def _home(self, path: str) -> tuple[nn.Module, str]:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in owner._modules:
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        return owner, name

    def whole_state_dict(self, gradients: bool = False) -> dict[str, Tensor]:
        """On every rank: the parameters and buffers as the module has them, or else the parameters' gradients."""
        found = {}
        for op in self._state():
            value = self._graph.values[op.name]
            stage = self._plan.shardings[op.name].stage
            if (gradients and not value.needs_grad) or op.name in self._graph.program.constants:
                continue
            whole = torch.zeros(value.shape, dtype=value.dtype, device=self._world.device)
            if stage == self._stage:
                shard = getattr(*self._home(op.name))
                if gradients:
                    shard = torch.zeros_like(shard) if shard.grad is None else shard.grad
                shard = shard.detach()
                whole.copy_(self._reshard(shard, self._mappings[op.name], (REPLICATED,) * shard.dim()))
            if self._depth > 1:
                self._groups[0].broadcast(whole, stage)
            found[op.name] = whole
        return found if gradients else {name: found[first] for name, first in self._saved_names.items()}

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips by the whole module's norm, and returns it. torch's function would see this rank's shards alone."""
        squares = torch.zeros((), dtype=torch.float64, device=self._world.device)
        grads = {name: parameter.grad for name, parameter in self.named_parameters() if parameter.grad is not None}
        for name, grad in grads.items():
            shards = self._depth * math.prod(
                self._plan.mesh[axis] for axis in self._mappings[name] if axis != REPLICATED
            )
            squares += torch.linalg.vector_norm(grad, dtype=torch.float64).square() * shards / self._world.size()
        self._world.all_reduce(squares)
        norm = squares.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for grad in grads.values():
            grad.mul_(factor)
        return norm

    def forward(self, *inputs: Tensor) -> Any:
        graph = self._graph
        count = self._plan.microbatches
        shapes = [graph.values[name].shape for name in graph.inputs]
        expected = [list(shape) if count == 1 else [count * shape[0], *shape[1:]] for shape in shapes]
        if (given := [list(tensor.shape) for tensor in inputs]) != expected:
            raise ConfigError(f"The plan is for inputs of the shapes {expected}, but got {given}. Plan for those too.")
        if graph.training not in (None, self.training):
            raise ConfigError("The plan holds the mode that the module was traced in. Plan the other mode separately.")
        token = torch.zeros((), device=self._world.device, requires_grad=True)
        runs = []
        for part in zip(*(tensor.chunk(count) if count > 1 else [tensor] for tensor in inputs), strict=True):
            self._calls += 1
            token, values = self._run_stage(dict(zip(graph.inputs, part, strict=True)), token)
            runs.append({name: self._whole(name, values) for name in graph.kept})
            if self._depth == 1:
                self._update_buffers(runs[-1])
        for run in runs if self._depth > 1 else ():
            run |= {name: _FromLastStage.apply(self._groups[0], token, tensor) for name, tensor in run.items()}
            self._update_buffers(run)
        joined = {name: runs[0][name] if count == 1 else _join([run[name] for run in runs]) for name in graph.kept}
        results = [joined[name] if isinstance(name, str) else name[0] for name in graph.results]
        return tree_unflatten(results, graph.program.call_spec.out_spec)

    def _update_buffers(self, results: dict[str, Tensor]) -> None:
        for buffer, name in self._graph.updates.items():
            setattr(*self._home(buffer), results[name].detach())

    def _whole(self, name: str, values: dict[str, Tensor]) -> Tensor:
        value = self._graph.values[name]
        if self._stage < self._depth - 1:
            return torch.empty(value.shape, dtype=value.dtype, device=self._world.device)
        return self._reshard(values[name], self._mappings[name], (REPLICATED,) * len(value.shape))

    def _run_stage(self, inputs: dict[str, Tensor], token: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        values: dict[str, Tensor] = {}

        def hand_over(names: list[str], peer: int, tensors: list[Tensor]) -> Any:
            trained = [self._graph.values[name].needs_grad for name in names]
            return _Handover.apply(self._groups[0], peer, trained, token, *tensors)

        if self._stage > 0:
            names = self._handed[self._stage - 1]
            room = [token.new_empty(self._local_shape(name), dtype=self._graph.values[name].dtype) for name in names]
            token, *received = hand_over(names, self._stage - 1, room)
            values |= zip(names, received, strict=True)
        for op in self._graph.operators:
            if (sharding := self._plan.shardings[op.name]).stage != self._stage:
                continue
            if op.kind == "state":
                values[op.name] = getattr(*self._home(op.name))
            elif op.kind == "input":
                values[op.name] = self._reshard(
                    inputs[op.name], (REPLICATED,) * inputs[op.name].dim(), sharding.outputs[0]
                )
            else:
                values |= zip(op.outputs, self._run(op, sharding, values), strict=True)
        if self._stage < self._depth - 1:
            names = self._handed[self._stage]
            (token,) = hand_over(names, self._stage + 1, [values[name] for name in names])
        return token, values

    def _local_shape(self, name: str) -> list[int]:
        pairs = zip(self._graph.values[name].shape, self._mappings[name], strict=True)
        return [size if axis == REPLICATED else size // self._plan.mesh[axis] for size, axis in pairs]

    def _reshard(self, tensor: Tensor, held: Mapping, wanted: Mapping) -> Tensor:
        for move, mapping in ((autograd.gather_from, held), (autograd.scatter_to, wanted)):
            for dim, axis in enumerate(mapping):
                if axis != REPLICATED and held[dim] != wanted[dim]:
                    tensor = move(tensor, self._groups[axis], dim)
        return tensor

    def _run(self, op: Operator, sharding: Sharding, values: dict[str, Tensor]) -> Sequence[Tensor]:
        tensors = []
        # A bias joins one term of a sum, and the other ranks keep it in their graphs with a weight of zero.
        bias = {"linear": 2, "addmm": 0, **dict.fromkeys(CONVOLUTIONS, 2)}.get(op.kind) if sharding.summed else None
        for index, (name, wanted) in enumerate(zip(op.inputs, sharding.inputs, strict=True)):
            tensor = self._reshard(values[name], self._mappings[name], wanted)
            for axis in sharding.split:
                tensor = tensor if axis in wanted else autograd.copy_to(tensor, self._groups[axis])
            if index == bias:
                is_first = all(self._groups[axis].rank() == 0 for axis in sharding.summed)
                tensor = tensor * (1 if is_first else 0)
            tensors.append(tensor)
        # Ranks that hold copies must draw alike, and those that hold shards must not.
        key = rng.derive_key(self._seed, self._calls, op.name, *(self._groups[axis].rank() for axis in sharding.split))
        draws = torch.Tag.nondeterministic_seeded in op.node.target.tags
        with rng.seeded_generator(key, self._world.device) if draws else nullcontext():
            result = self._call(op, sharding, tensors)
        for axis in sharding.summed:
            result = autograd.reduce_from(result, self._groups[axis])
        return [tensor for tensor in result if tensor is not None] if isinstance(result, list | tuple) else [result]

    def _call(self, op: Operator, sharding: Sharding, tensors: list[Tensor]) -> Any:
        if op.kind in RESHAPES and op.basis == "rule":
            return tensors[0].reshape(self._local_shape(op.name))
        if op.kind == "expand":
            return tensors[0].expand(self._local_shape(op.name))
        if op.kind == "embedding" and sharding.summed:
            table, ids = tensors
            first = self._groups[sharding.summed[0]].rank() * len(table)
            padding = arguments_of(op.node)["padding_idx"]
            absent = (ids < first) | (ids >= first + len(table))
            own_padding = 0 <= padding - first < len(table)
            rows = F.embedding((ids - first).masked_fill(absent, 0), table, padding - first if own_padding else None)
            return rows.masked_fill(absent.unsqueeze(-1), 0)
        given = iter(tensors)
        args, kwargs = tree_map_only(fx.Node, lambda _: next(given), (op.node.args, op.node.kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: self._world.device, (args, kwargs))
        return op.node.target(*args, **kwargs)


def _join(parts: list[Tensor]) -> Tensor:
    """Micro-batches' results. A scalar has no samples to join along, so there is one for each."""
    return torch.cat(parts) if parts[0].dim() else torch.stack(parts)


def apply_plan(module: nn.Module, plan: ModulePlan, group: object = None) -> PlannedModule:
    """This rank's part of `module`, with rank 0's weights. Every rank calls this.

    Args:
        module: The one that was planned, with real weights. It is left as it was.
        plan: From `plan_module`.
        group: A `Group` or a torch process group, with as many ranks as the plan's mesh. Default: all ranks.
    """
    return PlannedModule(module, plan, parallel_state.get_world() if group is None else as_group(group))
