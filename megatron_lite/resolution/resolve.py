"""From flags to a resolved job. All that can be checked before any long work is checked on the way."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.option import flag_of
from megatron_lite.architecture.reach import REACH_SETTINGS
from megatron_lite.architecture.unread import idle_recompute_modules, unread_settings
from megatron_lite.checkpoint import find_checkpoint
from megatron_lite.config import BatchSchedule, CheckpointConfig, JobConfig, ParsedJob, validate_job
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.config.objective_checks import validate_objective
from megatron_lite.config.validate import validate_paths
from megatron_lite.data import Splits, Tokenizer
from megatron_lite.data.digests import Digest
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.layout import Layout
from megatron_lite.resolution.branch import find_branch
from megatron_lite.resolution.course import begin_reached_phases, check_planned_changes
from megatron_lite.resolution.datasets import settle_data
from megatron_lite.resolution.globs import check_globs
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.resume import check_architecture, check_optimizer, describe_kept, with_architecture
from megatron_lite.resolution.second_model import settle_second_model
from megatron_lite.resolution.stored_schedule import keep_stored_schedule
from megatron_lite.resolution.tokenizer import settle_vocabulary
from megatron_lite.resolution.upcycling import find_upcycled_run, settle_upcycling
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import locate

LayoutChooser = Callable[[JobConfig, frozenset[str], int | None], tuple[JobConfig, str]]
"""(a job, the names that the user gave, the world size) -> (the job with a layout, a notice)."""

DataOpener = Callable[[JobConfig, Tokenizer | None, list[str]], Splits | None]
"""(a job that lacks only its data, its tokenizer, the notices to add to) -> its datasets."""


def resolve_job(
    parsed: ParsedJob,
    world_size: int | None,
    *,
    choose_layout: LayoutChooser,
    layout: Layout | None = None,
    tokenizer: Tokenizer | None = None,
    open_data: DataOpener | None = None,
) -> ResolvedJob:
    """Settle the model, the batch, the layout and the data, in that order. This writes no file.

    Args:
        parsed: The settings as they were given. They are left unchanged.
        world_size: The number of ranks. Default: as few as will do.
        choose_layout: Serves --auto-parallel. It may time an engine, which this package lies below, with other ranks.
        layout: That of process groups which exist already. The job's parallel sizes follow it.
        tokenizer: The caller's own, in place of one that the flags name.
        open_data: Without it, no data is opened.
    """
    communicator_settings(parsed.job.training)  # A mistake in its file should come before any long work.
    start = resolve_model(parsed, tokenizer=tokenizer)
    job = copy.deepcopy(start.job)
    notices = list(start.notices)
    source = start.source
    given = parsed.given.union(*(phase.settings for phase in parsed.job.training.phases))

    if layout is not None:
        job.model.set_layout(layout)
        # The groups exist, so --auto-parallel cannot choose them.
        given |= {name for name in vars(job.model) if name.endswith("_parallel_size") and "virtual" not in name}
    if source and start.under_way:
        _keep_global_batch(job, source, world_size)
        if job.checkpoint.use_checkpoint_opt_param_scheduler and job.checkpoint.load_optim:
            notices += keep_stored_schedule(job, source)
    if job.training.auto_parallel:
        job, notice = choose_layout(job, given, world_size)
        notices.append(notice)
    _settle_layout(job, world_size)
    notices += check_planned_changes(job)
    notices += check_globs(job)
    notices += _describe_unread_settings(job.model, given)
    if "recompute_modules" in given and (idle := idle_recompute_modules(job.model)):
        notices.append(f"--recompute-modules {' '.join(idle)}: no layer of this model has that, so it saves nothing.")

    if source:
        changes = check_architecture(
            job.model, source, start.resume, add_weights=job.checkpoint.add_weights, asked=job.checkpoint.asked_reach
        )
        if job.training.dry_run:  # Otherwise the engine gives them, as it loads.
            notices += changes
        if start.resume and job.checkpoint.load_optim:
            check_optimizer(job.optimizer, source)
        # Loading overwrites all but the added weights.
        job.model.perform_initialization = bool(job.checkpoint.add_weights) and not start.under_way
    notices += _likely_slips(job, given, source, under_way=start.under_way)

    splits = open_data(job, start.tokenizer, notices) if open_data else None
    course = None
    digests: list[Digest] = []
    try:
        if splits:
            course, digests = settle_data(job, splits, start.resumed, notices, tokenizer=start.tokenizer)
    except DataError as error:
        if not job.training.dry_run:
            raise
        notices.append(f"Before this job can train here, fix this: {error}")
    return replace(start, job=job, splits=splits, course=course, digests=tuple(digests), notices=tuple(notices))


def resolve_model(parsed: ParsedJob, *, tokenizer: Tokenizer | None = None) -> ResolvedJob:
    """The first part of `resolve_job`: the source, the architecture and the vocabulary, but no layout."""
    job = copy.deepcopy(parsed.job)
    notices = list(parsed.notices)
    validate_paths(job)
    source, resume = _find_source(job.checkpoint, notices, dry_run=job.training.dry_run)
    if job.checkpoint.load and not resume and not find_checkpoint(job.checkpoint.load):
        if job.checkpoint.exit_on_missing_checkpoint and not source and not job.training.dry_run:
            raise ConfigError(
                f"--load {job.checkpoint.load} holds no checkpoint. Check the path, or drop "
                "--exit-on-missing-checkpoint to start fresh."
            )
        notices.append(f"--load {job.checkpoint.load} holds no checkpoint yet, so the run starts at iteration 0.")
    source, resume = settle_upcycling(job, source, parsed.given, resume=resume, notices=notices)
    job, planned = begin_reached_phases(job, source if resume else None, notices)
    given = (parsed.given - parsed.from_preset.intersection(REACH_SETTINGS)) | planned
    job.checkpoint.asked_reach = tuple(name for name in REACH_SETTINGS if name in given)
    if source:
        described = job.model
        job = _adopt_architecture(job, source, given)
        notices += describe_kept(described, job.model, REACH_SETTINGS if _is_whole(job, described) else parsed.given)
    job.model.max_position_embeddings = job.model.max_position_embeddings or job.training.seq_length
    job.model.reward_head |= job.objective.objective == "reward"
    validate_objective(job)
    under_way = bool(source and resume and source.iteration)
    tokenizer = settle_vocabulary(job, source, parsed.given, under_way=under_way, notices=notices, own=tokenizer)
    settle_second_model(job, source, tokenizer, notices, resume=resume)
    return ResolvedJob(job, tokenizer=tokenizer, source=source, resume=resume, notices=tuple(notices))


def _find_source(config: CheckpointConfig, notices: list[str], *, dry_run: bool) -> tuple[WeightSource | None, bool]:
    if run := find_upcycled_run(config, notices.append):
        return run, True
    if branch := find_branch(config, notices):
        config.load_optim |= branch.metadata.optimizer is not None  # --no-load-optim was about the trunk's state.
        return branch, True
    if config.load:
        fresh_start = config.save and locate(config.load).resolve() == locate(config.save).resolve()
        if find_checkpoint(config.load) or not (fresh_start or config.pretrained_checkpoint or dry_run):
            if not config.finetune or (fresh_start and config.pretrained_checkpoint):
                return WeightSource.of_run(config.load, notices.append), True
            return WeightSource.of_checkpoint(config.load), False
    if config.pretrained_checkpoint:
        return WeightSource.of_model(config.pretrained_checkpoint, leave_out=config.leave_out), False
    if config.finetune and not dry_run:
        raise ConfigError("--finetune needs weights to start from. Give --load or --pretrained-checkpoint.")
    return None, False


def _is_whole(job: JobConfig, model: TransformerConfig) -> bool:
    """Whether the flags mean `model` as it stands, and not as changes to the source's."""
    return bool(model.num_layers) and not (job.checkpoint.use_checkpoint_args or job.checkpoint.pretrained_checkpoint)


