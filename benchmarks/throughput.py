"""Training speed and memory beside the peers, on CPUs or GPUs.

Step times drift, so all contenders of a case stay alive and take one step each in shuffled turn. The
speed-up is the median over rounds of the peer's time over ours, and the memory ratio is our peak over the
peer's. Where ours has two rows, a peer has a ratio for each, in order. Every step's loss and gradient norm
must agree: AdamW hides a wrong scale of the gradient from the loss.

example:
  python -m benchmarks.throughput --workload long-sequence --cases one tp --peers compiled dtensor
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import random
import sys
from contextlib import ExitStack, closing
from statistics import median, quantiles

import torch
from tqdm import trange

from benchmarks.cases import CASES, OURS, PEERS, Case, Contender
from benchmarks.workers import ContenderError, Measurement, Team
from benchmarks.workloads import WORKLOADS, job_from, with_experts
from megatron_lite.config import JobConfig, flops_per_token
from megatron_lite.display import format_bytes, format_table
from megatron_lite.engine.hardware import measure_gemm_flops

_WARM_UP = 2
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_HEADING = ["case", "contender", "tokens/s", "of peak", "peak memory", "our speed-up (quartiles)", "our memory", "loss"]
_RESIDENT = "Memory is the largest rank's peak resident size, which includes the libraries that it imports."
_FALLBACK = (
    "megatron-core does not support CPUs. It ran with its torch.cuda calls redirected and without Transformer "
    "Engine, so its figures describe an unsupported fallback."
)

Steps = dict[str, list[Measurement]]


def measure(
    contenders: list[Contender], flags: str, ranks: int, rounds: int, timeout: float
) -> tuple[Steps, dict[str, str]]:
    """By label: the steps of those that finished, warm-up included, and why the others did not."""
    failures = {}
    with ExitStack() as stack:
        teams = {
            row.label: stack.enter_context(closing(Team(row, f"{flags} {row.flags}", ranks, max(_CORES // ranks, 1))))
            for row in contenders
        }
        found: Steps = {label: [] for label in teams}
        for step in trange(_WARM_UP + rounds, leave=False, disable=None):
            for label in random.Random(step).sample(list(found), len(found)):
                try:
                    found[label].append(teams[label].step(step, timeout))
                except ContenderError as error:
                    teams[label].close()
                    del found[label]
                    print(f"{label}: {error}", file=sys.stderr)
                    failures[label] = str(error).splitlines()[-1]
    return found, failures


def disagreement(ours: list[Measurement], theirs: list[Measurement], bf16: bool) -> str | None:
    """The norm's tolerance is wider, since rounding can send a token to another expert."""
    tolerances = {"loss": 1e-2, "grad_norm": 1e-1} if bf16 else {"loss": 1e-4, "grad_norm": 1e-2}
    for step, pair in enumerate(zip(ours, theirs, strict=True)):
        for name, tolerance in tolerances.items():
            expected, got = (getattr(measurement, name) for measurement in pair)
            if not math.isclose(got, expected, rel_tol=tolerance):
                return f"its {name} at step {step} is {got:.6g}, and ours {expected:.6g}"
    return None


def _tokens_per_second(job: JobConfig, steps: list[Measurement]) -> float:
    tokens = (job.training.global_batch_size or 0) * (job.training.seq_length or 0)
    return tokens / median(step.seconds for step in steps[_WARM_UP:])


def figures(job: JobConfig, steps: list[Measurement], ours: list[list[Measurement]], peak: float) -> list[str]:
    """The cells of `comparison`, with the share of the `peak` FLOP/s after the speed."""
    speed, *rest = comparison(job, steps, ours)
    flops = _tokens_per_second(job, steps) * flops_per_token(job.model, job.training.seq_length or 0)
    return [speed, f"{flops / peak:.0%}", *rest]


