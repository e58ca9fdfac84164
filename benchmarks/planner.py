"""The planner's predictions against real runs.

  published: nine runs that its GPU profiles were fitted to. This checks the fit, and says little of other runs.
  held-out:  nanotron's runs, to which nothing was fitted. docs/performance.md says where to get their table.
  measured:  runs on two ranks of this machine.

example:
  python -m benchmarks.planner published
  python -m benchmarks.planner held-out --table bench_final2_mfu2.csv
  python -m benchmarks.planner measured
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks import nanotron_runs
from benchmarks.contenders import megatron_lite
from benchmarks.workloads import WORKLOADS, batch_for, with_experts
from megatron_lite import parallel_state
from megatron_lite.comm import shutdown_world
from megatron_lite.display import format_table
from megatron_lite.engine import hardware
from megatron_lite.planner import Plan, load_hardware, plan_job, report
from megatron_lite.sizing.calibration import measure_hardware

# Megatron-LM's README: heads, hidden size, layers, TP, PP, GPUs, batch, and TFLOP/s per GPU.
_H100 = {
    "1.7B": (16, 2048, 24, 1, 1, 48, 192, 408.8),
    "16B": (48, 6144, 32, 4, 1, 192, 192, 489.1),
    "70B": (64, 8192, 84, 8, 2, 768, 384, 419.7),
    "177B": (96, 12288, 96, 8, 6, 2304, 1152, 432.8),
    "462B": (144, 18432, 112, 8, 16, 6144, 3072, 459.9),
}
# arXiv 2205.05198: heads, hidden size, layers, PP, chunks, batch, micro-batch, and seconds under its two methods.
_A100 = {"22B": (64, 6144, 48, 1, 1, 4, 4, 1.42, 1.10), "530B": (128, 20480, 105, 35, 3, 280, 1, 49.05, 37.83)}

_GPT = """--num-layers 6 --hidden-size 256 --num-attention-heads 4 --vocab-size 4096 --seq-length 128
    --global-batch-size 8 --lr 1e-4 --lr-decay-style constant"""
_MODELS = {
    "reference": f"{WORKLOADS['reference']} --global-batch-size 4",
    "MoE": with_experts(f"{WORKLOADS['reference']} --global-batch-size 4 --hidden-size 384 --ffn-hidden-size 1024"),
    "long": f"{WORKLOADS['long-sequence']} --seq-length 1024 --global-batch-size 2",
    "GPT, dropout": _GPT,
}
_RIVALS = [
    "--tensor-model-parallel-size 2",
    "--pipeline-model-parallel-size 2",
    "--context-parallel-size 2",
    "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --context-parallel-size 1",
    "--recompute-granularity full",
]


def _size(heads: int, hidden: int, layers: int, tp: int, pp: int, batch: int) -> str:
    return f"""--num-attention-heads {heads} --hidden-size {hidden} --num-layers {layers} --global-batch-size {batch}
        --tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size 1"""


def published_runs(h100: str = "h100-sxm", a100: str = "a100-80gb") -> dict[str, tuple[float, float]]:
    """The published and the predicted figure of each. The planner chooses what a source does not state."""
    found = {}
    for name, (heads, hidden, layers, tp, pp, gpus, batch, speed) in _H100.items():
        flags = f"{_size(heads, hidden, layers, tp, pp, batch)} --seq-length 4096 --vocab-size 131072 --bf16"
        found[f"H100 {name}, TFLOP/s"] = speed, plan_job(flags, gpus, h100, top=1)[0].tflops_per_gpu
    for name, (heads, hidden, layers, pp, chunks, batch, micro, *seconds) in _A100.items():
        flags = f"""{_size(heads, hidden, layers, 8, pp, batch)} --seq-length 2048 --vocab-size 51200 --fp16
            --attention-backend unfused --micro-batch-size {micro} --no-tp-comm-overlap
            --num-layers-per-virtual-pipeline-stage {layers // (pp * chunks)}"""
        methods = {"full": "--no-sequence-parallel", "selective": "--sequence-parallel"}
        for (method, split), published in zip(methods.items(), seconds, strict=True):
            plan = plan_job(f"{flags} --recompute-granularity {method} {split}", 8 * pp, a100, top=1)[0]
            found[f"A100 {name} {method}, seconds"] = published, plan.iteration_time
    return found


def _print_errors(heading: list[str], found: dict[str, tuple[float, float]]) -> None:
    errors = {name: predicted / real - 1 for name, (real, predicted) in found.items()}
    rows = [[name, *(f"{value:.4g}" for value in found[name]), f"{error:+.1%}"] for name, error in errors.items()]
    print("\n".join(format_table([[*heading, "predicted", "error"], *rows])))
    print(f"Mean error of {len(errors)}: {fmean(map(abs, errors.values())):.1%}")


def _seconds(plans: list[Plan], rounds: int) -> list[float]:
    """All stay alive, and take a step each in shuffled turn."""
    world = parallel_state.get_world()
    steps, seconds = [megatron_lite(plan.job, world) for plan in plans], [list[float]() for _ in plans]
    for turn in range(rounds + 1):
        for index in random.Random(turn).sample(range(len(plans)), len(plans)):
            world.barrier()
            start = time.perf_counter()
            steps[index](batch_for(plans[index].job, turn))
            seconds[index].append(time.perf_counter() - start)
    return [max(world.all_gather_json(median(times[1:]))) for times in seconds]


def _on_each_rank(rounds: int) -> None:
    hardware.tune_process(deterministic=False)
    world, found, lines = parallel_state.get_world(), {}, []
    for name, flags in _MODELS.items():
        machine = measure_hardware(world)  # A shared machine's speed drifts.
        free = " ".join(flags.split()).replace("--micro-batch-size 2", "").replace("--micro-batch-size 1", "")
        ranked = plan_job(free, 2, machine, top=1)
        ranked += [plan_job(f"{free} {rival}", 2, machine, top=1)[0] for rival in _RIVALS]
        plans = list({report.describe_layout(plan): plan for plan in ranked}.values())
        seconds = _seconds(plans, rounds)
        found |= {
            f"{name}: {report.describe_layout(p)}": (s, p.iteration_time) for p, s in zip(plans, seconds, strict=True)
        }
        lines.append(
            f"{name}: the first choice takes {seconds[0] / min(seconds):.2f}x the time of the fastest measured."
        )
    if world.rank() == 0:
        print(machine)
        _print_errors(["plan", "seconds"], found)
        print("\n".join(lines))
    shutdown_world()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("against", choices=("published", "held-out", "measured"))
    parser.add_argument("--table", type=Path, help="For held-out: the CSV file of nanotron's runs.")
    parser.add_argument("--network-hop-us", type=float, default=0.0, help="For held-out: that key of the hardware.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.against == "published":
        _print_errors(["run", "published"], published_runs())
    elif arguments.against == "held-out":
        if not (arguments.table and arguments.table.is_file()):
            parser.error("held-out needs --table, the path of bench_final2_mfu2.csv.")
        h100 = replace(load_hardware("h100-sxm"), network_hop_us=arguments.network_hop_us)
        nanotron_runs.print_scores(*nanotron_runs.predict_runs(arguments.table, h100))
    elif "RANK" in os.environ:
        _on_each_rank(arguments.rounds)
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        subprocess.run([*torchrun, "-m", "benchmarks.planner", *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
