"""Our engine, set up as `pretrain.py` sets it up."""

from __future__ import annotations

import dataclasses
import sys
from functools import cache
from typing import Any

import numpy as np

from benchmarks.cuda.contenders import Step
from megatron_lite.config import JobConfig, as_parsed
from megatron_lite.config.objective import ObjectiveConfig, SecondModel
from megatron_lite.engine.hardware import tune_process
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.resolve import resolve_model
from megatron_lite.training import Engine


def build(job: JobConfig, *, fla: bool = True) -> Step:
    """Without `fla`, the process runs as if flash-linear-attention were not installed."""
    if not fla:
        sys.modules["fla"] = None
    tune_process(deterministic=False)
    engine = _with_random_teacher(job) if job.objective.objective == "distill" else Engine(job)

    @cache
    def batch(micro_batches: int) -> Any:
        """In a run, a thread loads it ahead of time."""
        samples = micro_batches * job.training.micro_batch_size * engine.context.layout.dp
        ids = np.zeros((samples, job.training.seq_length or 0), dtype=np.int64)
        fields = {"tokens": ids, "labels": ids}
        if job.objective.reads_pairs:
            fields |= _one_pair_each(*ids.shape, last_tokens_only=job.objective.objective == "reward")
        return engine.load_batch(fields)

    def step(micro_batches: int) -> None:
        engine.train_step(batch(micro_batches)).send_to_host()

    return step


def _one_pair_each(samples: int, length: int, *, last_tokens_only: bool) -> dict[str, np.ndarray]:
    documents, positions = np.divmod(np.tile(np.arange(length), (samples, 1)), length // 2)
    first_target = length // 2 - 1 if last_tokens_only else 0
    return {"document_ids": documents, "position_ids": positions, "loss_mask": positions >= first_target}


def _with_random_teacher(job: JobConfig) -> Engine:
    """A run reads its teacher from a checkpoint, which here would only take time."""
    alone = dataclasses.replace(job, objective=ObjectiveConfig())
    student = resolve_model(as_parsed(alone)).job
    record = {"seed": 0, "init_method_std": student.model.init_method_std}
    teacher = SecondModel(record=record, architecture=student.model.architecture())
    objective = dataclasses.replace(job.objective, second_model=teacher)
    return Engine(ResolvedJob(dataclasses.replace(student, objective=objective)))
