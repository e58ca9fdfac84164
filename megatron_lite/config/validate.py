"""Checks a whole job. Each error names the flags, their values and a way out."""

from __future__ import annotations

import math

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.option import check_ranges, flag_of
from megatron_lite.architecture.requirements import TP_FLAG, require
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.job import JobConfig
from megatron_lite.config.model_checks import validate_model as validate_model
from megatron_lite.config.objective_checks import check_objective_fits_run, validate_objective
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.config.phases import later_phases
from megatron_lite.config.second_model import second_model
from megatron_lite.config.update_rules import BUILT_IN_RULES
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.paths import local_path, refuse_credentials


def validate_sequence(model: TransformerConfig, layout: Layout, seq_length: int) -> None:
    """Whether samples of this length can be split under `layout`."""
    factors = {}
    if layout.tp > 1 and (model.sequence_parallel or model.num_moe_experts or model.distribute_saved_activations):
        factors[f"{TP_FLAG} {layout.tp}"] = layout.tp * layout.cp
    if layout.cp > 1:
        factors[f"--context-parallel-size {layout.cp}"] = 2 * layout.cp
    unit = math.lcm(*factors.values())
    require(
        seq_length % unit == 0,
        f"--seq-length {seq_length} cannot be split along the sequence by {' and '.join(factors)}. Use a "
        f"multiple of {unit}, such as {-(-seq_length // unit) * unit}.",
    )
    longest = model.max_position_embeddings
    require(
        model.position_embedding_type != "learned_absolute" or longest is None or seq_length <= longest,
        f"--seq-length {seq_length} exceeds --max-position-embeddings {longest}, the length of the position "
        "table. Shorten the samples or lengthen the table.",
    )


def validate_second_model(job: JobConfig, first: TransformerConfig, layout: Layout) -> None:
    """Whether the job's reference or teacher, if one has been found, can run beside the `first` under `layout`."""
    found = job.objective.second_model
    if found is None or found.architecture is None:
        return
    model = second_model(first, found.architecture)
    try:
        validate_model(model, layout)
        if job.training.seq_length is not None:
            validate_sequence(model, layout, job.training.seq_length)
    except ConfigError as error:
        raise ConfigError(f"The {job.objective.second_role} must suit the run's flags too. For it, {error}") from None


def validate_batch(global_batch: int, micro_batch: int, dp: int, name: str = "--global-batch-size") -> None:
    unit = micro_batch * dp
    require(
        global_batch > 0 and global_batch % unit == 0,
        f"{name} {global_batch} is not a multiple of --micro-batch-size {micro_batch} x {dp} data-parallel "
        f"rank(s). Use {max(-(-global_batch // unit), 1) * unit}, or change the micro-batch or the process count.",
    )


def validate_sharding(optimizer: OptimizerConfig, layout: Layout) -> None:
    require(
        optimizer.zero_level or not optimizer.use_distributed_optimizer,
        "--use-distributed-optimizer shards the optimizer's state, but --data-parallel-sharding-strategy no_shard "
        "shards nothing. Keep one of them.",
    )
    instances = optimizer.num_distributed_optimizer_instances
    require(
        optimizer.zero_level or instances == 1,
        f"--num-distributed-optimizer-instances {instances} says among which ranks to shard, but nothing is sharded. "
        "Add --data-parallel-sharding-strategy optim, optim_grads or optim_grads_params.",
    )
    replicas = layout.cp * layout.dp
    require(
        replicas % instances == 0,
        f"--num-distributed-optimizer-instances {instances} does not divide the {replicas} rank(s) that hold the same "
        f"weights (data-parallel size {layout.dp} x context-parallel size {layout.cp}). Use a divisor of {replicas}.",
    )


