"""A rank's weights, gradients and optimizer state, from the layers' own specs and the optimizer's own buckets."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobConfig, OptimizerConfig, PipelinePlan, TransformerConfig
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.layout import Layout, ParamSpec, local_shape
from megatron_lite.models.build import build_chunk
from megatron_lite.models.distribution import parameters_by_unit
from megatron_lite.models.freezing import freeze, is_frozen, trained_sizes
from megatron_lite.models.inventory import parameter_sizes
from megatron_lite.optim.buckets import BucketKind, bucket_length, default_bucket_size, fill_buckets
from megatron_lite.optim.layer_bucket import follows_its_layer
from megatron_lite.optim.offload import PIECE_SIZE, PIECES_AT_ONCE
from megatron_lite.planner.freezing import FrozenWork
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.update_rules import MatrixCosts, Training, elementwise_states, matrix_costs
from megatron_lite.tensor_parallel import sharded_tensors

# Passes over a master weight's bytes: the gradient for the norm and the update, the weight both ways, and the copy.
_UPDATE_PASSES = 5
_UPDATE_KERNELS = 20


class Held(NamedTuple):
    """One local tensor. `unit` numbers the one unit of its part that uses it, if it has such a unit."""

    kind: BucketKind
    numel: int
    trains: bool
    unit: int | None
    training: Training


_Tensors = list[tuple[ParamSpec, torch.Tensor, int | None, Training]]


class Inventory:
    """The tensors of the parts that stages are made of: each distinct layer, then the embedding, and last the head.

    Attributes:
        layer_parts: Each layer's part. Layers that are built alike are distinct here if they are trained differently.
        idle_layers: How many layers come before the first weight that trains. Backward never reaches them.
        frozen_work: Knows what frozen weights take out of a pass.
    """

    def __init__(self, model: TransformerConfig, settings: OptimizerConfig | None = None) -> None:
        self._model = model
        self._settings = settings or OptimizerConfig()
        self._layer_types = model_spec(model).layer_types
        marks, self._trained = _training_by_layer(model, self._settings)
        self.idle_layers = _count_idle_layers(model, self._settings.freeze)
        self.frozen_work = FrozenWork(model, self._settings.freeze)
        sorts = list(zip(self._layer_types, marks, strict=True))
        distinct = list(dict.fromkeys(sorts))
        self.layer_parts = [distinct.index(sort) for sort in sorts]
        self._is_built_in = all(kind.built_in for kind in model.kinds())
        self._specs: dict[tuple[int, ...], list[_Tensors]] = {}
        self._held: dict[tuple[int, ...], list[list[Held]]] = {}

    def counted(self, parts: Sequence[list[Held]], by_type: Sequence[int]) -> list[tuple[list[Held], int]]:
        """Each of the `parts` that `under` gave, with how many of it a stage has.

        Args:
            by_type: The stage's `counts`. Those do not say which layers it has, so the most trained stand in.
        """
        *left, embedding, head = by_type
        counts = [0] * len(set(self.layer_parts))
        for layer in sorted(range(len(self.layer_parts)), key=self._trained.__getitem__, reverse=True):
            if left[self._layer_types[layer]]:
                left[self._layer_types[layer]] -= 1
                counts[self.layer_parts[layer]] += 1
        return list(zip(parts, [*counts, embedding, head], strict=True))

    def under(self, layout: Layout, sequence_parallel: bool, *, ends_meet: bool = False) -> list[list[Held]]:
        """`ends_meet` says that a pipeline has the embedding and the head on one rank."""
        ends_apart = layout.pp > 1 and not ends_meet
        key = (layout.tp, layout.etp, layout.ep, ends_apart, sequence_parallel)
        if key not in self._held:
            # A spec knows only whether an axis is split, so few models need to be built. A user's layer may size an
            # ordinary module by the number of ranks.
            tp = min(layout.tp, 2) if self._is_built_in else layout.tp
            splits = (tp, layout.etp > 1, ends_apart, sequence_parallel)
            if splits not in self._specs:
                self._specs[splits] = self._build(layout, sequence_parallel=sequence_parallel, ends_apart=ends_apart)
            self._held[key] = [[_held(*entry, layout) for entry in part] for part in self._specs[splits]]
        return self._held[key]

    def _build(self, layout: Layout, *, sequence_parallel: bool, ends_apart: bool) -> list[_Tensors]:
        small = Layout.fit(math.lcm(layout.tp, layout.etp), tp=layout.tp, etp=layout.etp)
        model = copy.copy(self._model)
        model.set_layout(small)
        model.sequence_parallel = sequence_parallel
        context = ParallelContext.fake(small, 0, torch.device("meta"))

        def chunk(layers: range, *, embedding: bool = False, head: bool = False) -> _Tensors:
            built = build_chunk(model, context, layers, embedding=embedding, head=head)
            freeze(built, self._settings.freeze)
            units = enumerate(parameters_by_unit({0: built})[0])
            unit_of = {id(param): number for number, (_, _, params) in units for param in params}
            return [
                (spec, tensor, unit_of.get(id(tensor)), Training.of(spec, self._settings))
                for spec, tensor in sharded_tensors(built)
            ]

        firsts = map(self.layer_parts.index, range(len(set(self.layer_parts))))
        layers = [chunk(range(first, first + 1)) for first in firsts]
        embedding = chunk(range(0), embedding=True)
        if ends_apart:
            return [*layers, embedding, chunk(range(0), head=True)]
        both = chunk(range(0), embedding=True, head=True)  # A tied head is then the embedding's own parameter.
        return [*layers, both[: len(embedding)], both[len(embedding) :]]


def _training_by_layer(model: TransformerConfig, settings: OptimizerConfig) -> tuple[list[tuple[bool, ...]], list[int]]:
    """For each layer: which globs match which of its parameters, and how many elements are not frozen."""
    groups = parse_param_groups(settings.param_group)
    for_adam = [group.glob for group in groups if "optimizer" in group.settings]
    marks: list[list[bool]] = [[] for _ in range(model.num_layers)]
    trained = [0] * model.num_layers
    for name, size in parameter_sizes(model).items() if settings.freeze or for_adam else ():
        if name.startswith("decoder.layers."):
            layer = int(name.split(".")[2])
            frozen = is_frozen(name, settings.freeze)
            marks[layer] += [frozen, any(fnmatchcase(name, glob) for glob in for_adam)]
            trained[layer] += 0 if frozen else size
    return list(map(tuple, marks)), trained


def _count_idle_layers(model: TransformerConfig, globs: Sequence[str]) -> int:
    if not globs:
        return 0
    first = next(iter(trained_sizes(model, globs)), "")  # They are in forward order.
    if first.startswith("embedding."):
        return 0
    return int(first.split(".")[2]) if first.startswith("decoder.layers.") else model.num_layers


def _held(spec: ParamSpec, tensor: torch.Tensor, unit: int | None, training: Training, layout: Layout) -> Held:
    if spec.experts and layout.ep > 1:  # The frozen experts may all be another rank's.
        training = training._replace(frozen=0.0)
    numel = math.prod(local_shape(spec, layout))
    return Held(BucketKind.of(spec, tensor, layout), numel, tensor.requires_grad, unit, training)


class State(NamedTuple):
    """Bytes that one rank holds, and the seconds that they cost it once a step.

    Attributes:
        reduce_seconds, gather_seconds: Of the buckets that can travel behind a pass.
        unhidden_seconds: Of those that cannot. Backward ends before their sums start, and forward waits for them.
        whole_weights: Under ZeRO-3, the bytes of the running unit and the next.
        whole_gradients, sent_gradients: Under ZeRO-2 and -3, the bytes of one unit's, and those of a layer beside it.
        pass_gather_seconds: Under ZeRO-3, for each forward and each backward pass of a micro-batch.
        pass_reduce_seconds, pass_copy_seconds: Under ZeRO-2 and -3, each backward pass's traffic and its kernels.
        update_scratch: What whole matrices and offloaded pieces take during the update, when no activation is held.
        offloaded: The optimizer's bytes in the host's memory, which `optimizer` leaves out.
    """

    weights: int
    gradients: int
    optimizer: int
    reduce_seconds: float
    gather_seconds: float
    update_seconds: float
    whole_weights: int
    whole_gradients: int
    sent_gradients: int
    pass_gather_seconds: float
    pass_reduce_seconds: float
    pass_copy_seconds: float
    update_scratch: int = 0
    offloaded: int = 0
    unhidden_seconds: float = 0.0

    def whole_bytes(self, model: TransformerConfig, pipeline: PipelinePlan) -> int:
        """What ZeRO-2 and -3 hold for a while, beside the shares."""
        recomputes_all = model.recompute_granularity == "full" and model.recompute_method != "block"
        if recomputes_all and pipeline.kind.most_deferred is None:  # The recompute hides a layer's reduction.
            return self.whole_weights + self.whole_gradients
        return self.whole_weights + self.whole_gradients + self.sent_gradients


def _ranks(axes: tuple[str, ...], layout: Layout) -> tuple[int, int]:
    """The size of a gradient's group, and its stride."""
    strides = {"tp": 1, "etp": 1, "cp": layout.tp, "edp": layout.etp * layout.ep}
    sizes = [2 if axis == "ends" else layout.size(axis) for axis in axes]
    alone = math.prod(sizes) == 2 and "ends" in axes
    return math.prod(sizes), layout.stage_size * (layout.pp - 1) if alone else strides[axes[0]]