def _adopt_architecture(job: JobConfig, source: WeightSource, given: frozenset[str]) -> JobConfig:
    """Flags that describe a whole model must agree with the checkpoint, also in what they leave out.

    But RoPE and windows, which a run may change, are the checkpoint's unless the user has given them.
    """
    adopts = not _is_whole(job, job.model)
    left_open = {"vocab_size", "lora_train_embeddings", *REACH_SETTINGS} - given
    if job.checkpoint.moe_use_upcycling:  # The granularity gives the experts' width.
        left_open |= {"moe_ffn_hidden_size"} - given
    job = with_architecture(job, source.metadata, given if adopts else job.model.architecture().keys() - left_open)
    if "max_position_embeddings" not in given:  # So that a shorter phase does not forget a longer one.
        job.model.max_position_embeddings = source.metadata.longest_sequence()
    return job


def _keep_global_batch(job: JobConfig, source: WeightSource, world_size: int | None) -> None:
    """Left to its default it would follow the number of ranks, and an elastic restart would be another run."""
    training = job.training
    stored = source.metadata.settings
    size = stored.get("--global-batch-size")
    unit = training.micro_batch_size * job.model.layout(world_size).dp
    if training.global_batch_size is not None or training.step_batch_size_schedule:
        return
    if not isinstance(size, int) or size < 1:
        return
    if training.auto_parallel or (stored.get("--micro-batch-size") == training.micro_batch_size and size % unit == 0):
        training.global_batch_size = size


