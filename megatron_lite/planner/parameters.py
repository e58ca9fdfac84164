"""A rank's weights, gradients and optimizer state, from the layers' own specs and the optimizer's own buckets."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobConfig, TransformerConfig
from megatron_lite.layout import Layout, ParamSpec, local_shape
from megatron_lite.models.build import build_chunk
from megatron_lite.optim.buckets import Kind, bucket_length, default_bucket_size, fill_buckets
from megatron_lite.planner.hardware import Hardware
from megatron_lite.tensor_parallel import sharded_tensors

# Passes over a master weight's bytes: the gradient for the norm and the update, the weight both ways, and the copy.
_UPDATE_PASSES = 5
_UPDATE_KERNELS = 20


class Held(NamedTuple):
    """One local tensor. Without a `kind` it is not trained."""

    kind: Kind | None
    numel: int
    itemsize: int


_Tensors = list[tuple[ParamSpec, torch.Tensor]]


class Inventory:
    """The tensors of the parts that stages are made of: each distinct layer, then the embedding, and last the head."""

    def __init__(self, model: TransformerConfig) -> None:
        self._model = model
        self._is_built_in = all(kind.built_in for kind in model.kinds())
        self._specs: dict[tuple[int, ...], list[_Tensors]] = {}
        self._held: dict[tuple[int, ...], list[list[Held]]] = {}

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
                self._specs[splits] = self._build(layout, sequence_parallel, ends_apart=ends_apart)
            self._held[key] = [[_held(spec, tensor, layout) for spec, tensor in part] for part in self._specs[splits]]
        return self._held[key]

    def _build(self, layout: Layout, sequence_parallel: bool, *, ends_apart: bool) -> list[_Tensors]:
        small = Layout.fit(math.lcm(layout.tp, layout.etp), tp=layout.tp, etp=layout.etp)
        model = copy.copy(self._model)
        model.set_layout(small)
        model.sequence_parallel = sequence_parallel
        context = ParallelContext.fake(small, 0, torch.device("meta"))

        def chunk(layers: range, *, embedding: bool = False, head: bool = False) -> _Tensors:
            return list(sharded_tensors(build_chunk(model, context, layers, embedding=embedding, head=head)))

        spec = model_spec(model)
        firsts = map(spec.layer_types.index, range(len(spec.distinct_layers)))
        layers = [chunk(range(first, first + 1)) for first in firsts]
        embedding = chunk(range(0), embedding=True)
        if ends_apart:
            return [*layers, embedding, chunk(range(0), head=True)]
        both = chunk(range(0), embedding=True, head=True)  # A tied head is then the embedding's own parameter.
        return [*layers, both[: len(embedding)], both[len(embedding) :]]


def _held(spec: ParamSpec, tensor: torch.Tensor, layout: Layout) -> Held:
    kind = Kind.of(spec, tensor, layout) if tensor.requires_grad else None
    return Held(kind, math.prod(local_shape(spec, layout)), tensor.element_size())


class State(NamedTuple):
    """Bytes that one rank holds, and the seconds that they cost it once a step."""

    weights: int
    gradients: int
    optimizer: int
    reduce_seconds: float
    gather_seconds: float
    update_seconds: float


def _ranks(axes: tuple[str, ...], layout: Layout) -> tuple[int, int]:
    """The size of a gradient's group, and its stride."""
    strides = {"tp": 1, "etp": 1, "cp": layout.tp, "edp": layout.etp * layout.ep}
    sizes = [2 if axis == "ends" else layout.size(axis) for axis in axes]
    alone = math.prod(sizes) == 2 and "ends" in axes
    return math.prod(sizes), layout.stage_size * (layout.pp - 1) if alone else strides[axes[0]]


def rough_state(parts: Sequence[tuple[list[Held], int]], job: JobConfig, layout: Layout, hardware: Hardware) -> State:
    """Of some parts, each with its count, as if each group had one bucket and no padding."""
    elements, fixed = Counter[Kind](), 0
    for tensors, count in parts:
        for kind, numel, itemsize in tensors if count else ():
            if kind is None:
                fixed += count * numel * itemsize
            else:
                elements[kind] += count * numel
    return _state(list(elements.items()), fixed, job, layout, hardware)


def exact_state(tensors: Sequence[Held], job: JobConfig, layout: Layout, hardware: Hardware) -> State:
    """Of a rank's tensors, in forward order."""
    trained = [(kind, numel) for kind, numel, _ in tensors if kind is not None]
    size = job.optimizer.ddp_bucket_size or default_bucket_size(hardware.device, layout)
    buckets = [
        (kind, bucket_length([trained[index][1] for index in run], _ranks(kind.reduce_axes, layout)[0]))
        for kind, run in fill_buckets(trained, size)
    ]
    fixed = sum(numel * itemsize for kind, numel, itemsize in tensors if kind is None)
    return _state(buckets, fixed, job, layout, hardware)


def _state(buckets: list[tuple[Kind, int]], fixed: int, job: JobConfig, layout: Layout, hardware: Hardware) -> State:
    settings, moments = job.optimizer, len(job.optimizer.state_names)
    weights, gradients, optimizer, reduce, gather, traffic = fixed, 0, 0, 0.0, 0.0, 0
    if job.model.fp8:  # A step keeps a one-byte copy of each matrix in the layers.
        weights += fixed // 2 + sum(length for kind, length in buckets if kind.decays and not kind.vocabulary)
    for kind, length in buckets:
        size, (ranks, stride) = kind.dtype.itemsize, _ranks(kind.reduce_axes, layout)
        precise, sharded = max(size, 4), settings.use_distributed_optimizer
        owned, wire = length // ranks if sharded else length, 2 if settings.grad_reduce_in_bf16 else precise
        weights += length * size
        gradients += length * precise
        optimizer += owned * precise * (moments + (size < precise))
        traffic += precise * (length + owned * (_UPDATE_PASSES + 2 * moments))
        reduce += hardware.transfer_seconds("reduce_scatter" if sharded else "all_reduce", length * wire, ranks, stride)
        gather += hardware.transfer_seconds("all_gather", length * size, ranks, stride) * sharded
    return State(weights, gradients, optimizer, reduce, gather, hardware.memory_seconds(traffic, _UPDATE_KERNELS))
