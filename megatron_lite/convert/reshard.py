"""Rewrites a checkpoint as the ranks of another layout would have saved it, in one process."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.architecture.option import check_ranges
from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, cut_box
from megatron_lite.checkpoint.manifest import MAX_CHUNK_BYTES
from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobConfig, plan_pipeline, validate_model
from megatron_lite.config.settings import all_settings
from megatron_lite.config.validate import validate_sharding
from megatron_lite.convert.destination import check_destination, new_checkpoint_root
from megatron_lite.convert.progress import progress_bar
from megatron_lite.layout import Box, Layout, place
from megatron_lite.models.build import build_stages
from megatron_lite.models.distribution import distribute
from megatron_lite.models.stored import Metadata, stored_shapes
from megatron_lite.storage import Location, StrLocation, locate

# A stored chunk that straddles two reads is read twice, so a read spans many.
_READ_BYTES = 8 * CHUNK_BYTES


def reshard_checkpoint(
    source: StrLocation,
    dest: StrLocation,
    target: JobConfig,
    world_size: int | None = None,
    *,
    progress: bool = False,
) -> Location:
    """Write `dest/iter_NNNNNNN` with one file per rank, and return that path. No stored value changes.

    Tensors that the model has no place for, such as a custom head, come along whole.

    Args:
        source: A --save folder (its newest checkpoint) or one iter_* folder, as a path or a URL.
        dest: A new or empty folder.
        target: A job, of which only the layout settings count.
        world_size: The ranks, data parallelism included. Default: as few as will do.
        progress: Show a bar.

    Example:
        reshard_checkpoint("runs/first", "runs/tp2", parse_job(["--tensor-model-parallel-size", "2"]).job)
    """
    check_destination(dest)
    checkpoint = Checkpoint(source)
    metadata = Metadata.of(checkpoint)
    shapes = stored_shapes(checkpoint, metadata.model())
    job = copy.deepcopy(target)
    job.model.adopt_architecture(metadata.model().architecture())
    job.training.seq_length = metadata.settings.get("--seq-length")  # It weighs in on the stages.
    job.training.world_size = world_size
    for section in (job.model, job.optimizer, job.training):
        check_ranges(section)
    layout = job.model.layout(world_size)
    validate_model(job.model, layout)
    validate_sharding(job.optimizer, layout)
    checkpoint.verify_extras()
    followers, loose = _tensors_by_weight(checkpoint, shapes)

    def regions(rank: int) -> Iterator[tuple[str, Box]]:
        for weight, box in _saved_regions(job, layout, rank):
            yield from ((name, box) for name in followers[weight])
        if rank == 0:
            yield from ((name, Box.whole(checkpoint.tensors[name].shape)) for name in loose)

    total = sum(info.nbytes for info in checkpoint.tensors.values())
    with (
        new_checkpoint_root(dest) as root,
        CheckpointWriter(root, checkpoint.iteration) as writer,
        progress_bar(total, "Resharding", unit="B", show=progress) as bar,
    ):
        reader = _RegionReader(checkpoint, bar.update)
        for rank in range(layout.world_size):
            writer.write_file(rank, reader.shards(regions(rank)))
        settings = metadata.settings | _layout_settings(job)
        written = writer.commit(checkpoint.metadata | {"settings": settings}, extras=partial(copy_extras, checkpoint))
    return locate(dest) / written.name


def _saved_regions(job: JobConfig, layout: Layout, rank: int) -> Iterator[tuple[str, Box]]:
    """The regions of weights that `rank` saves: its real modules and buckets, on fake groups and no memory."""
    context = ParallelContext.fake(layout, rank, torch.device("meta"))
    plan = plan_pipeline(job.model, layout.pp, job.training.seq_length or 0)
    distribution = distribute(build_stages(job.model, context, plan), context, job.optimizer)
    for bucket in (*distribution.buckets, *distribution.frozen):
        if bucket.primary:
            yield from ((part.name, box) for part, box, _ in bucket.regions(bucket.owned_weights, bucket.share))
    for spec, _ in distribution.fixed:
        yield from ((piece.part.name, piece.box) for piece in place(spec, layout, rank) if piece.owner)


def _tensors_by_weight(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, list[str]], list[str]]:
    """The tensors that are split as each weight is, and those that belong to no weight.

    Optimizer state has its weight's shape, and its weight's name behind a prefix.
    """
    followers: dict[str, list[str]] = {weight: [] for weight in shapes}
    loose: list[str] = []
    for name, info in checkpoint.tensors.items():
        weight = name
        while weight and shapes.get(weight) != info.shape:
            weight = weight.partition(".")[2]
        followers.get(weight, loose).append(name)
    return followers, loose


class _RegionReader:
    """A shard is valid only until the next is asked for.

    Two buffers serve every read, since new ones would fragment the heap and fault their pages in anew.
    """

    def __init__(self, checkpoint: Checkpoint, advance: Callable[[int], object]) -> None:
        self._checkpoint = checkpoint
        self._advance = advance
        self._tensors = dict(checkpoint.tensors)  # Each then reads its list of chunks once.
        size = min(max(info.nbytes for info in self._tensors.values()), max(_READ_BYTES, MAX_CHUNK_BYTES))
        # Only the pages that a read touches take memory.
        self._region, self._chunk = (torch.empty(size, dtype=torch.uint8, device="cpu") for _ in range(2))

    def shards(self, regions: Iterable[tuple[str, Box]]) -> Iterator[Shard]:
        for name, region in regions:
            info = self._tensors[name]
            for box in cut_box(region, _READ_BYTES // info.dtype.itemsize):
                yield Shard(name, info.shape, box, self._read(name, box))
                self._advance(box.numel * info.dtype.itemsize)

    def _read(self, name: str, box: Box) -> Tensor:
        info = self._tensors[name]
        out = _view(self._region, box, info.dtype)
        for chunk in info.chunks:
            if (shared := chunk.box.intersect(box)) is None:
                continue
            target = out[shared.relative_to(box).slices]
            if shared == chunk.box and target.is_contiguous():
                self._checkpoint.read(name, shared, out=target)
            else:
                whole = self._checkpoint.read(name, chunk.box, out=_view(self._chunk, chunk.box, info.dtype))
                target.copy_(whole[shared.relative_to(chunk.box).slices])
        return out


def _view(buffer: Tensor, box: Box, dtype: torch.dtype) -> Tensor:
    return buffer[: box.numel * dtype.itemsize].view(dtype).view(box.shape)


def _layout_settings(job: JobConfig) -> dict[str, object]:
    """By flag, as a run records them."""
    sections = job.sections()
    layout = [setting for setting in all_settings() if setting.details.kind == "layout"]
    return {setting.flag: getattr(sections[setting.section], setting.name) for setting in layout}


def copy_extras(checkpoint: Checkpoint, folder: Path) -> None:
    source = checkpoint.local_extras()
    for name in checkpoint.extras:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
