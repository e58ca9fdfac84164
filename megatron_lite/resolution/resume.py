"""How a job is checked against the checkpoint that it starts from."""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import Any

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.architecture.option import flag_of
from megatron_lite.config import JobConfig, OptimizerConfig, TransformerConfig
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.models.stored import Metadata
from megatron_lite.resolution.changes import shortened
from megatron_lite.resolution.weight_source import Source


def with_architecture(job: JobConfig, metadata: Metadata, keep: Container[str] = ()) -> JobConfig:
    """A copy of `job` with the checkpoint's architecture, but for the fields in `keep`."""
    job = copy.deepcopy(job)
    stored = metadata.model().architecture()
    job.model.adopt_architecture({name: value for name, value in stored.items() if name not in keep})
    return job


def check_architecture(model: TransformerConfig, source: Source, resume: bool) -> None:
    """A run that starts at iteration 0 may add adapters and tokens. Nothing else may differ."""
    there = source.metadata.model()
    if not resume or source.iteration == 0:
        _allow_additions(there, model)

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, bool):
            return "on" if value != model.details(name).inverted else "off"
        return "not given" if value == [] else shortened(value)

    ours, stored = model.architecture(), there.architecture()
    differences = [
        f"{flag_of(name, model.details(name))} is {shown(name, ours.get(name))} here but "
        f"{shown(name, stored.get(name))} there"
        for name in differing_settings(model, there)
    ]
    if differences:
        raise ConfigError(
            f"The model differs from the one in {source.path}: {'; '.join(differences)}. A layout may change, "
            "but an architecture may not. Drop those flags and add --use-checkpoint-args, or load another checkpoint."
        )


def _allow_additions(stored: TransformerConfig, model: TransformerConfig) -> None:
    """Give the `stored` settings the adapters and tokens that `model` adds."""
    if not stored.lora_rank:
        stored.lora_rank = model.lora_rank
        stored.lora_alpha = model.lora_alpha
        stored.lora_target_modules = model.lora_target_modules
    stored.lora_train_embeddings |= model.lora_train_embeddings
    stored.vocab_size = max(stored.vocab_size, model.vocab_size)


def check_optimizer(config: OptimizerConfig, source: Source) -> None:
    """Optimizer state is never dropped silently. A model that has taken no step has none to drop."""
    stored = source.metadata.optimizer
    if stored is None and source.iteration == 0:
        return
    if stored is None or not set(config.state_names) <= set(stored["state"]):
        held = "no optimizer state" if stored is None else f"the state of {stored['name']}: {stored['state']}"
        raise CheckpointError(
            f"{source.path} has {held}, but --optimizer {config.optimizer} needs {list(config.state_names)}. "
            "Add --no-load-optim to go on with a fresh optimizer, or --finetune to start at iteration 0."
        )
