"""Everything that needs a GPU, in under ten minutes and with no network: `make gpu-check`.

Each part has a time limit, and a failure does not stop the later parts. Values come before speeds, so that speeds are
what is left out if the time runs short. The summary says what was not run, and why.
"""

from __future__ import annotations

import importlib.util
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.workloads import WORKLOADS, job_from
from megatron_lite.config import flops_per_token
from megatron_lite.engine.hardware import listed_peak_flops

_ROOT = Path(__file__).parent.parent
_SECONDS_IN_ALL = 570
_LEAST_SECONDS = 15
_SECONDS_TO_END = 10

_JOB = """--preset gpt2 --bf16 --mock-data --micro-batch-size 8 --lr 3e-4 --train-iters 30 --log-interval 10
    --log-throughput --use-distributed-optimizer --exit-interval 20"""
_SMALL = "--preset llama-tiny --vocab-size 256 --num-attention-heads 8 --num-layers 8 --global-batch-size 16"
_SELFCHECKS = {
    "TP": "--tensor-model-parallel-size {ranks} --sequence-parallel --tp-comm-overlap",
    "PP": "--pipeline-model-parallel-size {ranks} --pipeline-schedule interleaved --num-layers 16",
    "EP": "--expert-model-parallel-size {ranks} --num-experts 8 --use-distributed-optimizer",
}
_TIMED = "--mock-data --train-iters 12 --log-interval 2"
_LORA = "--preset llama3-8b --bf16 --seq-length 4096 --lora-rank 16 --global-batch-size 4 --lr 1e-4"
# The flags of each, and its aim on an H100.
_THROUGHPUTS = {
    "Llama 1B": (WORKLOADS["llama-1b"], "50% MFU"),
    "GPT-2": (WORKLOADS["gpt2"], "460,000 tokens/s"),
    "Llama-3 8B LoRA at length 4,096": (_LORA, "12,473 tokens/s"),
}


@dataclass(frozen=True)
class Part:
    """One run of Python.

    Attributes:
        packages, gpus: What it needs.
        figures: Reads what it measured, once it has passed.
    """

    name: str
    arguments: str
    seconds: int
    packages: tuple[str, ...] = ()
    gpus: int = 1
    figures: Callable[[], str] | None = None


def parts_for(gpus: int, folder: Path) -> list[Part]:
    """In the order of running. They write only under `folder`."""
    ranks = max(count for count in (2, 4, 8) if count <= max(gpus, 2))  # These divide every model here.
    on_all = f"-m torch.distributed.run --standalone --nproc-per-node {gpus}"
    on_several = f"-m torch.distributed.run --standalone --nproc-per-node {ranks}"
    saves = shlex.quote(str(folder / "run"))
    job = f"{on_all} pretrain.py {_JOB} --save {saves} --load {saves}"
    pytest = "-m pytest -m gpu -q --maxfail 30 -p no:cacheprovider"
    for_tests = ("pytest", "hypothesis")

    parts = [
        Part("layouts", f"{pytest} tests/gpu", 120, for_tests),
        Part("NCCL's calls", f"{on_all} -m benchmarks.nccl_calls", 40),
        Part("a job under torchrun", job, 60),
        Part("its resume", job, 45),
    ]
    for axis, layout in _SELFCHECKS.items():
        arguments = f"{on_several} -m megatron_lite selfcheck {_SMALL} {layout.format(ranks=ranks)}"
        parts.append(Part(f"{axis} against one process", arguments, 50, gpus=2))
    parts.append(Part("kernels", f"{pytest} {shlex.join(_other_gpu_tests())}", 170, for_tests))
    for number, (name, (flags, aim)) in enumerate(_THROUGHPUTS.items()):
        metrics = folder / f"metrics_{number}.jsonl"
        arguments = f"pretrain.py {flags} {_TIMED} --metrics-file {shlex.quote(str(metrics))}"
        parts.append(Part(name, arguments, 60, figures=partial(_throughput, metrics, flags, aim)))
    beside_a_peer = "-m benchmarks.throughput --cases one --rounds 8 --workload llama-1b --peers compiled"
    return [
        *parts,
        Part("experts' weight gradients", "-m benchmarks.expert_gradients", 35),
        Part("NCCL's settings and --tp-comm-overlap", f"{on_several} -m benchmarks.nccl_settings", 120, gpus=2),
        Part("Llama 1B beside transformers", beside_a_peer, 150, ("transformers",)),
    ]


def _other_gpu_tests() -> list[str]:
    """Only these are collected, since other test files import packages that a GPU's machine may lack."""
    files = [path.relative_to(_ROOT) for path in sorted(_ROOT.glob("tests/**/test_*.py"))]
    others = [path for path in files if path.parts[1] not in ("gpu", "cuda")]
    return [str(path) for path in others if path.parts[1] == "kernels" or "mark.gpu" in (_ROOT / path).read_text()]


def _throughput(metrics: Path, flags: str, aim: str) -> str:
    _, *records = map(json.loads, metrics.read_text().splitlines())  # The first includes compilation.
    speed = median(record["tokens_per_second"] for record in records)
    job = job_from(flags)
    text = f"{speed:,.0f} tokens/s"
    if torch.cuda.is_available() and (peak := listed_peak_flops(torch.cuda.get_device_name())):
        text += f", {speed * flops_per_token(job.model, job.training.seq_length or 0) / peak:.1%} MFU"
    return f"{text}. The aim on an H100 is {aim}"


def run_parts(parts: list[Part], gpus: int, seconds_in_all: float = _SECONDS_IN_ALL) -> tuple[list[str], bool]:
    """A line on each part, and whether all that this machine has the GPUs for have passed."""
    deadline = time.monotonic() + seconds_in_all
    lines = []
    all_passed = True
    for part in parts:
        if gpus < part.gpus:
            lines.append(f"{part.name}: not run, since it needs {part.gpus} GPUs and there is {gpus}")
            continue
        print(f"\n== {part.name}", flush=True)
        outcome = _run(part, deadline - time.monotonic())
        if outcome != "passed":
            all_passed = False
        elif part.figures:
            outcome = part.figures()
        lines.append(f"{part.name}: {outcome}")
    return lines, all_passed


def _run(part: Part, seconds_left: float) -> str:
    if missing := [name for name in part.packages if importlib.util.find_spec(name) is None]:
        return f"not run, for lack of {' and '.join(missing)}"
    if seconds_left < _LEAST_SECONDS:
        return f"not run, for lack of time. To run it alone: python {shlex.join(shlex.split(part.arguments))}"
    seconds = min(part.seconds, seconds_left)
    process = psutil.Popen([sys.executable, *shlex.split(part.arguments)], cwd=_ROOT, stdin=subprocess.DEVNULL)
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        _end_with_children(process)
        return f"STOPPED after {seconds:.0f} s"


def _end_with_children(process: psutil.Process) -> None:
    """A rank that hangs in a call ignores SIGTERM, and would keep its GPU from the later parts."""
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, _SECONDS_TO_END)


def main() -> int:
    if not torch.cuda.is_available():
        print(f"gpu-check needs a CUDA device, and torch {torch.__version__} sees none. Run `make test` instead.")
        return 2
    gpus = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder:
        lines, all_passed = run_parts(parts_for(gpus, Path(folder)), gpus)
    print("\n".join([f"\n== {gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}", *lines]))
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
