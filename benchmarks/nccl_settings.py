"""Times the settings that only hardware can choose, each against the default in a layout that it bears on.

None of them may change the loss.

example:
  torchrun --nproc-per-node 8 -m benchmarks.nccl_settings
"""

from __future__ import annotations

import argparse
import gc
import math
import sys
import time
from statistics import median

from benchmarks.workloads import WORKLOADS, batch_for, job_from
from megatron_lite import parallel_state
from megatron_lite.comm import Group, shutdown_world
from megatron_lite.display import format_table
from megatron_lite.engine import hardware
from megatron_lite.training import Engine

_WARM_UP = 2
# Pieces of a GEMM round differently from the whole, in bf16.
_LOSS_TOLERANCE = 1e-2
# Each layout, and the settings to try in it.
_COMPARISONS = {
    "DP": ("--use-distributed-optimizer", ["--no-high-priority-streams"]),
    "PP": (
        "--pipeline-model-parallel-size {ranks}",
        ["--no-high-priority-streams", "--pipeline-max-ctas 0", "--pipeline-max-ctas 2", "--pipeline-late-receives"],
    ),
    "TP": (
        "--tensor-model-parallel-size {ranks} --sequence-parallel",
        ["--tp-comm-overlap", "--tp-comm-overlap --no-high-priority-streams"],
    ),
}


def jobs_to_compare(workload: str, ranks: int) -> list[tuple[str, str, str]]:
    """A layout's name, a setting, and all the flags. Each layout's default comes first."""
    return [
        (name, setting, f"{WORKLOADS[workload]} {layout.format(ranks=ranks)} {setting}")
        for name, (layout, settings) in _COMPARISONS.items()
        for setting in ["", *settings]
    ]


def _measure(flags: str, world: Group, steps: int) -> tuple[float, float]:
    """A step's median seconds, and the last loss."""
    engine = Engine(job_from(flags))
    batch = engine.load_batch(batch_for(engine.job, 0))
    seconds = []
    for _ in range(_WARM_UP + steps):
        world.barrier()
        start = time.perf_counter()
        loss = engine.train_step(batch).loss
        seconds.append(time.perf_counter() - start)
    engine.synchronize()
    return median(seconds[_WARM_UP:]), loss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-1b")
    parser.add_argument("--steps", type=int, choices=range(1, 1001), metavar="N", default=5)
    arguments = parser.parse_args()
    hardware.tune_process(deterministic=False)
    world = parallel_state.get_world()
    if world.size() == 1:
        parser.error("one rank has no traffic to tune. Start several with torchrun")

    rows = [["layout", "setting", "step (ms)", "speed over the default", "loss"]]
    defaults: dict[str, tuple[float, float]] = {}
    differing = []
    for name, setting, flags in jobs_to_compare(arguments.workload, world.size()):
        seconds, loss = _measure(flags, world, arguments.steps)
        gc.collect()
        default_seconds, default_loss = defaults.setdefault(name, (seconds, loss))
        speed = default_seconds / seconds
        rows.append(
            [f"{name} {world.size()}", setting or "default", f"{1e3 * seconds:.1f}", f"{speed:.3f}x", f"{loss:.5f}"]
        )
        if not math.isclose(loss, default_loss, rel_tol=_LOSS_TOLERANCE):
            differing.append(f"Under {name}, {setting or 'the default'} gives another loss.")
    if world.rank() == 0:
        print("\n".join([*format_table(rows), *differing]), flush=True)
    shutdown_world()
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
