"""Shares out a rank's parameters over its data-parallel peers, at any ZeRO level."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from megatron_lite.comm import ParallelContext
from megatron_lite.config import OptimizerConfig
from megatron_lite.layout import ParamSpec
from megatron_lite.models.gpt import GPTModel
from megatron_lite.optim.buckets import Bucket, BucketKind, build_buckets
from megatron_lite.optim.layer_bucket import GatheredBucket, LayerBucket, follows_its_layer
from megatron_lite.optim.residency import Role, Unit
from megatron_lite.tensor_parallel import hollow, sharded_tensors

Tensors = list[tuple[ParamSpec, Tensor]]


@dataclass
class Distribution:
    """Where each of a rank's tensors has gone.

    Attributes:
        buckets: Of the trained parameters.
        frozen: Under ZeRO-3, the buckets of frozen matrices.
        fixed: The buffers and frozen parameters that are in no bucket.
        units: Under ZeRO-2 and -3, each virtual stage's modules with their buckets, in forward order.
    """

    buckets: list[Bucket] = field(default_factory=list)
    frozen: list[Bucket] = field(default_factory=list)
    fixed: Tensors = field(default_factory=list)
    units: dict[int, list[tuple[nn.Module, Unit]]] = field(default_factory=dict)


def distribute(chunks: Mapping[int, GPTModel], context: ParallelContext, settings: OptimizerConfig) -> Distribution:
    """Move the parameters of this rank's `chunks` into buckets. All ranks call this together."""
    instances = settings.num_distributed_optimizer_instances
    context.create_instances(instances)
    tensors = [pair for chunk in chunks.values() for pair in sharded_tensors(chunk)]
    found = _distribute_layers(chunks, tensors, context, settings) if settings.zero_level >= 2 else Distribution()

    taken = {id(member.param) for bucket in (*found.buckets, *found.frozen) for member in bucket.members}
    rest = [(spec, tensor) for spec, tensor in tensors if id(tensor) not in taken]
    for _, tensor in rest:
        hollow.fill(tensor)
    trained = [(spec, tensor) for spec, tensor in rest if tensor.requires_grad]
    sharded = settings.zero_level >= 1
    found.buckets += build_buckets(trained, context, sharded, settings.ddp_bucket_size, instances=instances)
    found.fixed = [(spec, tensor) for spec, tensor in rest if not tensor.requires_grad]
    return found


def _distribute_layers(
    chunks: Mapping[int, GPTModel], tensors: Tensors, context: ParallelContext, settings: OptimizerConfig
) -> Distribution:
    specs = {id(tensor): spec for spec, tensor in tensors}
    instances = settings.num_distributed_optimizer_instances
    make_bucket: Callable[..., LayerBucket] = LayerBucket
    if settings.zero_level == 3:
        make_bucket = partial(GatheredBucket, holds_masters=not settings.offloaded_fraction)
    found = Distribution()
    for stage, units in parameters_by_unit(chunks).items():
        found.units[stage] = []
        for module, role, params in units:
            alike: dict[tuple[BucketKind, bool], Tensors] = {}
            for param in params:
                spec = specs[id(param)]
                kind = BucketKind.of(spec, param, context.layout)
                is_sharded = param.requires_grad or settings.zero_level == 3
                if is_sharded and follows_its_layer(kind, context.layout, instances):
                    alike.setdefault((kind, param.requires_grad), []).append((spec, param))
            buckets = [make_bucket(kind, members, context, instances=instances) for (kind, _), members in alike.items()]
            found.units[stage].append((module, Unit(role, buckets)))
            found.buckets += [bucket for bucket in buckets if bucket.trains]
            found.frozen += [bucket for bucket in buckets if not bucket.trains]
    found.buckets.reverse()  # Buckets are listed in the order that backward completes them.
    return found if found.buckets or found.frozen else Distribution()


def parameters_by_unit(chunks: Mapping[int, GPTModel]) -> dict[int, list[tuple[nn.Module, Role, list[Tensor]]]]:
    """Each stage's units in forward order, with the parameters that no other unit uses."""
    shared = _shared_parameters(chunks)
    return {
        stage: [
            (module, role, [param for param in module.parameters() if id(param) not in shared])
            for module, role in _units_of(chunk)
        ]
        for stage, chunk in chunks.items()
    }


def _units_of(chunk: GPTModel) -> Iterator[tuple[nn.Module, Role]]:
    if chunk.embedding is not None:
        yield chunk.embedding, "embedding"
    for layer in chunk.decoder.layers:
        yield layer, "layer"
    if chunk.mtp is not None:
        for layer in chunk.mtp.layers:
            yield layer, "mtp"
    if chunk.output_layer is not None:
        yield chunk.output_layer, "head" if chunk.head is None else "unused"
    if chunk.head is not None:
        yield chunk.head, "head"


def _shared_parameters(chunks: Mapping[int, GPTModel]) -> set[int]:
    """Those that several units use, such as a tied embedding. They would be whole for most of a step anyway."""
    modules = [module for chunk in chunks.values() for module, _ in _units_of(chunk)]
    uses = Counter(id(param) for module in modules for param in module.parameters())
    shared = {param for param, count in uses.items() if count > 1}
    for chunk in chunks.values():
        shared.update(id(tensor) for spec, tensor in sharded_tensors(chunk) if spec.shared)
        if chunk.embedding is not None and chunk.config.mtp_num_layers:
            shared.add(id(chunk.embedding.word_embeddings.weight))
    return shared
