"""Checks that the ranks are one job: the same settings, equal replicas, and an even pace."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor

from megatron_lite import readback, rng
from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import JobConfig
from megatron_lite.errors import ConfigError, JobError
from megatron_lite.layout import ParamSpec
from megatron_lite.training.watchdog import describe_rank

# A launch script often puts the node's name or its clock in these.
_PER_NODE = ("metrics_file", "tensorboard_dir")
_DIGEST_ROW = 1 << 12
_ROWS_AT_A_TIME = 1 << 12
# How much longer than its peers' a slow rank's work takes: those of its own stage, or else of the others.
_SLOW_IN_STAGE, _SLOW_ACROSS_STAGES = 1.25, 2.0
_NOTICEABLE_SECONDS = 0.02


def settings_of(job: JobConfig) -> dict[str, Any]:
    return {
        flag_of(name, details): getattr(value := getattr(section, name), "__name__", value)
        for section in job.sections().values()
        for name, details in options_of(section).items()
        if name not in _PER_NODE
    }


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


def _digest(tensor: Tensor) -> Tensor:
    """A sum of the bits, weighted by row, that wraps round: it is exact, in any order."""
    bits = tensor.detach().reshape(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    whole, tail = bits.tensor_split([len(bits) // _DIGEST_ROW * _DIGEST_ROW])
    blocks = whole.view(-1, _DIGEST_ROW).split(_ROWS_AT_A_TIME)
    sums = torch.cat([*(block.sum(1) for block in blocks), tail.sum().view(1)])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def check_replicas(tensors: Iterable[tuple[ParamSpec, Tensor]], context: ParallelContext) -> None:
    """Raise on every rank if two copies of a weight differ in any bit."""
    if difference := find_differing_replica(tensors, context):
        raise JobError(
            f"Replicas have diverged: {difference}. That points to a faulty device or link. Nothing more was saved. "
            "Run the same command again, without that rank's node if it recurs."
        ).on_all_ranks()


def find_differing_replica(tensors: Iterable[tuple[ParamSpec, Tensor]], context: ParallelContext) -> str | None:
    """The first that any rank finds, in words, on every rank."""
    by_group: dict[tuple[str, tuple[str, ...]], list[tuple[str, Tensor]]] = {}
    for spec, tensor in tensors:
        entry = (spec.parts[0].name, _digest(tensor))
        by_group.setdefault(("gradients", spec.reduce_axes), []).append(entry)
        if spec.duplicate_axes:
            by_group.setdefault(("compute", spec.duplicate_axes), []).append(entry)
    found = []
    # The group that spans stages comes last, so that no two ranks wait for each other in different groups.
    for channel, axes in sorted(by_group, key=lambda key: ("ends" in key[1], key)):
        names, digests = zip(*by_group[channel, axes], strict=True)
        group, mine = context.group(*axes, channel=channel), torch.stack(digests)
        everyone = mine.new_empty(group.size(), len(mine))
        group.all_gather(everyone, mine)
        peers = context.layout.peers(axes, context.rank)
        for name, column in zip(names, readback.read(everyone.t(), "replica digests"), strict=True):
            usual = Counter(column).most_common(1)[0][0]
            if odd := [peer for peer, digest in zip(peers, column, strict=True) if digest != usual]:
                ranks = [describe_rank(context.layout, rank) for rank in (odd[0], peers[column.index(usual)])]
                found.append(f"{name} on {ranks[0]} differs from its copy on {ranks[1]}")
    return next(filter(None, context.world.all_gather_json(found[0] if found else None)), None)


def find_slow_ranks(busy_seconds: float, context: ParallelContext) -> list[str]:
    """`busy_seconds` is a step's time less this rank's waits for others. The slow rank is the one never waiting."""
    layout, mine = context.layout, torch.tensor([busy_seconds], dtype=torch.float64, device=context.device)
    gathered = mine.new_empty(layout.world_size)
    context.world.all_gather(gathered, mine)
    times, notices = readback.read(gathered, "busy seconds"), []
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
