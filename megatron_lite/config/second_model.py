"""The job of DPO's reference or of a teacher: a frozen model, which runs on the trained one's ranks in its layout."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.reach import REACH_SETTINGS
from megatron_lite.config.job import JobConfig
from megatron_lite.config.objective import ObjectiveConfig
from megatron_lite.config.pipeline import plan_pipeline
from megatron_lite.errors import ConfigError

_DEFAULTS = {entry.name: entry.default for entry in fields(TransformerConfig)}
_LORA = ("lora_rank", "lora_alpha", "lora_target_modules", "lora_train_embeddings")
_ONLY_FOR_TRAINING = (
    "mtp_num_layers",
    "label_smoothing",
    "moe_enable_routing_replay",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "recompute_modules",
    "distribute_saved_activations",
    "cpu_offloading_num_layers",
)
_BY_LAYER_COUNT = (
    "pipeline_split",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "num_layers_per_virtual_pipeline_stage",
)


def trains_only_adapters(model: TransformerConfig) -> bool:
    return bool(model.lora_rank) and not model.lora_train_embeddings


def without_adapters(model: TransformerConfig) -> dict[str, Any]:
    """Its architecture."""
    base = copy.copy(model)
    _reset(base, _LORA)
    return base.architecture()


def second_job(job: JobConfig) -> JobConfig | None:
    """None if the objective has no second model, or if that is the first with its adapters off."""
    architecture = _architecture(job)
    if architecture is None:
        return None
    second = copy.deepcopy(job)
    second.objective = ObjectiveConfig()
    second.model = second_model(job.model, architecture)
    second.training.phases = ()
    second.checkpoint.async_save = False
    second.checkpoint.add_weights = ()
    second.checkpoint.asked_reach = tuple(REACH_SETTINGS)  # The starting weights run with the run's RoPE and windows.
    second.optimizer.freeze = ()
    second.optimizer.param_group = ()
    record = job.objective.second_model.record if job.objective.second_model else {}
    second.model.perform_initialization = "path" not in record
    if "seed" in record:
        second.training.seed = record["seed"]
        second.model.init_method_std = record["init_method_std"]
    return second


def _architecture(job: JobConfig) -> dict[str, Any] | None:
    settings = job.objective
    if settings.second_role is None:
        return None
    if settings.second_model is not None:
        return settings.second_model.architecture
    if named := settings.teacher_checkpoint or settings.reference_checkpoint:
        raise ConfigError(
            f"The size of the {settings.second_role} is unknown until {named} has been opened. Give these flags to "
            "`megatron-lite plan`, which opens it."
        )
    return None if trains_only_adapters(job.model) else without_adapters(job.model)


def second_model(first: TransformerConfig, architecture: dict[str, Any]) -> TransformerConfig:
    """Of this `architecture`, with the precision, the kernels and the layout of the `first`."""
    model = copy.copy(first)
    model.kind_settings = {}
    model.adopt_architecture(architecture)
    _reset(model, _ONLY_FOR_TRAINING)
    model.hidden_dropout = 0.0
    model.attention_dropout = 0.0
    if not model.num_moe_experts:
        model.expert_model_parallel_size = 1
    if not any(kind.spec.follows_cp_comm_type for kind in model.kinds()):
        model.cp_comm_type = ()
    if model.num_layers != first.num_layers:
        # With the same schedule and as many chunks, both heads are on the same ranks.
        chunks = plan_pipeline(first, first.pipeline_model_parallel_size).chunks
        model.virtual_pipeline_model_parallel_size = chunks if chunks > 1 else None
        model.cp_comm_type = tuple(model.cp_comm_type or ())[:1]
        _reset(model, _BY_LAYER_COUNT)
    return model


def _reset(model: TransformerConfig, names: tuple[str, ...]) -> None:
    for name in names:
        setattr(model, name, _DEFAULTS[name])
