"""Opens a job's data, and settles what follows from it."""

from __future__ import annotations

from megatron_lite.config import JobConfig
from megatron_lite.data import Splits, Tokenizer, build_datasets
from megatron_lite.data.digests import Digest, digests_of, indexed_sources
from megatron_lite.errors import ConfigError
from megatron_lite.resolution.changes import changed_datasets, changed_settings
from megatron_lite.resolution.course import Course, plan_course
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


def settle_data(
    job: JobConfig, splits: Splits, resumed: WeightSource | None, notices: list[str], *, tokenizer: Tokenizer | None
) -> tuple[Course, list[Digest]]:
    """Changes `job`, and adds to `notices`. Returns the run's course, and the digests of the datasets' files."""
    job.data.fingerprint = splits.fingerprint
    planned: list[str] = []
    course = plan_course(job, splits, resumed, planned, eod=tokenizer.eod if tokenizer else None)
    files = indexed_sources(splits)
    if resumed:
        changes = changed_settings(job, resumed.metadata) + changed_datasets(files, resumed.metadata)
        notices += [f"Changed since the checkpoint: {change}" for change in changes]
    notices += planned
    return course, digests_of(files)
