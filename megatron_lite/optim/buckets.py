"""Parameters and gradients in flat buffers, one collective each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.comm import ParallelContext, Work
from megatron_lite.layout import Box, Layout, ParamSpec, Part, place_flat_range

# Elements. cuBLAS and NCCL are fastest on aligned addresses.
_ALIGNMENT = 64


class BucketKind(NamedTuple):
    """What the parameters of one bucket have in common."""

    reduce_axes: tuple[str, ...]
    duplicate_axes: tuple[str, ...]
    dtype: torch.dtype
    decays: bool
    vocabulary: bool

    @classmethod
    def of(cls, spec: ParamSpec, param: Tensor, layout: Layout) -> BucketKind:
        duplicates = tuple(axis for axis in spec.duplicate_axes if layout.size(axis) > 1)
        return cls(spec.reduce_axes, duplicates, param.dtype, len(spec.parts[0].shape) > 1, spec.vocabulary)


class Member(NamedTuple):
    spec: ParamSpec
    param: Tensor
    offset: int


def _aligned(count: int, unit: int = _ALIGNMENT) -> int:
    return -(-count // unit) * unit


def bucket_length(numels: Sequence[int], ranks: int) -> int:
    """Every member, and every rank's share, starts on a boundary."""
    return _aligned(sum(map(_aligned, numels)), _ALIGNMENT * ranks)


class Bucket:
    """Its group is every rank whose gradients are summed: DP and CP, TP too for partial gradients, and
    both ends of the pipeline for tied weights. One reduction does it all, so no sum can come too late.

    This class keeps whole weights and gradients. A `LayerBucket` has them only while its layer runs, so an optimizer
    reads `owned_weights` and `owned_gradients`, and never `params` or `grads`.

    Attributes:
        group: The ranks that share out the buffers. Under hybrid sharding, those of this rank's instance.
        replicas: Under hybrid sharding, the ranks with the same share, one in each instance. Otherwise this one alone.
        share: This rank's 1/n of the buffers: what it counts in the gradient norm, and saves.
        owned: What this rank updates: its share under ZeRO, and otherwise everything.
        owned_weights, owned_gradients: Flat tensors that cover `owned`.
        primary: False on the ranks that hold a mere duplicate of the share: other TP ranks, and later instances.
    """

    def __init__(
        self,
        kind: BucketKind,
        tensors: Sequence[tuple[ParamSpec, Tensor]],
        context: ParallelContext,
        sharded: bool,
        *,
        instances: int = 1,
    ) -> None:
        self.kind = kind
        self._context = context
        self.group, self.replicas = context.instance_groups(kind.reduce_axes, instances)
        is_duplicate = any(getattr(context.coordinates, axis) for axis in kind.duplicate_axes)
        self.primary = not is_duplicate and self.replicas.rank() == 0
        self.sharded = sharded and self.group.size() > 1
        self.members: list[Member] = []
        offset = 0
        for spec, param in tensors:
            self.members.append(Member(spec, param, offset))
            offset += _aligned(param.numel())
        self.length = bucket_length([param.numel() for _, param in tensors], self.group.size())
        share = self.length // self.group.size()
        self.share = slice(self.group.rank() * share, (self.group.rank() + 1) * share)
        self.owned = self.share if self.sharded else slice(0, self.length)
        self.gradient_dtype = torch.promote_types(kind.dtype, torch.float32)
        self._take_over_weights()
        self._make_gradients()

    @property
    def context(self) -> ParallelContext:
        return self._context

    def _take_over_weights(self) -> None:
        self.params = torch.zeros(self.length, dtype=self.kind.dtype, device=self._context.device)
        for member in self.members:
            # Parameter(view) would share one version counter with the whole bucket.
            member.param.data = self.view(self.params, member).copy_(member.param.detach())
        self.owned_weights = self.params[self.owned]

    def _make_gradients(self) -> None:
        self.grads = torch.zeros(self.length, dtype=self.gradient_dtype, device=self._context.device)
        self.owned_gradients = self.grads[self.owned]

    def publish(self) -> Work:
        """Begin to bring the parameters up to date with all ranks' `owned_weights`, which have changed."""
        if not self.sharded:
            return Work()
        return self.group.all_gather(self.params, self.owned_weights, async_op=True)

    def bytes_held(self) -> tuple[int, int]:
        """By weights and by gradients, between steps."""
        return self.params.nbytes, self.grads.nbytes

    @staticmethod
    def view(flat: Tensor, member: Member) -> Tensor:
        return flat[member.offset : member.offset + member.param.numel()].view(member.param.shape)

    def regions(self, owned: Tensor, span: slice) -> Iterator[tuple[Part, Box, Tensor]]:
        """The logical regions in `span` of the bucket, as views of a tensor that covers `self.owned`."""
        layout = self._context.layout
        rank = self._context.rank
        for spec, _, offset in self.members:
            for part, box, start in place_flat_range(spec, layout, rank, span.start - offset, span.stop - offset):
                first = offset + start - self.owned.start
                yield part, box, owned[first : first + box.numel].view(box.shape)


def default_bucket_size(device_type: str, layout: Layout) -> int:
    return 4_000_000 if device_type == "cpu" else max(40, layout.dp * layout.cp) * 1_000_000


def fill_buckets(tensors: Sequence[tuple[BucketKind, int]], size: int) -> list[tuple[BucketKind, list[int]]]:
    """From kinds and sizes in forward order, each bucket's indices, listed in the order backward completes them."""
    filling: dict[BucketKind, list[int]] = {}
    elements: dict[BucketKind, int] = {}
    runs: list[tuple[BucketKind, list[int]]] = []
    for index, (kind, numel) in reversed(list(enumerate(tensors))):
        if kind not in filling or elements[kind] >= size:
            filling[kind] = []
            elements[kind] = 0
            runs.append((kind, filling[kind]))
        filling[kind].append(index)
        elements[kind] += numel
    # Tied weights come last: their other stage is not done before the step's end.
    return sorted(runs, key=lambda run: ("ends" in run[0].reduce_axes, -run[1][-1]))


def build_buckets(
    tensors: Sequence[tuple[ParamSpec, Tensor]],
    context: ParallelContext,
    sharded: bool,
    size: int | None = None,
    *,
    instances: int = 1,
) -> list[Bucket]:
    """Move parameters, given in forward order, into buckets."""
    kinds = [(BucketKind.of(spec, param, context.layout), param.numel()) for spec, param in tensors]
    runs = fill_buckets(kinds, size or default_bucket_size(context.device.type, context.layout))
    return [
        Bucket(kind, [tensors[index] for index in run], context, sharded, instances=instances) for kind, run in runs
    ]


Kind = BucketKind  # Its name in the first release.
