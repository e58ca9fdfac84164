"""Plays single ranks of Llama-3 405B and DeepSeek-V3 on 1,024 and 16,384 ranks: a commit, opening, and start-up.

    python -m benchmarks.large_jobs --model llama3-405b
    python -m benchmarks.large_jobs --model deepseek-v3

The checkpoint has every rank's file, sparse, and the real index. The model is on the meta device.

Commit    All that follows a rank's own file. Every step of every round runs alone, and the figure adds up the slowest
          of each round, and the host's work for the collectives around them.
Opening   `Checkpoint(folder)`. An open, a stat and a listing are one file operation each.
Start-up  `train` up to its first step, in a new process whose imports are done: making the groups with torch's
          back end that sends nothing, the checks, opening, building the engine, finding every chunk that it would
          load, and lowering the schedule. The slowest of the first rank, the last, and one in another layout.

A played rank leaves out: the weights' own bytes; the collectives' time on the network, though their bytes are counted;
NCCL's set-up and the rendezvous; the watchdog; real datasets; and a file system's delay under thousands of clients.
"""

from __future__ import annotations

import argparse
import gc
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.sparse_checkpoint import META, write_sparse_files
from megatron_lite.checkpoint import Checkpoint, CheckpointWriter
from megatron_lite.checkpoint.merging import groups_of
from megatron_lite.comm import ParallelContext, together
from megatron_lite.comm.distributed import TorchGroup
from megatron_lite.comm.fake import FakeProcessGroup
from megatron_lite.comm.group import Call, Work
from megatron_lite.config import parse_job
from megatron_lite.display import format_bytes, format_table
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Layout
from megatron_lite.schedule.lowering import rank_program
from megatron_lite.storage import local
from megatron_lite.training import Engine, launch

# For each model: its flags, the layout that saves, and another that resumes.
MODELS = {
    "llama3-405b": (
        "--preset llama3-70b --num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128",
        "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 16",
        "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 8",
    ),
    "deepseek-v3": (
        "--preset deepseek-v3 --expert-tensor-parallel-size 1",
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 16 --expert-model-parallel-size 64",
        "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 8 --expert-model-parallel-size 32",
    ),
    "tiny": (
        "--preset llama-tiny --vocab-size 256 --num-experts 4 --moe-router-enable-expert-bias",
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2",
        "--tensor-model-parallel-size 2",
    ),
}
COMMON = "--bf16 --sequence-parallel --use-distributed-optimizer --lr 1e-4 --train-iters 2 --mock-data --peak-tflops 1"
# At every size, so that the smaller job is not the one with the longer schedule.
MICROBATCHES = 32
# An asynchronous save agrees this often, and another once less.
AGREEMENTS = 7


class PlayedWorld(FakeProcessGroup):
    """Counts the bytes that this rank would receive from collectives over all ranks."""

    received = 0

    def launch(self, call: Call) -> Work:
        self.received += sum(tensor.nbytes for tensor in call.outputs)
        return super().launch(call)


def job_of(flags: str, ranks: int) -> tuple[list[str], Layout]:
    words = f"{flags} {COMMON}".split()
    layout = parse_job(words).job.model.layout(ranks)
    return [*words, "--micro-batch-size", "1", "--global-batch-size", str(MICROBATCHES * layout.dp)], layout


def seconds_of(work: Callable[[], object]) -> float:
    begun = time.perf_counter()
    work()
    return time.perf_counter() - begun


