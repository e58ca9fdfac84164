"""How a job is checked against the checkpoint that it starts from."""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import Any

from megatron_lite.config import JobConfig, OptimizerConfig, TransformerConfig
from megatron_lite.config.option import flag_of, options_of
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.models.stored import Metadata
from megatron_lite.training.source import Source


def run_settings(job: JobConfig) -> dict[str, Any]:
    """The settings that steer training or place it, as JSON values by flag."""
    found = {}
    for section in (job.model, job.optimizer, job.training, job.data):
        for name, details in options_of(section).items():
            if details.kind in ("run", "layout"):
                value = getattr(section, name)
                found[flag_of(name, details)] = list(value) if isinstance(value, tuple) else value
    if job.data.fingerprint:
        found["the training data"] = job.data.fingerprint
    return found


def changed_settings(job: JobConfig, metadata: Metadata) -> list[str]:
    now = run_settings(job)
    return [f"{flag}: {old} -> {now[flag]}" for flag, old in metadata.settings.items() if now.get(flag, old) != old]


def with_architecture(job: JobConfig, metadata: Metadata, keep: Container[str] = ()) -> JobConfig:
    """A copy of `job` with the checkpoint's architecture, but for the fields in `keep`."""
    job = copy.deepcopy(job)
    stored = metadata.model().architecture()
    job.model.adopt_architecture({name: value for name, value in stored.items() if name not in keep})
    return job


def check_architecture(model: TransformerConfig, source: Source, resume: bool) -> None:
    """A run that starts at iteration 0 may add adapters and tokens. Nothing else may differ."""
    stored, details = source.metadata.model().architecture(), options_of(model)
    unused = {name for name in stored if name.startswith("moe_") and not stored["num_moe_experts"]}
    if stored["position_embedding_type"] != "learned_absolute":
        unused.add("max_position_embeddings")
    if not resume or source.iteration == 0:
        unused |= {name for name in stored if name.startswith("lora_") and not stored["lora_rank"]}
        may_grow = {"lora_train_embeddings": model.lora_train_embeddings, "vocab_size": model.vocab_size}
        unused |= {name for name, value in may_grow.items() if value > stored[name]}

    def shown(name: str, value: Any) -> Any:
        return ("off", "on")[value != details[name].inverted] if isinstance(value, bool) else value

    differences = [
        f"{flag_of(name, details[name])} is {shown(name, value)} here but {shown(name, stored[name])} there"
        for name, value in model.architecture().items()
        if value != stored[name] and name not in unused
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
