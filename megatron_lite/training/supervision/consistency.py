"""Checks that the ranks are one job: the same settings, and an even pace."""

from __future__ import annotations

import json
from collections.abc import Mapping
from statistics import median
from typing import Any

import torch

from megatron_lite import readback, rng
from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import JobConfig
from megatron_lite.errors import ConfigError
from megatron_lite.layout.grid import describe_rank

# A launch script often puts the node's name or its clock in these.
_PER_NODE = ("metrics_file", "tensorboard_dir", "wandb_project", "wandb_exp_name", "wandb_save_dir")
# How much longer than its peers' a slow rank's work takes: those of its own stage, or else of the others.
_SLOW_IN_STAGE = 1.25
_SLOW_ACROSS_STAGES = 2.0
_NOTICEABLE_SECONDS = 0.02


def settings_of(job: JobConfig) -> dict[str, Any]:
    settings = {flag_of(name): value for name, value in job.model.kind_settings.items()}
    for section in job.sections().values():
        for name, details in options_of(section).items():
            if name not in _PER_NODE:
                value = getattr(section, name)
                settings[flag_of(name, details)] = getattr(value, "__name__", value)  # A function goes by its name.
    return settings


def check_ranks_agree(values: Mapping[str, Any], world: Group, way_out: str) -> None:
    """Refuse on every rank, with the differences, unless all hold the same JSON values."""
    digests = world.all_gather_json(rng.derive_key(json.dumps(values, sort_keys=True, default=str)))
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return
    shown = {name: str(value) for name, value in values.items()} if world.rank() in (0, odd) else None
    first, other = (world.all_gather_json(shown)[rank] for rank in (0, odd))
    differences = [
        f"{name} is {first.get(name)} on rank 0 but {other.get(name)} on rank {odd}"
        for name in first | other
        if first.get(name) != other.get(name)
    ]
    raise ConfigError(f"The ranks differ: {'; '.join(differences)}. {way_out}").on_all_ranks()


def find_slow_ranks(busy_seconds: float, context: ParallelContext) -> list[str]:
    """`busy_seconds` is a step's time less this rank's waits for others. The slow rank is the one never waiting."""
    layout = context.layout
    mine = torch.tensor([busy_seconds], dtype=torch.float64, device=context.device)
    gathered = mine.new_empty(layout.world_size)
    context.world.all_gather(gathered, mine)
    times = readback.read(gathered, "busy seconds")
    notices = []
    size, factor = (layout.stage_size, _SLOW_IN_STAGE) if layout.stage_size > 1 else (len(times), _SLOW_ACROSS_STAGES)
    for start in range(0, len(times) if size > 1 else 0, size):
        *others, slowest = sorted(range(start, start + size), key=times.__getitem__)
        usual = median(times[rank] for rank in others)
        if times[slowest] > max(factor * usual, usual + _NOTICEABLE_SECONDS):
            notices.append(
                f"Warning: {describe_rank(layout, slowest)} is slow. It works for {1000 * times[slowest]:,.0f} ms a "
                f"step, and its peers for {1000 * usual:,.0f} ms."
            )
    return notices
