"""How a job is checked against the checkpoint that it starts from."""

from __future__ import annotations

import copy
from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from typing import Any

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.option import flag_of
from megatron_lite.architecture.reach import REACH_SETTINGS, with_reach_of
from megatron_lite.config import JobConfig, OptimizerConfig, TransformerConfig
from megatron_lite.config.update_rules import RuleNames
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.models.lora import is_adapter_tensor
from megatron_lite.models.omissions import describe_names
from megatron_lite.models.stored import Metadata
from megatron_lite.resolution.changes import shortened
from megatron_lite.resolution.new_weights import extended, flag_for, matching, tensor_shapes
from megatron_lite.resolution.weight_source import WeightSource


def with_architecture(job: JobConfig, metadata: Metadata, keep: Container[str] = ()) -> JobConfig:
    """A copy of `job` with the checkpoint's architecture, but for the fields in `keep`."""
    job = copy.deepcopy(job)
    stored = metadata.model().architecture()
    job.model.adopt_architecture({name: value for name, value in stored.items() if name not in keep})
    return job


def describe_kept(described: TransformerConfig, adopted: TransformerConfig, names: Container[str]) -> list[str]:
    """Lists those `names` of RoPE and windows whose default, or preset, gave way to the source's value."""
    kept = [
        f"{flag_of(name, adopted.details(name))} {shortened(adopted.setting(name))}"
        for name in REACH_SETTINGS
        if name in names and name != "max_position_embeddings" and adopted.setting(name) != described.setting(name)
    ]
    return [f"Kept from the checkpoint, since no flag asks for a change: {', '.join(kept)}."] if kept else []


def describe_idle_changes(before: TransformerConfig, after: TransformerConfig) -> list[str]:
    """Warns of the changes to RoPE and windows that leave the model as it is, such as a factor without a scaling."""
    idle = []
    for name in REACH_SETTINGS:
        if name != "max_position_embeddings" and after.setting(name) != before.setting(name):
            with suppress(ConfigError):  # The model cannot do without this change.
                if model_spec(with_reach_of(after, before, [name])) == model_spec(after):
                    idle.append(flag_of(name, after.details(name)))
    if not idle:
        return []
    return [
        f"WARNING: the change of {', '.join(idle)} has no effect on this model. RoPE's settings need "
        "--position-embedding-type rope, and those of a scaling need its --rope-scaling-type."
    ]


def check_architecture(
    model: TransformerConfig,
    source: WeightSource,
    resume: bool,
    *,
    add_weights: Sequence[str] = (),
    asked: Collection[str] = (),
) -> list[str]:
    """Refuse a model that is not the source's. Returns a notice for each setting that may differ, and does.

    Those are the settings of RoPE and windows that the user has `asked` for, and what `add_weights` allows.

    A run that starts at iteration 0 may add adapters and tokens, and the tensors that match a glob of `add_weights`.
    It may also drop depths of multi-token prediction, on which nothing else depends.
    """
    stored = source.metadata.model()
    fresh = not resume or source.iteration == 0
    before = stored
    stored = with_reach_of(stored, model, asked)
    notices = [
        f"Changed as asked, and saved and exported so from now on: {_describe([name], model, before)}."
        for name in asked
        if stored.setting(name) != before.setting(name)
    ]
    notices += describe_idle_changes(before, stored)
    if fresh:
        _allow_additions(stored, model)
        if model.reward_head and not stored.reward_head:
            stored.reward_head = True
            notices.append(f"A reward model's head takes the place of the one in {source.path}, and starts at random.")
        if dropped := dropped_mtp_tensors(model, source):
            stored.mtp_num_layers = model.mtp_num_layers
            notices.append(
                f"--mtp-num-layers is {model.mtp_num_layers or 0}, so {len(dropped):,} tensors of multi-token "
                f"prediction in {source.path} are left out: {describe_names(dropped)}."
            )
    if not differing_settings(model, stored):
        return notices
    grown = extended(stored, model) if fresh else stored
    if remaining := differing_settings(model, grown):
        names = remaining if add_weights else differing_settings(model, stored)
        way_out = "Drop those flags and add --use-checkpoint-args, or load another checkpoint."
        if add_weights and fresh:
            way_out = f"--add-weights allows only what adds tensors or swaps a kind of layer. {way_out}"
        elif add_weights:
            way_out = "To add weights, start a new run from it, with --pretrained-checkpoint and another --save."
        raise ConfigError(
            f"The model differs from the one in {source.path}: {_describe(names, model, stored)}. A layout may change, "
            f"but an architecture may not. {way_out}"
        )

    had = tensor_shapes(stored)
    new = [name for name, shape in tensor_shapes(model).items() if had.get(name) != shape]
    new = [name for name in new if not is_adapter_tensor(name)]
    allowed = set(matching(new, add_weights))
    refused = [name for name in new if name not in allowed]
    if refused or not add_weights:
        lacking = f" That lacks {describe_names(refused)}." if refused else ""
        raise ConfigError(
            f"The model differs from the one in {source.path}: "
            f"{_describe(differing_settings(model, stored), model, stored)}.{lacking} To start what is new from its "
            f"initial values, give {flag_for(new)}. Or drop those flags and add --use-checkpoint-args."
        )
    ours = model.architecture()
    theirs = stored.architecture()
    changed = [name for name in ours if ours[name] != theirs.get(name)]
    notices += [f"Changed from the pretrained model: {_describe([name], model, stored)}." for name in changed]
    return notices


