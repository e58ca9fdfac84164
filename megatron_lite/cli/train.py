"""Pretrain or resume a model, with Megatron-LM's flags. Every switch has a --no- form.

example:
  torchrun --nproc-per-node 4 -m megatron_lite train --preset llama-tiny --mock-data --vocab-size 256 \\
      --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --global-batch-size 8 \\
      --train-iters 20 --lr 1e-3 --log-interval 1 --save runs/tiny
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from megatron_lite.config import ParsedJob
from megatron_lite.config.flags import Parser, parse_job
from megatron_lite.notices import notify


def run(parser: Parser, argv: Sequence[str]) -> int:
    parsed = parse_job(argv, parser)
    if parsed.job.training.dry_run:
        return _dry_run(parsed)

    from megatron_lite.engine import hardware
    from megatron_lite.training.launch import run_job

    job = parsed.job
    rounds_sums = not job.training.disable_bf16_reduced_precision_matmul
    hardware.tune_process(job.model.deterministic_mode, bf16_partial_sums=rounds_sums)
    run_job(parsed, exits_afterwards=True).close()
    return 0


def _dry_run(parsed: ParsedJob) -> int:
    from megatron_lite.sizing.dry_run import describe_job

    world_size = parsed.job.training.world_size or int(os.environ.get("WORLD_SIZE", 0)) or None
    report, notices = describe_job(parsed, world_size)
    if os.environ.get("RANK", "0") == "0":
        notify(*notices)
        print(report)
    return 0