def _check_offload(optimizer: OptimizerConfig) -> None:
    fraction = optimizer.optimizer_offload_fraction
    require(fraction <= 1, f"--optimizer-offload-fraction is {fraction}. Give a share from 0 to 1.")
    require(
        optimizer.optimizer_cpu_offload or fraction == 1,
        "--optimizer-offload-fraction needs --optimizer-cpu-offload. Add that, or drop it.",
    )


def validate_job(job: JobConfig, world_size: int | None) -> Layout:
    """Whether the engine can run `job` on `world_size` ranks, in each of its phases. Returns the layout."""
    layout = _validate_phase(job, world_size)
    for phase, later in later_phases(job):
        try:
            _validate_phase(later, world_size)
        except ConfigError as error:
            raise ConfigError(f"In the phase {phase}: {error}") from None
    return layout


def _validate_phase(job: JobConfig, world_size: int | None) -> Layout:
    for section in (job.optimizer, job.training, job.checkpoint, job.logging):
        check_ranges(section)
    validate_objective(job)
    job.data.validate()
    model = job.model
    training = job.training
    layout = model.layout(world_size)
    validate_model(model, layout)
    if training.seq_length is not None:
        validate_sequence(model, layout, training.seq_length)
    require(
        not job.logging.profile or max(job.logging.profile_ranks, default=0) < layout.world_size,
        f"--profile-ranks names a rank beyond the job's {layout.world_size}. Ranks count from 0.",
    )
    validate_second_model(job, model, layout)
    validate_sharding(job.optimizer, layout)
    _check_update_rule(job)
    _check_offload(job.optimizer)
    check_batches(job, layout)
    _check_learning_rate(job)
    return layout


def validate_run(job: JobConfig, *, has_own_loss: bool = False) -> None:
    """What a whole training run needs beyond a valid job."""
    if not has_own_loss:
        check_objective_fits_run(job)
    training = job.training
    saving = job.checkpoint
    require(training.seq_length, "Give --seq-length, the number of tokens in a sample.")
    require(
        (training.train_iters, training.train_samples, training.train_epochs) != (None, None, None),
        "Give the length of the run, as --train-iters, --train-samples or --train-epochs.",
    )
    require(job.optimizer.lr is not None, "Give the learning rate, such as --lr 3e-4.")
    require(saving.save or not saving.save_interval, "--save-interval needs --save FOLDER.")
    require(saving.save or not saving.keep_last, "--keep-last needs --save FOLDER.")
    if retained := saving.save_retain_interval:
        require(saving.save_interval, "--save-retain-interval needs --save-interval: it keeps some of those saves.")
        require(
            retained % (saving.save_interval or 1) == 0,
            f"--save-retain-interval {retained} is not a multiple of --save-interval {saving.save_interval}, so some "
            "of the checkpoints to keep would never be saved. Change one of the two.",
        )


def validate_paths(job: JobConfig) -> None:
    """Call this before anything looks at them."""
    local_only = {
        "--metrics-file": job.logging.metrics_file,
        "--wandb-save-dir": job.logging.wandb_save_dir,
        "--data-cache-path": job.data.data_cache_path,
    }
    for flag, path in local_only.items():
        if path:
            local_path(path, flag)
    for section in (job.checkpoint, job.data):
        for value in vars(section).values():
            for word in value if isinstance(value, list | tuple) else [value]:
                refuse_credentials(str(word))


def _check_update_rule(job: JobConfig) -> None:
    model = job.model
    settings = job.optimizer
    for group in parse_param_groups(settings.param_group):
        require(
            "optimizer" not in group.settings or settings.has_matrix_rule or settings.optimizer == "adam",
            f"--param-group {group.glob} optimizer=adam takes matrices away from a rule such as Muon, but --optimizer "
            f"is {settings.optimizer}. Remove it.",
        )
    require(
        model.use_mup or (model.mup_base_hidden_size, model.mup_base_head_dim) == (None, None),
        "--mup-base-hidden-size and --mup-base-head-dim need --use-mup. Add it, or drop them.",
    )
    require(
        not model.use_mup or settings.optimizer in BUILT_IN_RULES,
        f"--use-mup does not know how the rate of --optimizer {settings.optimizer} should follow the width. Use "
        f"{', '.join(BUILT_IN_RULES)}, or scale by hand, with --param-group and --logit-multiplier.",
    )


