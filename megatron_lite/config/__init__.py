"""Typed settings and their validation. Nothing here imports torch."""

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.flops import flops_per_token
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.data import DataConfig
from megatron_lite.config.flags import JobLike, ParsedJob, as_parsed, parse_job
from megatron_lite.config.job import CheckpointConfig, JobConfig, LoggingConfig, TrainingConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.config.pipeline import PipelinePlan, plan_pipeline
from megatron_lite.config.validate import (
    validate_batch,
    validate_job,
    validate_model,
    validate_run,
    validate_sequence,
)

__all__ = [
    "BatchSchedule",
    "CheckpointConfig",
    "DataConfig",
    "JobConfig",
    "JobLike",
    "LoggingConfig",
    "OptimizerConfig",
    "ParsedJob",
    "PipelinePlan",
    "TrainingConfig",
    "TransformerConfig",
    "as_parsed",
    "flops_per_token",
    "parse_job",
    "plan_pipeline",
    "validate_batch",
    "validate_job",
    "validate_model",
    "validate_run",
    "validate_sequence",
]
