"""Layout-free descriptions of parameters, and the pieces of them that a rank holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.errors import ConfigError
from megatron_lite.layout.box import Box, flat_range_boxes
from megatron_lite.layout.grid import Layout


@dataclass(frozen=True)
class Init:
    """Draws from N(mean, std), so `std=0` is a constant; or `method`, run on the whole tensor."""

    mean: float = 0.0
    std: float = 0.0
    method: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Part:
    """One logical tensor, as a checkpoint stores it: global name, true shape, never fused or padded."""

    name: str
    shape: tuple[int, ...]
    init: Init = Init()


@dataclass(frozen=True)
class ParamSpec:
    """How logical tensors make up one local parameter or buffer.

    Attributes:
        parts: Joined along dimension 0 after each is split on its own, as in `[Q|K|V]`.
        split_dim: The dimension that tensor parallelism splits, or None for a replicated tensor.
        pad_to: If set, a shard's length along `split_dim` is rounded up to a multiple of this, and
            the tail is zeros. Otherwise the length must divide evenly.
        experts: If set, the parts exist once per expert, with "{expert}" in their names. A rank stacks
            its experts along a new leading dimension, and the tensor lives on the expert grid.
        partial: Each tensor-parallel rank computes only a share of this replicated tensor's gradient.
        tied: The first and the last pipeline stage both hold and train this tensor.
        vocabulary: An embedding or output matrix, which `--decoupled-lr` gives its own rate.
        shared: Two chunks of one rank use this tensor, so neither's backward pass completes its gradient.
        plain: No module declared this tensor, so the rest is assumed.
    """

    parts: tuple[Part, ...]
    split_dim: int | None = None
    pad_to: int | None = None
    experts: int | None = None
    partial: bool = False
    tied: bool = False
    vocabulary: bool = False
    plain: bool = field(default=False, kw_only=True)
    shared: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.pad_to is not None and self.split_dim != 0:
            raise ValueError("Only a tensor that is split along dimension 0 can be padded.")

    @property
    def tensor_axis(self) -> str:
        return "etp" if self.experts else "tp"

    @property
    def reduce_axes(self) -> tuple[str, ...]:
        """The axes over which the gradient is summed."""
        axes: tuple[str, ...] = ("edp",) if self.experts else ("cp", "dp")
        if self.partial:
            axes = (self.tensor_axis, *axes)
        if self.tied:
            axes = (*axes, "ends")
        return axes

    @property
    def duplicate_axes(self) -> tuple[str, ...]:
        """The axes along which ranks compute the same complete gradient, to be counted once."""
        return (self.tensor_axis,) if self.split_dim is None and not self.partial else ()


@dataclass(frozen=True)
class Piece:
    """A region `box` of the logical tensor `part`, held at `local` in a rank's tensor.

    `local` has one more dimension, of length 1, for stacked experts. Of all the ranks that hold a
    region, exactly one is its `owner`.
    """

    part: Part
    box: Box
    local: Box
    owner: bool


def _shard_shape(spec: ParamSpec, part: Part, layout: Layout) -> tuple[int, ...]:
    if spec.split_dim is None:
        return part.shape
    ranks = layout.size(spec.tensor_axis)
    length = part.shape[spec.split_dim]
    if spec.pad_to is None and length % ranks:
        raise ConfigError(
            f"{part.name} has shape {list(part.shape)}, and {ranks} tensor-parallel ranks cannot split "
            f"its {length} evenly. Choose a tensor-parallel size that divides {length}."
        )
    unit = spec.pad_to or 1
    return Box.whole(part.shape).along(spec.split_dim, 0, -(-length // (ranks * unit)) * unit).shape


def local_shape(spec: ParamSpec, layout: Layout) -> tuple[int, ...]:
    """The shape of the tensor on each rank, padding included."""
    shards = [_shard_shape(spec, part, layout) for part in spec.parts]
    fused = shards[0] if len(shards) == 1 else (sum(shard[0] for shard in shards), *shards[0][1:])
    return (spec.experts // layout.ep, *fused) if spec.experts else fused


def place(spec: ParamSpec, layout: Layout, rank: int) -> list[Piece]:
    """The pieces of logical tensors in `rank`'s local tensor. Whatever they leave uncovered is padding."""
    here = layout.coordinates(rank)
    replicas = [axis for axis in spec.reduce_axes + spec.duplicate_axes if axis != "ends"]
    owner = not any(getattr(here, axis) for axis in replicas) and not (spec.tied and here.pp)
    pieces = []
    row = 0
    for part in spec.parts:
        shard = Box.whole(_shard_shape(spec, part, layout))
        if spec.split_dim is not None:
            length = shard.stop[spec.split_dim]
            index = getattr(here, spec.tensor_axis)
            shard = shard.along(spec.split_dim, index * length, (index + 1) * length)
        if (box := shard.intersect(Box.whole(part.shape))) is not None:
            local = box.at([row if dim == 0 else 0 for dim in range(len(part.shape))])
            pieces.append(Piece(part, box, local, owner))
        row += sum(shard.shape[:1])
    if not spec.experts:
        return pieces
    count = spec.experts // layout.ep
    return [
        replace(
            piece,
            part=replace(piece.part, name=piece.part.name.format(expert=here.ep * count + index)),
            local=piece.local.under(index, index + 1),
        )
        for index in range(count)
        for piece in pieces
    ]


def place_flat_range(
    spec: ParamSpec, layout: Layout, rank: int, start: int, stop: int
) -> Iterator[tuple[Part, Box, int]]:
    """The logical regions in elements [start, stop) of the flattened local tensor.

    Yields (part, box, offset): the box's elements lie in row-major order from `offset` on. They are
    contiguous because parts are joined, and vocabularies padded, along the leading dimension only.
    """
    shape = local_shape(spec, layout)
    for piece in place(spec, layout, rank):
        begin = 0
        for index, length in zip(piece.local.start, shape, strict=True):
            begin = begin * length + index
        offset = max(start, begin)
        for box in flat_range_boxes(piece.box.shape, offset - begin, min(stop - begin, piece.box.numel)):
            yield piece.part, box.at([a + b for a, b in zip(box.start, piece.box.start, strict=True)]), offset
            offset += box.numel
