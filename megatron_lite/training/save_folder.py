"""Keeps one run's history in a --save folder, so that a resume never picks up another's checkpoint."""

from __future__ import annotations

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from megatron_lite import storage
from megatron_lite.checkpoint import check_writable, list_checkpoints, list_incomplete
from megatron_lite.checkpoint.folders import (
    delete_checkpoint,
    iteration_folder,
    surplus_checkpoints,
    temporary_folder,
    write_error,
)
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.comm import Group, together
from megatron_lite.config import JobConfig
from megatron_lite.display import format_bytes
from megatron_lite.errors import CheckpointError
from megatron_lite.models import count_parameters
from megatron_lite.models.freezing import trained_sizes
from megatron_lite.resolution.branch import record_of_branch
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import Location, locate
from megatron_lite.training.logs.weights_and_biases import WANDB_RUN, identify_run
from megatron_lite.training.milestones import Milestones

# For a network file system to show a new name on other nodes.
_VISIBLE_SECONDS = 5.0
_PROBE = "probe"


def holds(folder: Location, source: WeightSource | None) -> bool:
    return source is not None and source.path.resolve().parent == folder.resolve()


def run_record(resolved: ResolvedJob) -> dict[str, Any]:
    """`Metadata.run` for this start's saves. Only a resume in the same folder is the same run."""
    saving = resolved.job.checkpoint
    record: dict[str, Any] = {}
    if saving.save and resolved.resumed:
        if holds(locate(saving.save), resolved.resumed):
            record = dict(resolved.resumed.metadata.run)
            held = [number for number in list_checkpoints(locate(saving.save)) if number <= resolved.resumed.iteration]
            record |= Milestones(saving, record).record(held)
        elif saving.load:
            record = record_of_branch(saving.load)
    if resolved.job.logging.wandb_project:
        record[WANDB_RUN] = identify_run(resolved.job, record.get(WANDB_RUN))
    return record


def check_save_folder(folder: Location, resumed: WeightSource | None) -> None:
    check_writable(folder)
    if (existing := list_checkpoints(folder)) and not holds(folder, resumed):
        raise CheckpointError(
            f"--save {folder} already holds {existing[max(existing)].name} of an earlier run. Save to another folder; "
            f"or, to resume that run, give --load {folder} without --finetune."
        )
    if (incomplete := list_incomplete(folder)) and not existing:
        raise CheckpointError(
            f"{incomplete[max(incomplete)]} has tensor files but no manifest, and --save holds no whole checkpoint. "
            "Restore it from a copy; or, to start afresh, move it away."
        )


def check_shared(folder: Location, world: Group) -> None:
    """Every rank must see what rank 0 writes. All call this together."""
    if world.size() == 1:
        return

    def place_probe() -> str | None:
        if world.rank():
            return None
        place = temporary_folder(iteration_folder(folder, 0))
        with _writing(folder):
            storage.make_folder(place)
            storage.put(place / _PROBE, b"", durable=False)
        return place.name

    def look() -> bool:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        with _writing(folder):
            while not storage.exists(place / _PROBE):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.1)
        return True

    place = folder / together(world, place_probe, "", CheckpointError)[0]
    seen = together(world, look, "", CheckpointError)
    if world.rank() == 0:
        with suppress(OSError):  # Then it is a leftover, which the next start clears.
            storage.delete_tree(place)
    if not all(seen):
        raise CheckpointError(
            f"Rank {seen.index(False)} does not see what rank 0 writes to --save {folder}. Put it on a file system "
            "that every node shares, or in an object store, with the same endpoint on every node."
        ).on_all_ranks()


def check_space(folder: Path, job: JobConfig, *, resumed: WeightSource | None = None) -> None:
    """A save needs room for a whole new checkpoint, since nothing is pruned before it is committed."""
    itemsize = getattr(torch, job.model.dtype_name).itemsize
    trained = sum(trained_sizes(job.model, job.optimizer.freeze).values())
    copies = 1
    if job.checkpoint.save_optim:
        # Most weights are matrices, which have none of Adam's two moments under a rule such as Muon.
        copies += len(job.optimizer.state_names) - (2 if job.optimizer.has_matrix_rule else 0)
    needed = trained * copies * max(itemsize, 4) + (count_parameters(job.model) - trained) * itemsize
    usage = shutil.disk_usage(folder)
    surplus = []
    if keep := job.checkpoint.newest_kept:  # They go before the first save.
        milestones = Milestones(job.checkpoint, resumed.metadata.run if resumed else {})
        surplus = surplus_checkpoints(folder, keep, spares=milestones.includes)
    freed = sum(size for old in surplus for size in storage.files(old).values())
    if usage.total and usage.free + freed < needed:  # Some network file systems report no size.
        raise CheckpointError(
            f"A checkpoint takes {format_bytes(needed)}, but --save {folder} has {format_bytes(usage.free)} free. "
            "Free some space, or save elsewhere."
        )


def set_aside_later(folder: Location, iteration: int) -> Location | None:
    """After a rollback, move the abandoned or damaged checkpoints to a subfolder, which is returned."""
    later = [
        path for number, path in (list_incomplete(folder) | list_checkpoints(folder)).items() if number > iteration
    ]
    if not later:
        return None
    with _writing(folder):
        taken = storage.names(folder)
        aside = folder / next(name for n in itertools.count(1) if (name := f"abandoned_{n}") not in taken)
        storage.make_folder(aside)
        for path in later:
            if isinstance(path, Path):
                path.rename(str(aside / path.name))
            else:
                storage.copy_tree(path, aside / path.name, last=(MANIFEST,))
                delete_checkpoint(path)
    return aside


@contextmanager
def _writing(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(folder, error) from error