def comparison(job: JobConfig, steps: list[Measurement], ours: list[list[Measurement]]) -> list[str]:
    """A row's speed, memory, their ratios to each of `ours`, and its last loss."""
    memory = steps[-1].peak_memory_bytes
    ratios = [[b.seconds / a.seconds for a, b in zip(own, steps, strict=True)][_WARM_UP:] for own in ours]
    return [
        f"{_tokens_per_second(job, steps):,.0f}",
        format_bytes(memory),
        " / ".join("{1:.2f}x ({0:.2f}-{2:.2f})".format(*quantiles(ratio)) for ratio in ratios),
        " / ".join(f"{own[-1].peak_memory_bytes / memory:.2f}x" for own in ours),
        f"{steps[-1].loss:.5f}",
    ]


def _installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False


def _entrants(case: Case, arguments: argparse.Namespace, notes: list[str]) -> list[Contender]:
    chosen = []
    for row in case.contenders:
        if row.peer is None:
            chosen.append(row)
        elif row.peer in arguments.peers:
            if missing := [package for package in row.packages if not _installed(package)]:
                notes.append(f"Skipped the peer '{row.peer}': {' and '.join(missing)} is not installed.")
            else:
                chosen.append(row)
    if extra := arguments.also_with:
        chosen.insert(1, OURS._replace(label=f"{OURS.label} {extra}", flags=extra))
    if arguments.also_without_onednn:
        chosen.insert(1, OURS._replace(label=f"{OURS.label} on the peers' GEMMs", options={"onednn": False}))
    return chosen


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="Default: all that are installed.")
    parser.add_argument(
        "--also-with", metavar="FLAGS", help="Another row of ours: --also-with='--recompute-activations'."
    )
    parser.add_argument(
        "--also-without-onednn", action="store_true", help="Another row of ours. On AMD's CPUs, oneDNN is our default."
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for a step, compilation included.")
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    workload, gpus = WORKLOADS[arguments.workload], torch.cuda.device_count()
    model = job_from(workload).model
    device = torch.device("cuda" if gpus else "cpu")
    hardware = torch.cuda.get_device_name() if gpus else f"{_CORES} CPU cores"
    print(f"{arguments.workload} workload, {hardware}, torch {torch.__version__}")

    rows, notes, problems = [_HEADING], [] if gpus else [_RESIDENT], []
    peaks: dict[str, float] = {}
    for name in arguments.cases:
        case = CASES[name]
        if 0 < gpus < case.ranks:
            notes.append(f"Skipped the case '{name}': it needs {case.ranks} GPUs.")
            continue
        if case.llama_only and not model.gated_linear_unit:
            notes.append(f"Skipped the case '{name}': its peers need a Llama-shaped workload.")
            continue
        flags = f"{with_experts(workload) if case.experts else workload} {case.flags}"
        dtype_name = job_from(flags).model.dtype_name
        if dtype_name not in peaks:
            peaks[dtype_name] = measure_gemm_flops(device, getattr(torch, dtype_name), 30)
        peak = peaks[dtype_name]
        notes.append(f"The GEMM peak in {dtype_name} is {peak / 1e9:,.0f} GFLOP/s.")
        contenders = _entrants(case, arguments, notes)
        found, failures = measure(contenders, flags, case.ranks, max(arguments.rounds, 2), arguments.timeout)
        ours = [found[row.label] for row in contenders if row.peer is None and row.label in found]
        for row in contenders:
            if row.label in failures:
                rows.append([name, row.label, "FAILED", *[""] * (len(_HEADING) - 3)])
                problems.append(f"{name}: {row.label} failed: {failures[row.label]}")
                continue
            cells = figures(
                job_from(flags), found[row.label], ours if row.peer else [], peak * (case.ranks if gpus else 1)
            )
            rows.append([name, row.label, *cells])
            if ours and (reason := disagreement(ours[0], found[row.label], job_from(flags).model.bf16)):
                problems.append(f"{name}: {row.label} did not do the same maths: {reason}.")
            if row.peer == "megatron-core" and not gpus:
                notes.append(_FALLBACK)
    print("\n".join([*format_table(rows), *dict.fromkeys(notes)]), flush=True)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
