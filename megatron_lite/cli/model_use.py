"""What `eval` and `generate` share: their flags, and loading the model on every rank."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megatron_lite.cli.some_flags import CHECKPOINT_HELP, parse_some_flags
from megatron_lite.cli.world import joined_world
from megatron_lite.config import JobConfig
from megatron_lite.config.flags import Parser

if TYPE_CHECKING:
    from megatron_lite.checkpoint import Checkpoint
    from megatron_lite.inference import InferenceModel

_SETTINGS = {
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "distributed_backend",
    "distributed_timeout_minutes",
    "tokenizer_model",
    "tokenizer_type",
    "vocab_file",
    "merge_file",
    "leave_out",
}


def parse_arguments(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, JobConfig]:
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON value.")
    precision = parser.add_mutually_exclusive_group()
    for flag, dtype, text in (
        ("--fp32", "float32", "Compute in fp32. Default: this on CPUs, and on GPUs the checkpoint's precision."),
        ("--bf16", "bfloat16", "Compute in bf16."),
        ("--fp16", "float16", "Compute in fp16."),
    ):
        precision.add_argument(flag, dest="dtype", action="store_const", const=dtype, help=text)
    refusal = f"is a training flag that {parser.prog} has no use for. Leave it out."
    arguments, job = parse_some_flags(parser, argv, lambda setting: setting.name in _SETTINGS, refusal)
    return arguments, job


@contextmanager
def loaded_model(checkpoint: Checkpoint, job: JobConfig, dtype: str | None) -> Iterator[InferenceModel]:
    """Join torchrun's job, if there is one, for the length of the block."""
    from megatron_lite.comm import ParallelContext
    from megatron_lite.convert.progress import plain_warnings, progress_bar
    from megatron_lite.engine.hardware import tune_process
    from megatron_lite.inference import InferenceModel

    tune_process(deterministic=False)
    with joined_world(job) as world:
        context = ParallelContext(job.model.layout(world.size()), world)
        with plain_warnings(show=context.rank == 0), progress_bar(0, "Loading", show=context.rank == 0) as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            leave_out = job.checkpoint.leave_out
            model = InferenceModel(checkpoint, context=context, dtype=dtype, progress=show, leave_out=leave_out)
        yield model