def check_batches(job: JobConfig, layout: Layout) -> None:
    training = job.training
    if training.step_batch_size_schedule:
        _check_batch_steps(job, layout)
    full = BatchSchedule(training, layout.dp).full_size
    validate_batch(full, training.micro_batch_size, layout.dp)
    if training.rampup_batch_size:
        require(len(training.rampup_batch_size) == 3, "--rampup-batch-size takes three numbers: START STEP SAMPLES.")
        start, increment, samples = training.rampup_batch_size
        if 0 < samples <= training.resumed_samples:
            return
        require(
            increment > 0 and 0 < start <= full and (full - start) % increment == 0,
            f"--rampup-batch-size cannot reach --global-batch-size {full} from {start} in steps of "
            f"{increment}. Change one of the three.",
        )
        # The sizes that a resumed run has left behind need not suit its ranks.
        now = BatchSchedule(training, layout.dp).size(training.resumed_samples) if samples else start
        name = "--rampup-batch-size's START" if now == start else "--rampup-batch-size's present batch of"
        validate_batch(now, training.micro_batch_size, layout.dp, name)
        validate_batch(increment, training.micro_batch_size, layout.dp, "--rampup-batch-size's STEP")


def _check_batch_steps(job: JobConfig, layout: Layout) -> None:
    training = job.training
    batches = BatchSchedule(training, layout.dp)
    flag = "--step-batch-size-schedule"
    require(not training.rampup_batch_size, f"{flag} and --rampup-batch-size both grow the batch. Keep one of them.")
    require(
        training.global_batch_size in (None, batches.full_size),
        f"{flag} gives the batch of every step, so --global-batch-size {training.global_batch_size} cannot. Drop it.",
    )
    for size in batches.scheduled_sizes_to_come():
        validate_batch(size, training.micro_batch_size, layout.dp, f"{flag}'s batch of")


def _check_learning_rate(job: JobConfig) -> None:
    training = job.training
    optimizer = job.optimizer
    lengths = [unit for unit in ("iters", "samples", "epochs") if getattr(training, f"train_{unit}") is not None]
    require(
        len(lengths) < 2, f"--train-{' and --train-'.join(lengths)} each give the length of the run. Keep one of them."
    )
    unit, other = ("iters", "samples") if training.train_samples is None else ("samples", "iters")
    for name in ("lr_decay", "lr_warmup", "lr_wsd_decay"):
        flag = flag_of(name)
        require(
            not getattr(optimizer, f"{name}_{other}"),
            f"{flag}-{other} goes with --train-{other}. Use {flag}-{unit}, or count the run in {other}.",
        )
    require(
        optimizer.lr_warmup_fraction is None or not getattr(optimizer, f"lr_warmup_{unit}"),
        f"--lr-warmup-fraction and --lr-warmup-{unit} both give the warm-up. Keep one of them.",
    )
    require(
        optimizer.lr_decay_style != "WSD" or getattr(optimizer, f"lr_wsd_decay_{unit}") is not None,
        f"--lr-decay-style WSD needs --lr-wsd-decay-{unit}, the length of its final decay.",
    )
    require(
        optimizer.lr is None or optimizer.min_lr <= optimizer.lr,
        f"--min-lr {optimizer.min_lr:g} is above --lr {optimizer.lr}. Lower it.",
    )
    floor = optimizer.min_lr if optimizer.decoupled_min_lr is None else optimizer.decoupled_min_lr
    require(
        optimizer.decoupled_lr is None or floor <= optimizer.decoupled_lr,
        f"--decoupled-lr {optimizer.decoupled_lr} is below its floor of {floor:g}. Give a lower --decoupled-min-lr.",
    )
