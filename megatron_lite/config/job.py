"""Everything that describes a training job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.option import option
from megatron_lite.config.counts import checked_batch_steps
from megatron_lite.config.data import DataConfig
from megatron_lite.config.objective import ObjectiveConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.layout.communicators import GROUP_NAMES, PIPELINE_MAX_CTAS

COMMUNICATOR_NAMES = tuple(sorted({name for names in GROUP_NAMES.values() for name in names}))

_tuning = partial(option, kind="tuning")


@dataclass(frozen=True, kw_only=True)
class Phase:
    """An entry of a settings file's `phases`: `settings`, by field name, that hold once the run has come so far."""

    settings: Mapping[str, Any]
    after_iteration: int | None = None
    after_tokens: int | None = None

    def has_begun(self, iteration: int, consumed_tokens: int) -> bool:
        return iteration >= (self.after_iteration or 0) and consumed_tokens >= (self.after_tokens or 0)

    def __str__(self) -> str:
        if self.after_tokens is not None:
            return f"after {self.after_tokens:,} tokens"
        return f"after iteration {self.after_iteration or 0:,}"


@dataclass
class TrainingConfig:
    seed: int = option(1234, "Fixes initial weights, dropout and the order of the data.")
    seq_length: int | None = option(None, "Tokens per sample.", minimum=1)
    micro_batch_size: int = option(1, "Samples per forward pass on one rank.", kind="layout", minimum=1)
    global_batch_size: int | None = option(
        None, "Samples per step. Default: the micro-batch x the data-parallel size.", minimum=1
    )
    rampup_batch_size: tuple[int, ...] = option(
        (), "START STEP SAMPLES: grow the batch from START, by STEP, over SAMPLES samples.", minimum=0
    )
    train_iters: int | None = option(None, "Length of the run, in steps.", minimum=0)
    train_samples: int | None = option(None, "Length of the run, in samples.", minimum=0)
    train_epochs: float | None = option(None, "Length of the run, in passes over the data.", minimum=0)
    exit_interval: int | None = option(None, "Save and stop at the next multiple of this step.", minimum=1)
    exit_duration_in_mins: float | None = option(None, "Save and stop after this long.", minimum=0)
    max_skipped_steps: int = option(
        10, "Stop after this many steps in a row that are not finite. A falling fp16 scale does not count.", minimum=1
    )
    check_replicas_interval: int | None = option(
        None,
        "Steps between checks that all copies of a weight are equal.",
        flag="check-weight-hash-across-dp-replicas-interval",
        minimum=1,
    )
    eval_interval: int | None = option(None, "Steps between validations. Default: none.", minimum=0)
    eval_iters: int = option(100, "Global batches per validation, at most one pass over the data.", minimum=0)
    distributed_backend: str | None = option(
        None, "nccl trains on GPUs and gloo on CPUs. Default: nccl if there are GPUs.", choices=("nccl", "gloo")
    )
    distributed_timeout_minutes: float = option(
        10.0, "A dead or stalled rank ends the job within this time.", minimum=1e-3, below=1e7
    )
    auto_parallel: bool = option(False, "Let the planner choose the layout flags that are not given.", kind="layout")
    hardware: str | None = option(
        None, "What to plan for: h100-sxm, a100-80gb or a file. In training the default is this machine.", kind="layout"
    )
    dry_run: bool = option(False, "Validate the job and print its stages, memory and schedule; train nothing.")
    world_size: int | None = option(None, "The number of ranks that --dry-run assumes.", minimum=1)
    _: KW_ONLY
    high_priority_streams: bool = _tuning(
        True, "Let NCCL's kernels start ahead of compute, in every group unless --high-priority-stream-groups is given."
    )
    high_priority_stream_groups: tuple[str, ...] = _tuning(
        (), "Give high priority to these groups' NCCL streams only.", choices=COMMUNICATOR_NAMES
    )
    nccl_communicator_config_path: str | None = _tuning(
        None, "A YAML file of NCCL options by group, such as 'pp: {max_ctas: 8}'. They override the defaults here."
    )
    pipeline_max_ctas: int = _tuning(
        PIPELINE_MAX_CTAS, "Thread blocks that NCCL may give a pipeline message; 0 for no cap.", minimum=0, below=65
    )
    disable_bf16_reduced_precision_matmul: bool = _tuning(
        False, "Keep cuBLAS from rounding a GEMM's partial sums to bf16."
    )
    pipeline_late_receives: bool = _tuning(
        False, "Post each pipeline receive between two passes, so that it does not wait on the GPU during one."
    )
    step_batch_size_schedule: str | None = option(
        None,
        '"TOKENS:BATCH ...": the global batch from each count of tokens on, as in "0:768 250B:1536".',
        parse=checked_batch_steps,
    )
    iterations_to_skip: tuple[int, ...] = option(
        (), "Pass over these steps and their samples, numbered as in the log.", minimum=1
    )
    multiple_validation_sets: bool = option(
        False, "Report each dataset's own validation loss, on samples that stay the same in all phases."
    )
    phases: tuple[Phase, ...] = ()
    """Later changes of settings. A resolved job has only those that are still to come."""
    resumed_samples: int = field(default=0, compare=False, repr=False)
    """Set from the checkpoint that the run resumes."""
    resumed_tokens: int | None = field(default=None, compare=False, repr=False)


