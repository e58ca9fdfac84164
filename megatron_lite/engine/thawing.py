"""Resuming with another `--freeze`, or with other tensors under each rule."""

from __future__ import annotations

from megatron_lite.config import OptimizerConfig
from megatron_lite.engine.state import TrainingState
from megatron_lite.errors import CheckpointError
from megatron_lite.models.freezing import is_frozen
from megatron_lite.models.inventory import logical_tensors, parameter_sizes
from megatron_lite.models.omissions import describe_names
from megatron_lite.resolution.weight_source import WeightSource

FIRST_STEPS = "first_steps"
"""In a checkpoint's record of the optimizer: for each weight that joined late, the count of updates before it did."""


def _stored_globs(source: WeightSource, flag: str) -> list[str]:
    globs = source.metadata.settings.get(flag)
    return [str(glob) for glob in globs] if isinstance(globs, list) else []


def _weight_of(state: str) -> str:
    """From `optimizer.STATE.WEIGHT`."""
    return state.split(".", 2)[-1]


def thawed_weights(config: OptimizerConfig, source: WeightSource) -> set[str]:
    """Those that the source's run froze, and this one does not."""
    before = _stored_globs(source, "--freeze")
    if not before:
        return set()
    model = source.metadata.model()
    # Buffers, and the weights under LoRA's adapters, train with no glob either.
    untrained = {part.name for part in logical_tensors(model)} - parameter_sizes(model, trainable_only=True).keys()
    weights = [name for name in source.shapes if not name.startswith("optimizer.") and name not in untrained]
    return {name for name in weights if is_frozen(name, before) and not is_frozen(name, config.freeze)}


def first_steps(config: OptimizerConfig, source: WeightSource) -> dict[str, int]:
    """Adam corrects its moments by their age, so a thawed weight must count its updates from now."""
    record = source.metadata.optimizer or {}
    stored = record.get(FIRST_STEPS, {})
    if not isinstance(stored, dict) or not all(type(n) is int and 0 <= n <= record["steps"] for n in stored.values()):
        raise CheckpointError(
            f"{source.path} has a malformed record of its optimizer. Add --no-load-optim to start that afresh."
        ).on_all_ranks()
    found = {name: step for name, step in stored.items() if not is_frozen(name, config.freeze)}
    return found | dict.fromkeys(sorted(thawed_weights(config, source)), record["steps"])


def account_for_state(state: TrainingState, config: OptimizerConfig, source: WeightSource) -> list[str]:
    """Refuse a weight that has changed its rule. Returns the notices. Every rank calls this together."""
    thawed = thawed_weights(config, source)
    notices = []
    if config.has_matrix_rule:
        needed = {shard.name for shard in state.moments()} - source.shapes.keys()
        own = sorted({_weight_of(name) for name in needed} & (source.shapes.keys() - thawed))
        if moved := sorted({name for names in state.context.world.all_gather_json(own) for name in names}):
            raise CheckpointError(
                f"{source.path} has the state of another update rule for {describe_names(moved)}. Give the run's own "
                "--param-group and --moe-router-skip-muon, or add --no-load-optim to go on with a fresh optimizer."
            ).on_all_ranks()
    if thawed:
        notices.append(f"No longer frozen, and trained from fresh optimizer state: {describe_names(sorted(thawed))}.")
    with_state = {_weight_of(name) for name in source.shapes if name.startswith("optimizer.")}
    if dropped := sorted(name for name in with_state if is_frozen(name, config.freeze)):
        notices.append(f"Now frozen, so their optimizer state is not loaded: {describe_names(dropped)}.")
    return notices
