"""DPO's speed and memory beside TRL's DPOTrainer, on a CPU.

Both start from the same model, and train in fp32 with fused AdamW on the same pairs, with no recomputation. A step is
one micro-batch: a packed sample for us, and the same pairs padded for TRL. The contenders take their steps in turn, as
in `benchmarks.throughput`, and every step's loss and gradient norm must agree.

example:
  pip install --no-deps trl==1.20.0
  python -m benchmarks.dpo
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.cases import Contender
from benchmarks.contenders import Step
from benchmarks.dpo_pairs import make_pairs, pairs_by_step, training_samples, write_pairs
from benchmarks.throughput import Steps, disagreement, measure
from benchmarks.workloads import job_from
from megatron_lite.comm import Group
from megatron_lite.config import JobConfig
from megatron_lite.data import build_tokenizer
from megatron_lite.display import format_bytes, format_table
from megatron_lite.engine.hardware import tune_process
from megatron_lite.training import Engine

_WARM_UP = 2  # As in `measure`.
_PAIRS_IN_A_STEP = 4
_TRAINING = """--objective dpo --hidden-dropout 0 --attention-dropout 0 --lr 1e-6 --lr-decay-style constant
    --micro-batch-size 1 --global-batch-size 1"""
# The workers draw a batch of random ids for each step, which needs a model's sizes. Nothing here reads that batch.
_ANY_MODEL = "--preset llama-tiny --vocab-size 64"


def build(job: JobConfig, world: Group, *, flags: str, onednn: bool = True) -> Step:
    torch.backends.mkldnn.enabled = onednn
    tune_process(deterministic=False)
    engine = Engine(flags)
    samples = training_samples(engine.job, engine.tokenizer)
    numbers = itertools.count()

    def step(_: object) -> tuple[float, float]:
        result = engine.train_step([samples[next(numbers)]])
        return result.loss, result.grad_norm

    return step


def _contenders(arguments: argparse.Namespace, flags: str, batches: list[list[int]]) -> list[Contender]:
    ours = {"flags": f"{flags} --pretrained-checkpoint {arguments.model}"}
    theirs = {"model": arguments.model, "batches": batches}
    rows = [
        Contender("megatron_lite", "benchmarks.dpo:build", options=ours),
        Contender("TRL", "benchmarks.dpo_trl:build", "trl", options=theirs),
    ]
    if arguments.also_precomputed:
        label = "TRL, reference precomputed and not timed"
        rows.append(rows[1]._replace(label=label, options=theirs | {"precompute": True}))
    if arguments.also_without_onednn:
        rows.append(rows[0]._replace(label="megatron_lite on TRL's GEMMs", options=ours | {"onednn": False}))
    return rows


def _table(found: Steps) -> list[list[str]]:
    ours = found["megatron_lite"]
    rows = [["contender", "s/step", "peak memory", "our speed-up", "our memory", "loss"]]
    for label, steps in found.items():
        ratios = [theirs.seconds / own.seconds for own, theirs in zip(ours, steps, strict=True)][_WARM_UP:]
        memory = steps[-1].peak_memory_bytes
        rows.append(
            [
                label,
                f"{median(step.seconds for step in steps[_WARM_UP:]):.2f}",
                format_bytes(memory),
                f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
                f"{ours[-1].peak_memory_bytes / memory:.2f}x",
                f"{steps[-1].loss:.5f}",
            ]
        )
    return rows


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hugging Face name or folder.")
    parser.add_argument("--seq-length", type=int, default=1024, help="A step's tokens, in about four pairs.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--also-precomputed", action="store_true", help="Another row: TRL, holding no reference.")
    parser.add_argument(
        "--also-without-onednn", action="store_true", help="Another row of ours. On AMD's CPUs, oneDNN is our default."
    )
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for a step, loading included.")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seq_length < 128:
        parser.error("Give at least 1 round, and a length of at least 128.")
    if importlib.util.find_spec("trl") is None:
        parser.error("TRL is not installed. Run: pip install --no-deps trl==1.20.0")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", CUDA_VISIBLE_DEVICES="")
    steps = _WARM_UP + arguments.rounds
    # A prompt is about a third of a side. Replies vary by a quarter each way, so TRL pads little.
    side = arguments.seq_length // (2 * _PAIRS_IN_A_STEP)
    prompt = side // 3
    reply = side - prompt - 4
    pairs = make_pairs(
        _PAIRS_IN_A_STEP * steps,
        prompt_words=range(prompt, prompt + 1),
        reply_words=range(reply * 3 // 4, reply * 5 // 4),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = write_pairs(Path(folder, "pairs.jsonl"), pairs)
        flags = f"{_TRAINING} --seq-length {arguments.seq_length} --preference-data-path {path}"
        job = job_from(f"{flags} {_ANY_MODEL} --tokenizer-model {arguments.model}")
        samples = training_samples(job, build_tokenizer(job.data, None))
        batches = pairs_by_step(samples, steps=steps, batch_size=1)
        contenders = _contenders(arguments, flags, batches)
        found, failures = measure(contenders, f"{flags} {_ANY_MODEL}", 1, arguments.rounds, arguments.timeout)
    if failures:
        return 1
    print(f"{arguments.model}, {arguments.seq_length} tokens a step, in {[len(batch) for batch in batches]} pairs")
    print("\n".join(format_table(_table(found))))
    print("Memory is the peak resident size, which includes the libraries that each imports.")
    reasons = {label: disagreement(found["megatron_lite"], theirs, bf16=False) for label, theirs in found.items()}
    for label, reason in reasons.items():
        if reason:
            print(f"{label} did not do the same maths: {reason}.", file=sys.stderr)
    return 1 if any(reasons.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
