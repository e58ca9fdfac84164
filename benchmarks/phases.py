"""Times finding a sample in a run of many datasets and phases, and the start-up and the record of such a run.

python -m benchmarks.phases --datasets 3000 --phases 20
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_lite.config import parse_job
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.resolution.datasets import open_named_data
from megatron_lite.resolution.history import order_from_json
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout

_STEPS_A_PHASE = 20
_BATCH = 1024
_LENGTHS = (64, 128, 512, 256)


def write_job(folder: Path, datasets: int, phases: int) -> Path:
    """Each phase has nine tenths of the datasets, in another order, with other weights and another length."""
    draw = random.Random(0)
    for number in range(datasets):
        with IndexedDatasetWriter(folder / f"d{number}", 256) as writer:
            writer.add_document(np.random.default_rng(number).integers(256, size=draw.randrange(8000, 16000)))
    entries = []
    for phase in range(phases):
        chosen = draw.sample(range(datasets), max(datasets * 9 // 10, 1))
        blend = folder / f"blend{phase}.txt"
        blend.write_text("".join(f"{draw.uniform(0.001, 1):.6f} {folder}/d{number}\n" for number in chosen))
        settings = {"data-args-path": str(blend), "seq-length": _LENGTHS[phase % len(_LENGTHS)]}
        entries.append({"after-iteration": phase * _STEPS_A_PHASE, **settings} if phase else settings)
    job = folder / "job.yaml"
    job.write_text(json.dumps({**entries[0], "phases": entries[1:]}))
    return job


def measure(datasets: int, phases: int, samples: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), datasets, phases)
        flags = f"--preset llama-tiny --vocab-size 256 --split 1 --global-batch-size {_BATCH} --config {job}"
        start = time.perf_counter()
        parsed = parse_job([*flags.split(), "--train-iters", str(phases * _STEPS_A_PHASE)])
        resolved = resolve_job(parsed, 1, choose_layout=choose_layout, open_data=open_named_data)
        figures = {"start-up (s)": time.perf_counter() - start}
        assert resolved.course is not None and resolved.splits is not None
        history = resolved.course.history
        record = history.to_json()
        figures["record in a checkpoint (MB)"] = len(json.dumps(record)) / 1e6
        start = time.perf_counter()
        order_from_json(record)
        figures["reading that record (s)"] = time.perf_counter() - start

        train = resolved.course.in_order(resolved.splits).train
        indices = random.Random(1).choices(range(phases * _STEPS_A_PHASE * _BATCH), k=samples)
        for name, call in (("finding a sample", history.order.locate), ("finding and reading it", train.__getitem__)):
            times = []
            for index in indices:
                start = time.perf_counter()
                call(index)
                times.append(1000 * (time.perf_counter() - start))
            figures[f"{name}, median (ms)"] = statistics.median(times)
            figures[f"{name}, 99th percentile (ms)"] = statistics.quantiles(times, n=100)[-1]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=3000)
    parser.add_argument("--phases", type=int, default=20)
    parser.add_argument("--samples", type=int, default=10_000)
    arguments = parser.parse_args()
    for name, value in measure(arguments.datasets, arguments.phases, arguments.samples).items():
        print(f"{name:<45}{value:8.3f}")


if __name__ == "__main__":
    main()
