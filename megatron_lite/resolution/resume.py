"""How a job is checked against the checkpoint that it starts from."""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import Any

from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.config import JobConfig, OptimizerConfig, TransformerConfig
from megatron_lite.config.meaning import meaning_of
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
    there, details = source.metadata.model(), options_of(model)
    ours, theirs = meaning_of(model), meaning_of(there)
    # A setting that only one of the two reads follows from another that differs, except for the experts' own.
    compared = ours.keys() & theirs.keys()
    differing = {name for name in compared if ours[name] != theirs[name]}
    if ("num_moe_experts" in ours) != ("num_moe_experts" in theirs):
        differing.add("num_moe_experts" if model.num_moe_experts != there.num_moe_experts else "moe_layer_freq")
    if not resume or source.iteration == 0:
        if not there.lora_rank:
            differing.discard("lora_rank")
        differing -= {
            name for name in ("lora_train_embeddings", "vocab_size") if getattr(model, name) > getattr(there, name)
        }

    def shown(name: str, value: Any) -> Any:
        return ("off", "on")[value != details[name].inverted] if isinstance(value, bool) else shortened(value)

    stored = there.architecture()
    differences = [
        f"{flag_of(name, details[name])} is {shown(name, value)} here but {shown(name, stored[name])} there"
        for name, value in model.architecture().items()
        if name in differing and value != stored[name]
    ]
    if differences:
        raise ConfigError(
            f"The model differs from the one in {source.path}: {'; '.join(differences)}. A layout may change, "
            "but an architecture may not. Drop those flags and add --use-checkpoint-args, or load another checkpoint."
        )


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
