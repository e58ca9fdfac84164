"""Training speed and memory of the newer families beside `transformers`, and the delta net on long sequences.

`transformers` makes each model, and both sides start from that file. As in `benchmarks.throughput`, the
contenders take one step each in shuffled turn, and every step's loss and gradient norm must agree. The peer
has a row for each of its ways to run experts: compare with the best.

example:
  python -m benchmarks.families --families qwen3_next gpt_oss --rounds 10
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import throughput
from benchmarks.cases import OURS, Contender
from benchmarks.family_models import DELTA_NET_ALONE, MODELS
from benchmarks.workloads import batch_for, job_from
from megatron_lite.display import format_bytes, format_table
from megatron_lite.engine.hardware import tune_process
from megatron_lite.errors import UserError
from megatron_lite.training import Engine

# `transformers` neither moves a router's bias nor, by default, adds a balancing loss.
_TRAINING = """--hidden-dropout 0 --attention-dropout 0 --lr 1e-4 --lr-decay-style constant
    --moe-router-bias-update-rate 0"""
_HEADING = ["family", "contender", "tokens/s", "peak memory", "our speed-up (quartiles)", "our memory", "loss"]


def prepare(keys: dict[str, Any], folder: Path) -> str:
    """Save a model in `folder / "hf"`, and import it. Returns the flags of a job that starts from it."""
    # Our own workers import this module too, and their memory must not include `transformers`.
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    from megatron_lite.convert.importing import import_checkpoint

    logging.disable_progress_bar()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys)).save_pretrained(folder / "hf")
    import_checkpoint(folder / "hf", folder / "ours")
    return f"{_TRAINING} --pretrained-checkpoint {folder / 'ours'} --vocab-size {keys['vocab_size']}"


def _peers(keys: dict[str, Any], folder: Path, *, compiled: bool) -> list[Contender]:
    def peer(label: str, **options: Any) -> Contender:
        options["folder"] = str(folder / "hf")
        return Contender(f"transformers{label}", "benchmarks.peers.pytorch:from_folder", "transformers", (), options)

    if "num_experts_per_tok" not in keys:
        return [peer(""), *([peer(" compiled", compiled=True)] if compiled else [])]
    peers = [peer(f", {experts} experts", experts=experts) for experts in ("grouped_mm", "eager")]
    return [*peers, *([peer(" compiled", experts="grouped_mm", compiled=True)] if compiled else [])]


def compare(name: str, folder: Path, arguments: argparse.Namespace) -> tuple[list[list[str]], list[str]]:
    """A family's rows of the table, and what went wrong."""
    try:
        flags = prepare(MODELS[name], folder)
    except UserError as error:
        return [], [f"{name} cannot be imported: {error}"]
    flags += f" --seq-length {arguments.seq_length} --global-batch-size 2 --micro-batch-size 2"
    contenders = [OURS, *_peers(MODELS[name], folder, compiled=arguments.compiled)]
    found, failures = throughput.measure(contenders, flags, 1, max(arguments.rounds, 2), arguments.timeout)
    problems = [f"{name}: {label} failed: {reason}" for label, reason in failures.items()]
    ours = found.get(OURS.label)
    rows = []
    for label, steps in found.items():
        against = [ours] if ours and label != OURS.label else []
        rows.append([name, label, *throughput.comparison(job_from(flags), steps, against)])
        if against and (reason := throughput.disagreement(against[0], steps, bf16=False)):
            problems.append(f"{name}: {label} did not do the same maths: {reason}.")
    return rows, problems


def _allocated_by(step: Callable[[], object]) -> int:
    """The most that a step's own tensors take at once. Resident size would hide that behind the libraries'."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def delta_net_scaling(folder: Path, length: int, rounds: int) -> list[list[str]]:
    """A training step of one delta net, at `length` and at ten times that."""
    flags = f"{prepare(DELTA_NET_ALONE, folder)} --global-batch-size 1 --micro-batch-size 1"
    tune_process(deterministic=False)
    steps = {}
    for tokens in (length, 10 * length):
        job = job_from(f"{flags} --seq-length {tokens}")
        steps[tokens] = partial(Engine(job).train_step, batch_for(job, 0))
        steps[tokens]()
    times: dict[int, list[float]] = {tokens: [] for tokens in steps}
    for _ in range(rounds):
        for tokens, step in steps.items():
            start = time.perf_counter()
            step()
            times[tokens].append(time.perf_counter() - start)
    seconds = {tokens: median(taken) for tokens, taken in times.items()}
    memory = {tokens: _allocated_by(step) for tokens, step in steps.items()}
    return [
        ["delta net, tokens", "step", "ratio", "a step's tensors", "ratio"],
        *(
            [
                f"{tokens:,}",
                f"{seconds[tokens] * 1000:,.0f} ms",
                f"{seconds[tokens] / seconds[length]:.1f}x",
                format_bytes(memory[tokens]),
                f"{memory[tokens] / memory[length]:.1f}x",
            ]
            for tokens in steps
        ),
    ]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--delta-net-length", type=int, default=512, help="The shorter sequence. 0 skips that table.")
    parser.add_argument("--compiled", action="store_true", help="Also compile the peer, which takes minutes.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for a step, compilation included.")
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    rows, problems = [_HEADING], []
    for name in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            new_rows, new_problems = compare(name, Path(folder), arguments)
        rows += new_rows
        problems += new_problems
    print("\n".join(format_table(rows)), flush=True)
    if arguments.delta_net_length:
        with tempfile.TemporaryDirectory() as folder:
            scaling = delta_net_scaling(Path(folder), arguments.delta_net_length, max(arguments.rounds, 1))
        print("\n".join(["", *format_table(scaling)]))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
