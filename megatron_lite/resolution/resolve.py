"""Settles what a run starts from, and checks all that can be checked before any long work."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_lite.checkpoint import find_checkpoint
from megatron_lite.config import BatchSchedule, CheckpointConfig, JobConfig, ParsedJob, validate_job
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.config.validate import validate_paths
from megatron_lite.data import Splits, Tokenizer, build_datasets
from megatron_lite.data.digests import Digest, digests_of, indexed_sources
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.resolution.changes import changed_datasets, changed_settings
from megatron_lite.resolution.resume import (
    check_architecture,
    check_optimizer,
    with_architecture,
)
from megatron_lite.resolution.tokenizer import settle_vocabulary
from megatron_lite.resolution.weight_source import Source

# Serves --auto-parallel: from a job, the names that were given and the world size, to the job and a notice.
LayoutChooser = Callable[[JobConfig, frozenset[str], int | None], tuple[JobConfig, str]]


@dataclass
class Setup:
    """A job with nothing left to look up. `source` gives the weights; with `resume` it gives the progress too."""

    job: JobConfig
    tokenizer: Tokenizer | None = None
    source: Source | None = None
    resume: bool = False
    notices: list[str] = field(default_factory=list)
    digests: list[Digest] = field(default_factory=list, kw_only=True)

    @property
    def layout(self) -> Layout:
        return self.job.model.layout(self.job.training.world_size)

    @property
    def resumed(self) -> Source | None:
        return self.source if self.resume else None

    @property
    def under_way(self) -> bool:
        """An imported model is "resumed" by --load, but no run has shaped it yet."""
        return bool(self.resumed and self.resumed.iteration)

    def open_data(self) -> Splits:
        """This also turns a length in epochs into iterations, which settles the job."""
        job, resumed = self.job, self.resumed
        splits = build_datasets(
            job.data,
            seq_length=job.training.seq_length or 0,
            vocab_size=job.model.vocab_size,
            eod=self.tokenizer.eod if self.tokenizer else None,
            seed=job.training.seed,
            tokenizer=self.tokenizer,
            notify=self.notices.append,
        )
        job.data.fingerprint = splits.fingerprint
        sources = indexed_sources(splits)
        self.digests = digests_of(sources)
        if (epochs := job.training.train_epochs) is not None:
            if splits.train.samples_per_epoch is None:
                raise ConfigError("Mock data has no end, so --train-epochs has no meaning. Use --train-iters.")
            samples = math.ceil(epochs * splits.train.samples_per_epoch)
            iteration, consumed = (resumed.iteration, resumed.metadata.consumed_samples) if resumed else (0, 0)
            # The last step is filled up from the next epoch.
            steps = BatchSchedule(job.training, self.layout.dp).steps_within(samples - 1, consumed) + 1
            job.training.train_epochs, job.training.train_iters = None, iteration + steps * (samples > consumed)
            if 0 < job.training.train_iters <= job.optimizer.lr_warmup_iters:
                self.notices.append(
                    f"--train-epochs {epochs:g} is only {job.training.train_iters:,} iteration(s), so the run ends "
                    f"within --lr-warmup-iters {job.optimizer.lr_warmup_iters}. Use --lr-warmup-fraction."
                )
        if resumed:
            changes = changed_settings(job, resumed.metadata) + changed_datasets(sources, resumed.metadata)
            self.notices += [f"Changed since the checkpoint: {change}" for change in changes]
        return splits


def settle_model(parsed: ParsedJob) -> Setup:
    """The first half of `resolve_job`: the source, the architecture and the vocabulary, but no layout."""
    job, notices = copy.deepcopy(parsed.job), list(parsed.notices)
    validate_paths(job)
    source, resume = _find_source(job.checkpoint, job.training.dry_run, notices)
    if job.checkpoint.load and not find_checkpoint(job.checkpoint.load):
        notices.append(f"--load {job.checkpoint.load} holds no checkpoint yet, so the run starts at iteration 0.")
    if source:
        job = _adopt_architecture(job, source, parsed.given)
    job.model.max_position_embeddings = job.model.max_position_embeddings or job.training.seq_length
    setup = Setup(job, None, source, resume, notices)
    setup.tokenizer = settle_vocabulary(job, source, parsed.given, setup.under_way, notices)
    return setup


def resolve_job(parsed: ParsedJob, world_size: int | None, *, choose_layout: LayoutChooser) -> Setup:
    """Writes nothing. Without `world_size`, take as few ranks as will do. Only --auto-parallel needs other ranks."""
    communicator_settings(parsed.job.training)  # A mistake in its file should come before any long work.
    setup = settle_model(parsed)
    source = setup.source
    if source and setup.under_way:
        _keep_global_batch(setup.job, source, world_size)
        setup.job.training.resumed_samples = source.metadata.consumed_samples
    if setup.job.training.auto_parallel:
        setup.job, notice = choose_layout(setup.job, parsed.given, world_size)
        setup.notices.append(notice)
    job = setup.job
    _settle_layout(job, world_size)
    if source:
        check_architecture(job.model, source, setup.resume)
        if setup.resume and job.checkpoint.load_optim:
            check_optimizer(job.optimizer, source)
    setup.notices += _likely_slips(job, parsed.given, source, setup.under_way)
    return setup


def _find_source(config: CheckpointConfig, dry_run: bool, notices: list[str]) -> tuple[Source | None, bool]:
    if config.load:
        fresh_start = config.save and Path(config.load).resolve() == Path(config.save).resolve()
        if find_checkpoint(config.load) or not (fresh_start or config.pretrained_checkpoint or dry_run):
            resume = not config.finetune or bool(fresh_start and config.pretrained_checkpoint)
            return Source.of_run(config.load, notices.append) if resume else Source.of_checkpoint(config.load), resume
    if config.pretrained_checkpoint:
        return Source.of_model(config.pretrained_checkpoint, leave_out=config.leave_out), False
    if config.finetune and not dry_run:
        raise ConfigError("--finetune needs weights to start from. Give --load or --pretrained-checkpoint.")
    return None, False


def _adopt_architecture(job: JobConfig, source: Source, given: frozenset[str]) -> JobConfig:
    """Flags that describe a whole model must agree with the checkpoint, also in what they leave out."""
    adopts = job.checkpoint.use_checkpoint_args or job.checkpoint.pretrained_checkpoint or not job.model.num_layers
    left_open = {"vocab_size", "max_position_embeddings", "lora_train_embeddings"} - given
    job = with_architecture(job, source.metadata, given if adopts else job.model.architecture().keys() - left_open)
    if "max_position_embeddings" not in given:  # So that a shorter phase does not forget a longer one.
        job.model.max_position_embeddings = source.metadata.longest_sequence()
    return job


def _keep_global_batch(job: JobConfig, source: Source, world_size: int | None) -> None:
    """Left to its default it would follow the number of ranks, and an elastic restart would be another run."""
    training, stored = job.training, source.metadata.settings
    size, unit = stored.get("--global-batch-size"), training.micro_batch_size * job.model.layout(world_size).dp
    if training.global_batch_size is not None or not isinstance(size, int) or size < 1:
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


def _likely_slips(job: JobConfig, given: frozenset[str], source: Source | None, under_way: bool) -> Iterator[str]:
    if job.model.dtype_name != "float16" and {"loss_scale", "initial_loss_scale"} & given:
        yield "The loss is scaled only under --fp16."
    if source and not under_way and job.optimizer.lr and not {"hidden_dropout", "attention_dropout"} & given:
        yield (
            "Dropout is at its default of 0.1. For a model that was trained without, add --hidden-dropout 0 "
            "--attention-dropout 0."
        )
    if not source and job.model.lora_rank:
        yield "LoRA freezes a model that is still random. Did you mean to give --pretrained-checkpoint?"
