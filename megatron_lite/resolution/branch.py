"""A branch is a run that resumes a checkpoint from outside its --save folder. Its saves record where it began."""

from __future__ import annotations

from megatron_lite import storage
from megatron_lite.checkpoint import find_checkpoint
from megatron_lite.config import CheckpointConfig
from megatron_lite.resolution.weight_source import WeightSource

_BRANCHED_FROM = "branched_from"


def find_branch(config: CheckpointConfig, notices: list[str]) -> WeightSource | None:
    """What this command has saved already, so that a requeue goes on with it. By now --load may have been pruned."""
    if not (config.load and config.save) or config.finetune:
        return None
    start = storage.locate(config.load).resolve()
    if storage.locate(config.save).resolve() in (start, start.parent) or not find_checkpoint(config.save):
        return None
    branch = WeightSource.of_run(config.save, notices.append)
    if branch.metadata.run.get(_BRANCHED_FROM) != str(start):
        return None
    notices.append(f"--save {config.save} holds the branch that began at --load {config.load}, so it is resumed.")
    return branch


def record_of_branch(load: str) -> dict[str, object]:
    """For `Metadata.run`."""
    return {_BRANCHED_FROM: str(storage.locate(load).resolve())}
