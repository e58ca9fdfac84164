"""Fills an engine's state from a source, and accounts for all that either side has and the other lacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from megatron_lite.config import JobConfig, OptimizerConfig
from megatron_lite.engine.state import TrainingState, has_new_tokens, state_prefix
from megatron_lite.engine.thawing import account_for_state, thawed_weights
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import ParamSpec
from megatron_lite.models.lora import is_adapter_tensor
from megatron_lite.models.omissions import Omissions, describe_names
from megatron_lite.models.stored import unexpected_tensors
from megatron_lite.resolution.new_weights import list_new_weights, matching, tensor_shapes
from megatron_lite.resolution.resume import (
    check_architecture,
    check_optimizer,
    dropped_mtp_tensors,
    replaced_head_tensors,
)
from megatron_lite.resolution.weight_source import WeightSource


def load_state(
    state: TrainingState,
    tensors: Sequence[tuple[ParamSpec, Tensor]],
    job: JobConfig,
    source: WeightSource,
    *,
    resume: bool,
    optimizer: bool,
) -> list[str]:
    """Every rank calls this together, with all its `tensors`. Returns the notices."""
    add_weights = job.checkpoint.add_weights
    fresh = not resume or source.iteration == 0
    notices = check_architecture(job.model, source, resume, add_weights=add_weights, asked=job.checkpoint.asked_reach)
    if optimizer:
        check_optimizer(job.optimizer, source)
    shapes = tensor_shapes(job.model)
    expected = set(shapes)
    # Only the last stage knows the tensors of a custom head.
    own = [part.name for spec, _ in tensors if not spec.experts for part in spec.parts if part.name not in expected]
    expected.update(*state.context.group("pp").all_gather_json(own))
    expected.update(dropped_mtp_tensors(job.model, source))  # `check_architecture` has listed them.
    expected.update(replaced_head_tensors(job.model, source))
    added: list[str] = []
    if fresh and add_weights:
        # A new kind of layer may have a tensor of the old one's name, in another shape.
        reshaped = {name for name in matching(shapes, add_weights) if _has_another_shape(source, name, shapes[name])}
        notices += _account_for_tensors(source, expected - reshaped, job.checkpoint.leave_out)
        source = replace(source, shapes={name: shape for name, shape in source.shapes.items() if name not in reshaped})
        lacking = [name for name in sorted(expected) if name not in source.shapes and not is_adapter_tensor(name)]
        added = matching(lacking, add_weights)
        notices += list_new_weights(added, add_weights)
        if job.model.lora_rank and any(name in shapes for name in added):
            notices.append("LoRA freezes the added weights with the rest: only adapters will train.")
    else:
        notices += _account_for_tensors(source, expected, job.checkpoint.leave_out)
        if add_weights:
            notices.append("--add-weights is for a run's start. This run is under way, so every weight is loaded.")
    if resume:
        notices += _unused_optimizer_state(job.optimizer, source, loaded=optimizer)

    # The first release saved no buffer of an ordinary module.
    buffers = {spec.parts[0].name for spec, tensor in tensors if spec.plain and not isinstance(tensor, nn.Parameter)}
    if not fresh and (unsaved := sorted(buffers - source.shapes.keys())):
        notices.append(f"{source.path} lacks the buffers {describe_names(unsaved)}, so they keep their values.")

    new_weights = set(added)
    loads_state = optimizer and source.metadata.optimizer is not None
    stateless = set(added)
    if loads_state:
        notices += account_for_state(state, job.optimizer, source)
        stateless |= thawed_weights(job.optimizer, source)
    new_weights.update(state_prefix(moment) + name for moment in job.optimizer.state_names for name in stateless)

    def is_new(name: str) -> bool:
        return (
            name in buffers
            or name in new_weights
            or (fresh and (is_adapter_tensor(name) or name.startswith(("head.", "score."))))
        )

    state.load(source, moments=loads_state, is_new=is_new)
    for shard in state.moments() if loads_state and stateless else ():
        if shard.name not in source.shapes:  # This engine may have trained before.
            shard.tensor.zero_()
    return notices


def _has_another_shape(source: WeightSource, name: str, shape: tuple[int, ...]) -> bool:
    stored = source.shapes.get(name, shape)
    return stored != shape and not has_new_tokens(name, stored, shape)


def _account_for_tensors(source: WeightSource, expected: set[str], leave_out: Sequence[str]) -> list[str]:
    def refusal(names: list[str]) -> str:
        return (
            f"{source.path} holds tensors that this model has no place for: {describe_names(names)}. A run from it "
            "would lose them. Build the model that has them, with its head if they are a head's."
        )

    unexpected = unexpected_tensors(source.shapes, expected)
    omissions = Omissions(leave_out)
    try:
        omissions.allow(unexpected, refusal)
    except CheckpointError as error:
        raise error.on_all_ranks() from None
    return list(omissions.notices(used_elsewhere=source.used_globs))


def _unused_optimizer_state(config: OptimizerConfig, source: WeightSource, *, loaded: bool) -> list[str]:
    stored = source.metadata.optimizer
    unused = [name for name in stored["state"] if not (loaded and name in config.state_names)] if stored else []
    if not unused:
        return []
    cause = f"--optimizer {config.optimizer} has no use for it" if loaded else "the optimizer starts afresh, as asked"
    return [f"The checkpoint's optimizer state {describe_names(unused)} is not loaded: {cause}."]
