"""The product's engine and a batch for it, in a process that plays a rank."""

from __future__ import annotations

import shlex

import numpy as np

from megatron_lite.engine.batch import LocalBatch
from megatron_lite.training import Engine


def build_engine(flags: str) -> Engine:
    """The engine joins the job by itself, as under torchrun. Only `pretrain.py` starts the watchdog."""
    return Engine(shlex.split(flags))


def batch_for(engine: Engine, document_length: int | None = None) -> LocalBatch:
    """A global batch of the engine's size. With `document_length`, each sample packs documents of so many tokens."""
    training = engine.job.training
    assert training.seq_length is not None and training.global_batch_size is not None
    tokens = np.zeros(training.seq_length, dtype=np.int64)
    sample = {"tokens": tokens, "labels": tokens}
    if document_length:
        sample["document_ids"] = np.arange(training.seq_length) // document_length
    return engine.load_batch([sample] * training.global_batch_size)