@dataclass
class CheckpointConfig:
    save: str | None = option(None, "Folder or URL for checkpoints. The run always saves at its end.")
    save_interval: int | None = option(None, "Steps between checkpoints.", minimum=1)
    async_save: bool = option(False, "Pause only to copy the state to host memory, and write it behind training.")
    keep_last: int | None = option(None, "Delete the checkpoints before the newest N. Default: keep all.", minimum=1)
    save_optim: bool = option(True, "Save the optimizer's state.")
    load: str | None = option(None, "Resume from here. If it is --save and still empty, start fresh.")
    load_optim: bool = option(True, "Load the optimizer's state.")
    finetune: bool = option(False, "Take only the weights from --load, and start at iteration 0.")
    pretrained_checkpoint: str | None = option(
        None, "A checkpoint, or a Hugging Face name or folder, to start from unless --load has a run to resume."
    )
    use_checkpoint_args: bool = option(False, "Take the architecture from --load.")
    _: KW_ONLY
    save_retain_interval: int | None = option(
        None, "Keep the checkpoints at multiples of this step for good. Of the others, --keep-last or 1.", minimum=1
    )
    leave_out: tuple[str, ...] = option(
        (), "Globs of stored tensors that the model has no place for, such as 'head.*', to go on without."
    )
    add_weights: tuple[str, ...] = option(
        (), "Globs of tensors that the pretrained model lacks, such as '*.gate.*', to start from their initial values."
    )
    exit_on_missing_checkpoint: bool = option(False, "Refuse to start fresh, even if --load is --save and still empty.")
    use_checkpoint_opt_param_scheduler: bool = option(
        False, "On resume, keep the checkpoint's rates, their schedule and its weight decay, whatever the flags say."
    )
    moe_use_upcycling: bool = option(
        False, "Make the experts from the MLPs of the dense model that the run starts from. A rerun resumes --save."
    )
    moe_upcycling_granularity: int = option(1, "The number of experts that upcycling cuts each MLP into.", minimum=1)
    asked_reach: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Not a setting: those of RoPE and windows that the user gave, and that may so differ from a checkpoint's."""

    @property
    def newest_kept(self) -> int | None:
        """How many of the newest checkpoints pruning leaves. None if nothing is pruned."""
        return self.keep_last or (1 if self.save_retain_interval else None)


@dataclass
class LoggingConfig:
    log_interval: int = option(100, "Steps between console lines and metrics records.", minimum=1)
    metrics_file: str | None = option(None, "Append one JSON object per logged iteration here.")
    tensorboard_dir: str | None = option(None, "Write TensorBoard events here.")
    tensorboard_log_interval: int = option(1, "Steps between TensorBoard points.", minimum=1)
    log_throughput: bool = option(False, "Add TFLOP/s per GPU to the console line.")
    log_params_norm: bool = option(False, "Add the norm of the weights.")
    log_straggler: bool = option(False, "With each console line, name any rank that keeps its peers waiting.")
    profile: bool = option(False, "Write trace_rankN.json, with named ranges, to --tensorboard-dir or here.")
    profile_step_start: int = option(10, "The trace starts after this step.", minimum=0)
    profile_step_end: int = option(12, "The trace ends with this step.", minimum=1)
    profile_ranks: tuple[int, ...] = option((0,), "The ranks to trace.", minimum=0)
    peak_tflops: float | None = option(
        None, "One rank's peak, for MFU. Default: the GPU's data sheet, or a timed GEMM.", minimum=1e-9
    )
    _: KW_ONLY
    log_norms_interval: int | None = option(
        None, "Steps between records of each layer's norms of weights, gradient and update.", minimum=1
    )
    wandb_project: str | None = option(None, "Log TensorBoard's curves to this project of Weights & Biases.")
    wandb_exp_name: str | None = option(None, "The name of the W&B run. A resume under the same name continues it.")
    wandb_entity: str | None = option(None, "The W&B user or team.")
    wandb_save_dir: str | None = option(None, "Folder for W&B's own files. Default: wandb/ in a local --save.")


@dataclass
class JobConfig:
    model: TransformerConfig = field(default_factory=TransformerConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    data: DataConfig = field(default_factory=DataConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig, kw_only=True)

    def sections(self) -> dict[str, object]:
        return dict(vars(self))