def _settle_layout(job: JobConfig, world_size: int | None) -> None:
    layout = validate_job(job, world_size)
    if not job.model.vocab_size:
        raise ConfigError(
            "The model has no vocabulary. Give a tokenizer (--tokenizer-model bytes, or a Hugging Face name), "
            "or --vocab-size."
        )
    # Recorded as they came out, for a resume on other ranks.
    job.training.global_batch_size = BatchSchedule(job.training, layout.dp).full_size
    job.training.world_size = layout.world_size


def _describe_unread_settings(model: TransformerConfig, given: frozenset[str]) -> list[str]:
    names = unread_settings(model)
    attends = any(kind.spec.follows_cp_comm_type for kind in model.kinds())
    if "attention_dropout" in given and model.attention_dropout and not attends:
        names.append("attention_dropout")
    if not names:
        return []
    flags = ", ".join(flag_of(name, model.details(name)) for name in names)
    kinds = ", ".join(kind.name for kind in model.kinds())
    return [f"No effect on this model's kinds of layer ({kinds}), whose specs do not read them: {flags}."]


def _likely_slips(
    job: JobConfig, given: frozenset[str], source: WeightSource | None, *, under_way: bool
) -> Iterator[str]:
    if job.model.dtype_name != "float16" and {"loss_scale", "initial_loss_scale"} & given:
        yield "The loss is scaled only under --fp16."
    if source and not under_way and job.optimizer.lr and not {"hidden_dropout", "attention_dropout"} & given:
        yield (
            "Dropout is at its default of 0.1. For a model that was trained without, add --hidden-dropout 0 "
            "--attention-dropout 0."
        )
    settings = job.optimizer
    if "spike_window" in given and not settings.spike_factor:
        yield "--spike-window has no effect without --spike-factor."
    if not job.logging.wandb_project and any(name.startswith("wandb_") for name in given):
        yield "Nothing is logged to W&B without --wandb-project."
    if settings.optimizer != "muon" and (idle := sorted(name for name in given if "muon" in name.split("_"))):
        yield f"{flag_of(idle[0])} has no effect on --optimizer {settings.optimizer}."
    if job.model.use_mup and settings.optimizer == "muon" and settings.muon_scale_mode == "spectral":
        yield "Muon's spectral scale grows with the width, which undoes muP. Add --muon-scale-mode unit_rms_norm."
    if job.model.use_mup and job.model.mup_base_hidden_size is None:
        yield "Without --mup-base-hidden-size, --use-mup takes this model's own width as the base, and scales no rate."
    layout = job.model.layout(job.training.world_size)
    instances = settings.num_distributed_optimizer_instances
    if 1 < instances == layout.dp * layout.cp:
        yield (
            f"--num-distributed-optimizer-instances {instances} leaves one rank in each group, so nothing is sharded. "
            "It counts the groups, not the ranks of one."
        )
    if job.model.moe_router_force_load_balancing and job.model.num_moe_experts:
        yield "--moe-router-force-load-balancing routes at random. The run is good for timing, and its weights are not."
    if not source and job.checkpoint.add_weights:
        yield "--add-weights changes nothing, since all weights are new. Did you mean to give --pretrained-checkpoint?"
    if not source and job.model.lora_rank:
        yield "LoRA freezes a model that is still random. Did you mean to give --pretrained-checkpoint?"
