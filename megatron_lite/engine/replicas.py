"""Checks that all copies of a weight are equal, bit for bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.comm import ParallelContext
from megatron_lite.errors import JobError
from megatron_lite.layout import ParamSpec
from megatron_lite.layout.grid import describe_rank

_DIGEST_ROW = 1 << 12
_ROWS_AT_A_TIME = 1 << 12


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
        group = context.group(*axes, channel=channel)
        mine = torch.stack(digests)
        everyone = mine.new_empty(group.size(), len(mine))
        group.all_gather(everyone, mine)
        peers = context.layout.peers(axes, context.rank)
        for name, column in zip(names, readback.read(everyone.t(), "replica digests"), strict=True):
            usual = Counter(column).most_common(1)[0][0]
            if odd := [peer for peer, digest in zip(peers, column, strict=True) if digest != usual]:
                ranks = [describe_rank(context.layout, rank) for rank in (odd[0], peers[column.index(usual)])]
                found.append(f"{name} on {ranks[0]} differs from its copy on {ranks[1]}")
    return next(filter(None, context.world.all_gather_json(found[0] if found else None)), None)
