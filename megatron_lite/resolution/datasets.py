"""Opens a job's data, and settles what follows from it."""

from __future__ import annotations

import math

from megatron_lite.config import BatchSchedule, JobConfig
from megatron_lite.data import Splits, Tokenizer, build_datasets
from megatron_lite.data.digests import Digest, digests_of, indexed_sources
from megatron_lite.errors import ConfigError
from megatron_lite.resolution.changes import changed_datasets, changed_settings
from megatron_lite.resolution.weight_source import WeightSource


def open_named_data(job: JobConfig, tokenizer: Tokenizer | None, notices: list[str]) -> Splits:
    """The datasets that the flags name."""
    splits = build_datasets(
        job.data,
        seq_length=job.training.seq_length or 0,
        vocab_size=job.model.vocab_size,
        eod=tokenizer.eod if tokenizer else None,
        seed=job.training.seed,
        tokenizer=tokenizer,
        notify=notices.append,
        scores_last_token=job.model.reward_head,
        mock_pairs=job.objective.reads_pairs,
    )
    if job.training.train_epochs is not None and splits.train.samples_per_epoch is None:
        raise ConfigError("Mock data has no end, so --train-epochs has no meaning. Use --train-iters.")
    return splits


def settle_data(job: JobConfig, splits: Splits, resumed: WeightSource | None, notices: list[str]) -> list[Digest]:
    """Changes `job`, and adds to `notices`. Returns the digests of the datasets' files."""
    job.data.fingerprint = splits.fingerprint
    if job.training.train_epochs is not None:
        _count_epochs_in_steps(job, splits.train.samples_per_epoch or 0, resumed, notices)
    files = indexed_sources(splits)
    if resumed:
        changes = changed_settings(job, resumed.metadata) + changed_datasets(files, resumed.metadata)
        notices += [f"Changed since the checkpoint: {change}" for change in changes]
    return digests_of(files)


def _count_epochs_in_steps(
    job: JobConfig, samples_per_epoch: int, resumed: WeightSource | None, notices: list[str]
) -> None:
    training = job.training
    epochs = training.train_epochs or 0
    samples = math.ceil(epochs * samples_per_epoch)
    last_iteration = resumed.iteration if resumed else 0
    consumed = resumed.metadata.consumed_samples if resumed else 0
    if samples > consumed:
        batches = BatchSchedule(training, job.model.layout(training.world_size).dp)
        last_iteration += batches.steps_within(samples - 1, consumed) + 1  # The next epoch fills the last step up.
    training.train_epochs = None
    training.train_iters = last_iteration
    if 0 < last_iteration <= job.optimizer.lr_warmup_iters:
        notices.append(
            f"--train-epochs {epochs:g} is only {last_iteration:,} iteration(s), so the run ends "
            f"within --lr-warmup-iters {job.optimizer.lr_warmup_iters}. Use --lr-warmup-fraction."
        )
