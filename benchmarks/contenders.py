"""What a contender is, and ours. The others are in `peers/`.

A contender turns a job into a function that trains one step. All start from the same weights and do the
same maths: gradient accumulation, clipping and fused AdamW.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from megatron_lite.comm import Group
from megatron_lite.config import JobConfig
from megatron_lite.engine.hardware import tune_process
from megatron_lite.training import Engine

Batch = dict[str, np.ndarray]
Step = Callable[[Batch], tuple[float, float]]
"""Returns the mean loss, or 0 on a rank that never sees it, and the gradient's norm before clipping."""


def megatron_lite(job: JobConfig, world: Group, onednn: bool = True, as_command: bool = True) -> Step:
    """Without `as_command`, the process is left as a script that only makes an `Engine` would have it."""
    torch.backends.mkldnn.enabled = onednn
    if as_command:
        tune_process(deterministic=False)
    else:
        torch.set_flush_denormal(False)
    engine = Engine(job)

    def step(batch: Batch) -> tuple[float, float]:
        result = engine.train_step(batch)
        return result.loss, result.grad_norm

    return step