def play_commit(flags: str, ranks: int, root: Path) -> dict[str, float]:
    words, layout = job_of(flags, ranks)
    engine = Engine(words, context=ParallelContext.fake(layout, ranks // 2 + 1, META))
    with mock.patch.object(engine.saver, "save") as save, mock.patch("megatron_lite.readback.read", return_value=1):
        engine.save(root)
    metadata, extras = save.call_args.args[3:5]
    groups = groups_of(range(ranks))
    world = PlayedWorld(0, ranks)
    with CheckpointWriter(root, 1) as writer:
        chunks = write_sparse_files(engine, writer)
        rounds = writer.rounds
        merges = [seconds_of(partial(rounds.merge_group, n, group, len(groups))) for n, group in enumerate(groups)]
        parts = [seconds_of(partial(rounds.write_part, n, len(groups))) for n in range(len(groups))]
        last = seconds_of(partial(writer.commit, metadata, extras=extras, ranks=range(ranks)))
    agreeing = sum(seconds_of(partial(together, world, lambda: None, "", CheckpointError)) for _ in range(AGREEMENTS))
    index = sum(path.stat().st_size for path in root.glob("*/*.bin"))
    figures = {"chunks": chunks, "index": index, "merge": max(merges), "part": max(parts), "last": last}
    total = max(merges) + max(parts) + last + agreeing
    return figures | {"agreeing": agreeing, "commit": total, "commit received": world.received}


def play_opening(root: Path) -> dict[str, float]:
    seconds = seconds_of(partial(Checkpoint, root))
    events: Counter[str] = Counter()
    sys.addaudithook(lambda event, _: events.update([event]))
    with mock.patch("os.stat", wraps=os.stat) as stat, mock.patch("os.lstat", wraps=os.lstat) as lstat:
        Checkpoint(root)
    operations = stat.call_count + lstat.call_count + events["open"] + events["os.listdir"] + events["os.scandir"]
    tracemalloc.start()
    checkpoint = Checkpoint(root)
    gc.collect()
    kept, peak = tracemalloc.get_traced_memory()
    return {"tensors": len(checkpoint.tensors), "opening": seconds, "peak": peak, "kept": kept, "files": operations}


def play_start(flags: str, ranks: int, rank: int, root: Path) -> dict[str, float]:
    words, layout = job_of(flags, ranks)
    words += ["--load", str(root)]
    if rank == 0:  # Without rank 0, another rank cannot check that it shares the folder.
        words += ["--save", str(root)]
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    groups = seconds_of(lambda: ParallelContext(layout, TorchGroup(dist.group.WORLD), META))
    dist.destroy_process_group()
    world = PlayedWorld(rank, ranks)
    context = ParallelContext(layout, world, META)
    tables: list[int] = []

    def read(path: Path, *span: int, real: Any = local.read) -> bytes:
        data = real(path, *span)
        if path.name.startswith("index_"):
            tables.append(len(data))
        return data

    def first_step(engine: Engine, *_: object, **__: object) -> Any:
        plan = engine.plan
        stage = engine.context.coordinates.pp
        rank_program(
            plan.schedule, plan.pp, MICROBATCHES, plan.chunks, rank=stage, forward_only=False, late_receives=False
        )
        return mock.Mock()

    roomy = shutil.disk_usage(root)._replace(free=1 << 60)
    with (
        mock.patch.object(Checkpoint, "read", lambda self, name, box, out: self._index.touched(name, box)),
        mock.patch.object(launch, "Loop", first_step),
        mock.patch.object(local, "read", read),
        mock.patch("shutil.disk_usage", return_value=roomy),
    ):
        rest = seconds_of(lambda: launch.train(words, context=context))
    figures = {"groups": groups, "start": groups + rest, "start received": world.received}
    return figures | {"tables": len(tables), "table bytes": sum(tables)}


def _prepare() -> None:
    """Pay for torch's lazy imports before any clock runs, since they would hide what grows with the job."""
    logging.disable(logging.WARNING)
    words, layout = job_of(" ".join(MODELS["tiny"][:2]), 8)
    Engine(words, context=ParallelContext.fake(layout, 0, META))


def alone(play: Callable[..., dict[str, float]], *arguments: object) -> dict[str, float]:
    """In a copy of this process, so that one play warms no cache for the next."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(play, arguments)


def measure(model: str, ranks: int, folder: str | None) -> dict[str, float]:
    flags, saving, resuming = MODELS[model]
    with tempfile.TemporaryDirectory(dir=folder) as made:
        root = Path(made)
        figures = alone(play_commit, f"{flags} {saving}", ranks, root) | alone(play_opening, root)
        plays = [(saving, 0), (saving, ranks - 1), (resuming, ranks // 2)]
        starts = [alone(play_start, f"{flags} {layout}", ranks, rank, root) for layout, rank in plays]
    return figures | {name: max(start[name] for start in starts) for name in starts[0]}


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _seconds(value: float) -> str:
    return f"{value:.2f} s"


ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "tensors": ("Tensors", _count),
    "chunks": ("Chunks", _count),
    "index": ("The whole index", format_bytes),
    "commit": ("Commit", _seconds),
    "merge": ("slowest group", _seconds),
    "part": ("slowest part", _seconds),
    "last": ("catalog and manifest", _seconds),
    "agreeing": ("host's work for collectives", _seconds),
    "commit received": ("bytes of collectives", format_bytes),
    "opening": ("Opening", _seconds),
    "peak": ("peak memory", format_bytes),
    "kept": ("memory kept", format_bytes),
    "files": ("file operations", _count),
    "start": ("Start-up", _seconds),
    "groups": ("making groups", _seconds),
    "tables": ("tables read", _count),
    "table bytes": ("their bytes", format_bytes),
    "start received": ("bytes of collectives", format_bytes),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="llama3-405b")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384])
    parser.add_argument("--folder", help="On a file system with sparse files. Default: the temporary folder.")
    arguments = parser.parse_args()
    _prepare()
    columns = [measure(arguments.model, ranks, arguments.folder) for ranks in arguments.ranks]
    rows = [[arguments.model, *(f"{ranks:,} ranks" for ranks in arguments.ranks)]]
    rows += [[title, *(show(column[key]) for column in columns)] for key, (title, show) in ROWS.items()]
    print("\n".join(format_table(rows)))
    print(f"Start-up at the last size takes {columns[-1]['start'] / columns[0]['start']:.2f} times that at the first.")


if __name__ == "__main__":
    main()