def dropped_mtp_tensors(model: TransformerConfig, source: WeightSource) -> list[str]:
    """The source's tensors of the depths of multi-token prediction that `model` lacks."""
    places = range(model.mtp_num_layers or 0, source.metadata.model().mtp_num_layers or 0)
    prefixes = tuple(f"mtp.layers.{place}." for place in places)
    return sorted(name for name in source.shapes if name.startswith(prefixes))


def replaced_head_tensors(model: TransformerConfig, source: WeightSource) -> list[str]:
    """The source's tensors of a language model's head, if `model` has a reward model's."""
    return [name for name in source.shapes if model.reward_head and name.startswith("output_layer.")]


def _describe(names: Sequence[str], model: TransformerConfig, stored: TransformerConfig) -> str:
    def shown(name: str, value: Any) -> Any:
        if isinstance(value, bool):
            return "on" if value != model.details(name).inverted else "off"
        if value == [] or (value is None and name not in model.core_architecture()):
            return "not given"
        return shortened(value)

    ours = model.architecture()
    theirs = stored.architecture()
    return "; ".join(
        f"{flag_of(name, model.details(name))} is {shown(name, ours.get(name))} here but "
        f"{shown(name, theirs.get(name))} there"
        for name in names
    )


def _allow_additions(stored: TransformerConfig, model: TransformerConfig) -> None:
    """Give the `stored` settings the adapters and tokens that `model` adds."""
    if not stored.lora_rank:
        stored.lora_rank = model.lora_rank
        stored.lora_alpha = model.lora_alpha
        stored.lora_target_modules = model.lora_target_modules
    stored.lora_train_embeddings |= model.lora_train_embeddings
    stored.vocab_size = max(stored.vocab_size, model.vocab_size)


def check_optimizer(config: OptimizerConfig, source: WeightSource) -> None:
    """Optimizer state is never dropped silently. A model that has taken no step has none to drop."""
    stored = source.metadata.optimizer
    if stored is None and source.iteration == 0:
        return
    # Two rules may give one name to different things.
    is_anothers = stored is not None and config.state_names and stored["name"] != config.optimizer
    if stored is None or is_anothers or not set(config.state_names) <= set(stored["state"]):
        held = "no optimizer state" if stored is None else f"the state of {stored['name']}: {stored['state']}"
        if stored is not None and stored["name"] not in RuleNames():
            held += " (a plug-in's rule: to go on with it, give its --plugin and --optimizer)"
        raise CheckpointError(
            f"{source.path} has {held}, but --optimizer {config.optimizer} needs {list(config.state_names)}. "
            "Add --no-load-optim to go on with a fresh optimizer, or --finetune to start at iteration 0."
        )
