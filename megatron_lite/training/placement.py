"""Finds the ranks that a job runs on, and their process groups."""

from __future__ import annotations

from megatron_lite import parallel_state
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import JobConfig, JobLike, ParsedJob, as_parsed, validate_job
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.data import Tokenizer
from megatron_lite.layout.communicators import CommunicatorSettings
from megatron_lite.notices import notify
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.resolve import DataOpener, resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.tensor_parallel.module import check_sizes_agree
from megatron_lite.training.setup import Setup


def find_ranks(job: JobConfig, context: ParallelContext | None) -> tuple[Group, ParallelContext | None]:
    """All ranks, and their groups if those exist: the caller's `context`, or else `parallel_state`'s."""
    communicator_settings(job.training)  # A mistake in its file should come before the wait for other ranks.
    if context is None and parallel_state.model_parallel_is_initialized():
        context = parallel_state.get_context()
    if context is None:
        training = job.training
        return parallel_state.get_world(training.distributed_backend, training.distributed_timeout_minutes), None
    check_sizes_agree(job.model, context)
    return context.world, context


def resolve_on_ranks(
    parsed: ParsedJob,
    world: Group,
    context: ParallelContext | None,
    *,
    tokenizer: Tokenizer | None = None,
    open_data: DataOpener | None = None,
) -> ResolvedJob:
    """`resolve_job`, for what `find_ranks` found."""
    layout = None if context is None else context.layout
    return resolve_job(
        parsed, world.size(), choose_layout=choose_layout, layout=layout, tokenizer=tokenizer, open_data=open_data
    )


def make_groups(job: JobConfig, world: Group, context: ParallelContext | None) -> ParallelContext:
    """The groups that `job` asks for, unless `context` has them already."""
    communicators = communicator_settings(job.training)
    if context is None:
        context = ParallelContext(validate_job(job, world.size()), world, communicators=communicators)
    if parallel_state.model_parallel_is_initialized() and context is parallel_state.get_context():
        parallel_state.set_pipeline_schedule(job.model.pipeline_schedule)
    if communicators != CommunicatorSettings() and world.size() > 1 and is_last_rank(world):
        if world.device.type != "cuda":
            notify("The flags that tune NCCL have no effect on CPUs.")
        elif communicators != context.communicators:
            notify(
                "The flags that tune NCCL have no effect, since the groups exist already. Give them as arguments of "
                "parallel_state.initialize_model_parallel."
            )
    return context


def place_job(config: JobLike | Setup, context: ParallelContext | None) -> tuple[Setup, ParallelContext]:
    """All of the above in one call, as in the first release."""
    given = config if isinstance(config, Setup) else as_parsed(config)
    world, context = find_ranks(given.job, context)
    resolved = given.frozen(context) if isinstance(given, Setup) else resolve_on_ranks(given, world, context)
    if is_last_rank(world):
        notify(*resolved.notices)
    return Setup.of(resolved), make_groups(resolved.job, world, context)


def is_last_rank(world: Group) -> bool:
    """As in Megatron-LM, that rank speaks for all."""
    return world.rank() == world.size() - 1
