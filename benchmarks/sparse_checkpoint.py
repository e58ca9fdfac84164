"""Saves the checkpoint of a ZeRO-1 job of any size from one process, with every value zero and every file sparse.

Each rank's chunks are those that its engine would write, and their checksums are right, so the result can be loaded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint import CheckpointWriter
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, checksum, cut_box
from megatron_lite.checkpoint.container import HEADER_ROOM
from megatron_lite.checkpoint.folders import temporary_folder, tensor_file_name
from megatron_lite.checkpoint.merging import entry_for, order_of
from megatron_lite.comm import ParallelContext
from megatron_lite.engine.state import state_prefix
from megatron_lite.layout import Box, Layout, place, place_flat_range
from megatron_lite.models.build import build_stages
from megatron_lite.models.distribution import Distribution, distribute
from megatron_lite.training import Engine

META = torch.device("meta")
Region = tuple[str, tuple[int, ...], Box]


def write_sparse_files(engine: Engine, writer: CheckpointWriter) -> int:
    """What `write_file` would leave on every rank of the job that `engine` plays a rank of. Returns the chunks."""
    layout = engine.context.layout
    prefixes = ["", *map(state_prefix, engine.optimizer.state)]
    folder = Path(str(temporary_folder(writer.path, writer.token)))
    chunks = 0
    for first in range(0, layout.world_size, layout.stage_size):
        # The ranks of a stage have the same buckets, and differ in their shares of them.
        context = ParallelContext.fake(layout, first, META)
        stage = distribute(build_stages(engine.job.model, context, engine.plan), context, engine.job.optimizer)
        for rank in range(first, first + layout.stage_size):
            regions = list(_regions(stage, layout, rank, prefixes))
            if rank == engine.context.rank:
                shards = (*engine.state.weights(unique=True), *engine.state.moments(unique=True))
                assert set(regions) == {(shard.name, shard.shape, shard.box) for shard in shards}
            chunks += _write_rank(writer, folder, rank, regions)
    return chunks


def _regions(stage: Distribution, layout: Layout, rank: int, prefixes: list[str]) -> Iterator[Region]:
    here = layout.coordinates(rank)
    places = {axes: layout.peers(axes, rank).index(rank) for axes in {b.kind.reduce_axes for b in stage.buckets}}
    for bucket in stage.buckets:
        if any(getattr(here, axis) for axis in bucket.kind.duplicate_axes):
            continue
        share = bucket.length // bucket.group.size()
        start = places[bucket.kind.reduce_axes] * share
        for spec, param, offset in bucket.members:
            if offset < start + share and start < offset + param.numel():
                for part, box, _ in place_flat_range(spec, layout, rank, start - offset, start + share - offset):
                    yield from ((prefix + part.name, part.shape, box) for prefix in prefixes)
    for spec, _ in stage.fixed:
        yield from (
            (piece.part.name, piece.part.shape, piece.box) for piece in place(spec, layout, rank) if piece.owner
        )


def _write_rank(writer: CheckpointWriter, folder: Path, rank: int, regions: list[Region]) -> int:
    tensors: dict[str, Any] = {}
    offset = 0
    for name, shape, region in regions:
        rows = entry_for(tensors, name, list(shape), "float32", order_of(rank, len(tensors)))["rows"]
        for bounds, size in _chunks(region):
            rows.append([rank, HEADER_ROOM, offset, _checksum_of_zeros(size), *bounds])
            offset += size
    name = tensor_file_name(rank)
    with (folder / name).open("wb") as file:
        file.truncate(HEADER_ROOM + offset)
    header_checksum = f"{_checksum_of_zeros(HEADER_ROOM):016x}"
    entry = {"size": HEADER_ROOM + offset, "header_size": HEADER_ROOM, "checksum": header_checksum}
    writer.rounds.leave_receipt(rank, {name: entry}, tensors)
    return sum(len(tensor["rows"]) for tensor in tensors.values())


@functools.lru_cache(maxsize=1 << 14)
def _chunks(region: Box) -> list[tuple[tuple[int, ...], int]]:
    return [(box.start + box.stop, 4 * box.numel) for box in cut_box(region, CHUNK_BYTES // 4)]


@functools.cache
def _checksum_of_zeros(size: int) -> int:
    return int(checksum(bytes(size)), 16)
