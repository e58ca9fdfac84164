"""Our engine, set up as `pretrain.py` sets it up."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from benchmarks.cuda.contenders import Step
from megatron_lite.config import JobConfig
from megatron_lite.engine.hardware import tune_process
from megatron_lite.training import Engine


def build(job: JobConfig) -> Step:
    tune_process(deterministic=False)
    engine = Engine(job)

    @cache
    def batch(micro_batches: int) -> Any:
        """In a run, a thread loads it ahead of time."""
        samples = micro_batches * job.training.micro_batch_size * engine.context.layout.dp
        ids = np.zeros((samples, job.training.seq_length or 0), dtype=np.int64)
        return engine.load_batch({"tokens": ids, "labels": ids})

    def step(micro_batches: int) -> None:
        engine.train_step(batch(micro_batches)).send_to_host()

    return step
