"""What TensorBoard costs a step, for 58 layers of 256 experts: `python -m benchmarks.tensorboard_cost`."""

from __future__ import annotations

import io
import tempfile
import time
from contextlib import closing, redirect_stdout
from pathlib import Path

import torch

from benchmarks.workloads import job_from
from megatron_lite.engine.result import StepResult
from megatron_lite.training.report import Interval, Reporter, Step

_STEPS = 200
_MODEL = "--num-layers 58 --hidden-size 64 --num-attention-heads 4 --vocab-size 256 --num-experts 256"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = job_from(f"{_MODEL} --tensorboard-dir {folder}")
        results = [StepResult.zeros(job.model, 1, 4096, torch.device("cpu")) for _ in range(_STEPS)]
        for result in results:
            result.values.uniform_(1, 1000)
        with closing(Reporter(job, 1, active=True)) as reporter, redirect_stdout(io.StringIO()):
            start_own, start_all = time.thread_time(), time.process_time()
            for number, result in enumerate(results, 1):
                reporter.training(Interval([Step(number, number, result)], 1.0, _STEPS, 1e12, 0, None))
            own = time.thread_time() - start_own
        everything = time.process_time() - start_all
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(
        f"A step takes {1000 * own / _STEPS:.2f} ms of the training thread, {1000 * everything / _STEPS:.2f} ms of "
        f"all threads, and {size / _STEPS / 1000:.1f} KB."
    )


if __name__ == "__main__":
    main()