class _Buffer(NamedTuple):
    """`copies` equal buckets. Those that follow a layer name their `unit`: a part, and a unit within it.

    Attributes:
        messages: How many buckets it stands for, each of which pays a collective's latency.
        is_last: Its gradients are complete only when backward ends.
    """

    kind: BucketKind
    length: int
    copies: int = 1
    unit: tuple[int, int] | None = None
    trains: bool = True
    messages: int = 1
    is_last: bool = False


def _length(kind: BucketKind, numels: Sequence[int], job: JobConfig, layout: Layout) -> int:
    instances = layout.instances(kind.reduce_axes, job.optimizer.num_distributed_optimizer_instances)
    return bucket_length(numels, _ranks(kind.reduce_axes, layout)[0] // instances)


def _bucket_size(job: JobConfig, layout: Layout, hardware: Hardware) -> int:
    return job.optimizer.ddp_bucket_size or default_bucket_size(hardware.device, layout)


def _layer_buffers(
    parts: Sequence[tuple[list[Held], int]], job: JobConfig, layout: Layout
) -> tuple[list[_Buffer], list[list[Held]]]:
    """The buckets that ZeRO-2 or -3 makes of the parts, and the tensors of each part that are left."""
    level = job.optimizer.zero_level
    if level < 2:
        return [], [tensors for tensors, _ in parts]
    instances = job.optimizer.num_distributed_optimizer_instances
    buffers = []
    left: list[list[Held]] = []
    for place, (tensors, count) in enumerate(parts):
        left.append([])
        alike: dict[tuple[BucketKind, int, bool], list[int]] = {}
        for held in tensors if count else ():
            is_sharded = held.trains or level == 3
            if is_sharded and held.unit is not None and follows_its_layer(held.kind, layout, instances):
                alike.setdefault((held.kind, held.unit, held.trains), []).append(held.numel)
            else:
                left[-1].append(held)
        for (kind, unit, trains), numels in alike.items():
            buffers.append(_Buffer(kind, _length(kind, numels, job, layout), count, (place, unit), trains))
    return buffers, left


def rough_state(parts: Sequence[tuple[list[Held], int]], job: JobConfig, layout: Layout, hardware: Hardware) -> State:
    """Of all the parts, each with its count, as if each group's buckets were equal, and only layers' were padded."""
    buffers, left = _layer_buffers(parts, job, layout)
    elements = Counter[BucketKind]()
    fixed = 0
    for tensors, (_, count) in zip(left, parts, strict=True):
        for kind, numel, trains, *_ in tensors if count else ():
            if trains:
                elements[kind] += count * numel
            else:
                fixed += count * numel * kind.dtype.itemsize
    size = _bucket_size(job, layout, hardware)
    has_embedding, has_head = (bool(count) for _, count in parts[-2:])
    for kind, length in elements.items():
        if not kind.vocabulary:
            buffers.append(_Buffer(kind, length, messages=max(length // size, 1)))
        elif has_embedding and has_head and not job.model.share_embeddings_and_output_weights:
            buffers += [_Buffer(kind, length // 2), _Buffer(kind, length - length // 2, is_last=True)]
        else:
            buffers.append(_Buffer(kind, length, is_last=has_embedding))
    state = _with_rules(_state(buffers, fixed, len(parts), job, layout, hardware), parts, job, layout, hardware)
    return _with_offload(state, job, hardware)


def exact_state(
    parts: Sequence[list[Held]], order: Sequence[int], job: JobConfig, layout: Layout, hardware: Hardware
) -> State:
    """Of a rank that holds the `parts` whose indices are in `order`, which is that of forward."""
    counted = [(part, order.count(place)) for place, part in enumerate(parts)]
    buffers, left = _layer_buffers(counted, job, layout)
    tensors = [held for place in order for held in left[place]]
    trained = [(held.kind, held.numel) for held in tensors if held.trains]
    for kind, run in fill_buckets(trained, _bucket_size(job, layout, hardware)):
        length = _length(kind, [trained[index][1] for index in run], job, layout)
        buffers.append(_Buffer(kind, length, is_last=0 in run or "ends" in kind.reduce_axes))
    fixed = sum(held.numel * held.kind.dtype.itemsize for held in tensors if not held.trains)
    state = _with_rules(_state(buffers, fixed, len(parts), job, layout, hardware), counted, job, layout, hardware)
    return _with_offload(state, job, hardware)


def _with_offload(state: State, job: JobConfig, hardware: Hardware) -> State:
    """The engine rounds a fraction up to whole buckets, and so may keep somewhat less on the device."""
    offloaded = round(state.optimizer * job.optimizer.offloaded_fraction)
    if not offloaded:
        return state
    piece = PIECE_SIZE * 4 * (1 + elementwise_states(job.optimizer))
    return state._replace(
        optimizer=state.optimizer - offloaded,
        offloaded=offloaded,
        update_seconds=max(state.update_seconds, hardware.offload_seconds(offloaded)),
        update_scratch=state.update_scratch + min(PIECES_AT_ONCE * piece, offloaded),
    )


def _with_rules(
    state: State, parts: Sequence[tuple[list[Held], int]], job: JobConfig, layout: Layout, hardware: Hardware
) -> State:
    """Frozen parts of a tensor and whole matrices have none of the state that `_state` counts. Matrices have theirs."""
    settings = job.optimizer
    if not settings.freeze and not settings.has_matrix_rule:
        return state
    spared = 0.0
    seconds = 0.0
    matrices: dict[tuple[bool, int], list[tuple[tuple[int, ...], int]]] = {}
    for tensors, count in parts:
        for kind, numel, trains, _, training in tensors if count else ():
            if not trains:
                continue
            precise = max(kind.dtype.itemsize, 4)
            ranks, stride = _ranks(kind.reduce_axes, layout)
            ranks //= layout.instances(kind.reduce_axes, settings.num_distributed_optimizer_instances)
            owned = count * numel * precise / (ranks if settings.zero_level else 1)
            spared += owned * (training.frozen + training.whole) * elementwise_states(settings)
            if training.whole and not settings.zero_level:  # Every replica needs the whole direction.
                seconds += hardware.transfer_seconds("all_gather", owned, ranks, stride)
            is_experts = "edp" in kind.reduce_axes
            for shape, number in training.matrices:
                local = -(-number // layout.ep) if is_experts else number
                matrices.setdefault((is_experts, precise), []).append((shape, count * local))
    costs = [MatrixCosts()]
    for (is_experts, precise), shapes in matrices.items():
        holders = layout.etp * layout.edp if is_experts else layout.stage_size
        costs.append(matrix_costs(shapes, holders, precise, settings, hardware, stride=layout.ep if is_experts else 1))
    return state._replace(
        optimizer=max(state.optimizer - round(spared) + sum(cost.state for cost in costs), 0),
        update_seconds=state.update_seconds + seconds + sum(cost.seconds for cost in costs),
        update_scratch=max(cost.scratch for cost in costs),
    )


def _state(buffers: list[_Buffer], fixed: int, parts: int, job: JobConfig, layout: Layout, hardware: Hardware) -> State:
    settings = job.optimizer
    level = settings.zero_level
    moments = elementwise_states(settings)
    weights = fixed
    gradients = optimizer = update_bytes = 0
    unhidden = 0.0
    reduce = gather = pass_gather = pass_reduce = pass_copies = 0.0
    if job.model.fp8 and level < 3:  # A step keeps a one-byte copy of each matrix in the layers.
        matrices = [buffer for buffer in buffers if buffer.kind.decays and not buffer.kind.vocabulary]
        weights += fixed // 2 + sum(buffer.copies * buffer.length for buffer in matrices)
    for kind, length, copies, unit, trains, messages, is_last in buffers:
        size = kind.dtype.itemsize
        precise = max(size, 4)
        wire = 2 if settings.grad_reduce_in_bf16 else precise
        everyone, stride = _ranks(kind.reduce_axes, layout)
        instances = layout.instances(kind.reduce_axes, settings.num_distributed_optimizer_instances)
        ranks = everyone // instances
        owned = length // ranks if level else length
        one_gather = 0.0
        if level:
            one_gather = messages * hardware.transfer_seconds("all_gather", length * size / messages, ranks, stride)

        has_master_copy = size < precise
        if unit is not None and level == 3:
            share_is_master = trains and not settings.offloaded_fraction
            weights += copies * owned * (precise if share_is_master else size)
            has_master_copy &= not share_is_master
            pass_gather += copies * one_gather
        else:
            weights += copies * length * size
            if is_last:
                unhidden += one_gather
            else:
                gather += copies * one_gather
        if not trains:
            continue

        op = "reduce_scatter" if level else "all_reduce"
        one_sum = messages * hardware.transfer_seconds(op, length * wire / messages, ranks, stride)
        once_a_step = copies * hardware.transfer_seconds("all_reduce", owned * precise, instances, stride * ranks)
        if unit is None:
            gradients += length * precise
            update_bytes += length * precise
            once_a_step += one_sum
        else:
            gradients += copies * owned * precise
            pass_reduce += copies * one_sum
            # Zeroing the buffer, and adding its sum to the share.
            pass_copies += copies * hardware.memory_seconds(precise * (length + 3 * owned), 2)
        if is_last:
            unhidden += once_a_step
        else:
            reduce += once_a_step
        optimizer += copies * owned * precise * (moments + has_master_copy)
        update_bytes += copies * owned * precise * (_UPDATE_PASSES + 2 * moments)
    update = hardware.memory_seconds(update_bytes, _UPDATE_KERNELS)
    whole = _whole_units(buffers, parts, job)
    in_passes = pass_gather, pass_reduce, pass_copies
    return State(weights, gradients, optimizer, reduce, gather, update, *whole, *in_passes, unhidden_seconds=unhidden)


def _whole_units(buffers: list[_Buffer], parts: int, job: JobConfig) -> tuple[int, int, int]:
    """The last bytes of a `State`. Two units are whole at once, but not the embedding and the head."""
    weights = Counter[tuple[int, int]]()
    gradients = Counter[tuple[int, int]]()
    repeated = {buffer.unit for buffer in buffers if buffer.copies > 1}
    for kind, length, _, unit, trains, *_ in buffers:
        if unit is not None and job.optimizer.zero_level == 3:
            weights[unit] += length * kind.dtype.itemsize
        if unit is not None and trains:
            gradients[unit] += length * max(kind.dtype.itemsize, 4)

    def largest_and_neighbour(sizes: Counter[tuple[int, int]]) -> tuple[int, int]:
        if not sizes:
            return 0, 0
        largest = max(sizes, key=sizes.__getitem__)
        ends = {parts - 2, parts - 1}
        neighbours = [
            size
            for unit, size in sizes.items()
            if (unit != largest or unit in repeated) and {unit[0], largest[0]} != ends
        ]
        return sizes[largest], max(neighbours, default=0)

    return sum(largest_and_neighbour(weights)), *largest_and_neighbour(gradients)
