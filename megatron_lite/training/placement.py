"""Puts a job on ranks."""

from __future__ import annotations

import copy
import sys
from dataclasses import replace

from megatron_lite import parallel_state
from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobLike, ParsedJob, as_parsed, validate_job
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.layout.communicators import CommunicatorSettings
from megatron_lite.resolution.resolve import Setup, resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.tensor_parallel.module import check_sizes_agree


def set_up(parsed: ParsedJob, world_size: int | None) -> Setup:
    """`resolve_job`, with the planner to serve --auto-parallel."""
    return resolve_job(parsed, world_size, choose_layout=choose_layout)


def place_job(config: JobLike | Setup, context: ParallelContext | None) -> tuple[Setup, ParallelContext]:
    """Settle and validate a job, and find or make its context. Parallel sizes left at 1 follow an existing one."""
    own = replace(config, job=copy.deepcopy(config.job)) if isinstance(config, Setup) else as_parsed(config)
    model, training = own.job.model, own.job.training
    communicators = communicator_settings(training)
    if context is None and parallel_state.model_parallel_is_initialized():
        context = parallel_state.get_context()
    if context is None:
        world = parallel_state.get_world(training.distributed_backend, training.distributed_timeout_minutes)
    else:
        check_sizes_agree(model, context)
        model.set_layout(context.layout)
        if isinstance(own, ParsedJob):  # The groups exist, so --auto-parallel cannot choose them.
            own.given |= {name for name in vars(model) if name.endswith("_parallel_size") and "virtual" not in name}
        world = context.world
    notices = []
    if isinstance(own, ParsedJob):
        own = set_up(own, world.size())
        notices = list(own.notices)
    if context is None:
        context = ParallelContext(validate_job(own.job, world.size()), world, communicators=communicators)
    if communicators != CommunicatorSettings() and world.size() > 1:
        if world.device.type != "cuda":
            notices.append("The flags that tune NCCL have no effect on CPUs.")
        elif communicators != context.communicators:
            notices.append(
                "The flags that tune NCCL have no effect, since the groups exist already. Give them as arguments of "
                "parallel_state.initialize_model_parallel."
            )
    if world.rank() == world.size() - 1:
        for notice in notices:
            print(notice, file=sys.stderr)
    return own, context
