"""The ways in which NCCL can run a collective, and what each costs. It takes the fastest, and so does the planner.

The figures are those of NCCL 2.27's own tuning model (`src/graph/tuning.cc`), for NVLink and InfiniBand. None is fitted
here. Left out: reductions in the switches (NVLS, CollNet), and its corrections for messages of middling size.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple


class Way(NamedTuple):
    """An algorithm with a protocol. `hops_us` is the latency of its longest path."""

    hops_us: float
    seconds_per_byte: float


class _Protocol(NamedTuple):
    """One that sends flags with the data has quicker hops, and less of the bandwidth for the data.

    Attributes:
        ring_us, tree_us: A hop within a node, and one between nodes.
        ring_share, tree_share: Of the links' bandwidth.
        crossings: How often a hop pays a network's own latency. Without flags, the receiver must flush too.
        most_between_nodes: Bytes a second. The host checks each flag of LL.
    """

    ring_us: tuple[float, float]
    tree_us: tuple[float, float]
    ring_share: float
    tree_share: float
    crossings: int = 1
    most_between_nodes: float = math.inf


# Within a node, NCCL caps LL at 141 GB/s on Hopper and 88 on Ampere: the same share of each one's NVLink.
_LL = _Protocol(ring_us=(0.6, 2.7), tree_us=(0.6, 5.0), ring_share=0.39, tree_share=0.24, most_between_nodes=20.4e9)
_LL128 = _Protocol(ring_us=(1.9, 4.0), tree_us=(1.25, 8.5), ring_share=0.92, tree_share=0.86)
_SIMPLE = _Protocol(ring_us=(3.4, 14.0), tree_us=(4.0, 14.0), ring_share=1.0, tree_share=0.92, crossings=2)
# What the host takes to post one message to the network.
POST_US = 1.0
# Parallel aggregated trees: a gather or a scatter in few rounds, for groups with one rank on each node.
_PAT_SHARE = 0.75
_PAT_US_PER_RANK = 2.8
_PAT_HOPS_PER_ROUND = 1 / 3.5


@lru_cache(maxsize=4096)
def ways(op: str, ranks: int, local: int, speed: float, network_hop_us: float) -> tuple[Way, ...]:
    """Of an all-reduce, an all-gather or a reduce-scatter.

    Args:
        local: How many of the `ranks` share a node.
        speed: Bytes a second round a ring of them.
        network_hop_us: What the network adds to each hop between nodes.
    """
    nodes = -(-ranks // local)
    rounds = 2 if op == "all_reduce" else 1
    found = []
    for protocol in (_LL, _LL128, _SIMPLE):
        most = protocol.most_between_nodes if nodes > 1 else math.inf
        network_us = protocol.crossings * network_hop_us
        inside_us, between_us = protocol.ring_us
        tree_inside_us, tree_between_us = protocol.tree_us
        if nodes > 1:  # Every step of such a ring crosses the network somewhere.
            inside_us = max(inside_us, POST_US)
        if local == 1:  # No hop within a node hides a part of the next one's latency.
            between_us = tree_between_us
        ring_us = (ranks - nodes) * inside_us + (nodes - 1) * (between_us + network_us)
        found.append(Way(rounds * ring_us, rounds * (ranks - 1) / ranks / min(protocol.ring_share * speed, most)))
        if op == "all_reduce" and nodes > 1:  # Up a chain in each node and a binary tree of nodes, and down again.
            tree_us = (local - 1) * tree_inside_us + math.log2(nodes) * (tree_between_us + network_us)
            found.append(Way(2 * tree_us, 2 / min(protocol.tree_share * speed, most)))
    if op != "all_reduce" and local == 1:
        hop_us = _SIMPLE.tree_us[1] + _SIMPLE.crossings * network_hop_us
        pat_us = math.log2(nodes) * _PAT_HOPS_PER_ROUND * hop_us + ranks * _PAT_US_PER_RANK
        found.append(Way(pat_us, 1 / (_PAT_SHARE * speed)))
    return tuple(found)
