"""Shows that cost grows no faster than the job: in layers, in micro-batches, and in ranks.

The three jobs take one step each in shuffled turn. Ten times the size should take at most ten times as long;
the embedding, the head and the optimizer make it less.
"""

from __future__ import annotations

import argparse
import random
import time
from statistics import median, quantiles

import torch

from benchmarks.contenders import megatron_lite
from benchmarks.workloads import WORKLOADS, batch_for, job_from
from megatron_lite import parallel_state
from megatron_lite.comm import ParallelContext
from megatron_lite.config import parse_job
from megatron_lite.display import format_table
from megatron_lite.engine import hardware
from megatron_lite.training import Engine
from megatron_lite.training.setup import set_up

_WARM_UP = 2
_LAYERS, _MICRO_BATCHES, _MICRO_BATCH_SIZE = 2, 2, 2
# Its head is small, so that the layers are nearly all of a step.
_SMALL = f"{WORKLOADS['smoke']} --hidden-size 256 --ffn-hidden-size 704 --seq-length 128"
_RANKS = 1024
_LARGE = """--preset llama3-70b --bf16 --tensor-model-parallel-size 8 --sequence-parallel
    --pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 4 --use-distributed-optimizer
    --global-batch-size 512 --lr 1e-4 --lr-decay-style constant"""


def step_seconds(flags: str, sizes: list[tuple[int, int]], rounds: int) -> list[list[float]]:
    """For each pair of layers and micro-batches."""
    world, flags = parallel_state.get_world(), f"{flags} --micro-batch-size {_MICRO_BATCH_SIZE}"
    jobs = [job_from(f"{flags} --num-layers {n} --global-batch-size {m * _MICRO_BATCH_SIZE}") for n, m in sizes]
    steps = [megatron_lite(job, world) for job in jobs]
    seconds: list[list[float]] = [[] for _ in jobs]
    for turn in range(_WARM_UP + rounds):
        for index in random.Random(turn).sample(range(len(jobs)), len(jobs)):
            batch, start = batch_for(jobs[index], turn), time.perf_counter()
            steps[index](batch)
            hardware.synchronize(world.device)
            seconds[index].append(time.perf_counter() - start)
    return [times[_WARM_UP:] for times in seconds]


def build_large_rank() -> tuple[float, int]:
    """The seconds from flags to an engine with its optimizer, and that rank's parameters."""
    start = time.perf_counter()
    setup = set_up(parse_job(_LARGE.split()), _RANKS)
    engine = Engine(setup, context=ParallelContext.fake(setup.layout, 0, torch.device("meta")))
    return time.perf_counter() - start, sum(parameter.numel() for parameter in engine.model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--smoke", action="store_true", help="Time a tiny model, only to check that this runs.")
    arguments = parser.parse_args()

    # First, so that it pays for whatever torch loads lazily, as a real job would.
    seconds, parameters = build_large_rank()
    print(f"Rank 0 of llama3-70b on {_RANKS:,} fake ranks ({parameters:,} parameters) builds in {seconds:.2f} s.")

    sizes = [(_LAYERS, _MICRO_BATCHES), (10 * _LAYERS, _MICRO_BATCHES), (_LAYERS, 10 * _MICRO_BATCHES)]
    found = step_seconds(WORKLOADS["smoke"] if arguments.smoke else _SMALL, sizes, max(arguments.rounds, 2))
    rows = [["layers", "micro-batches", "ms per step", "over the first (quartiles)"]]
    for size, times in zip(sizes, found, strict=True):
        low, middle, high = quantiles(b / a for a, b in zip(found[0], times, strict=True))
        ratio = "" if times is found[0] else f"{middle:.1f}x ({low:.1f}-{high:.1f})"
        rows.append([*map(str, size), f"{1000 * median(times):,.1f}", ratio])
    print("\n".join(format_table(rows)))


if __name__ == "__main__":
    main()
