"""What a part of a model costs one rank for one micro-batch, whether by a formula or by measurement."""

from __future__ import annotations

from typing import NamedTuple

from megatron_lite.planner.activations import Activations
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.timing import PassTimes

# `Hardware` gives the host's time for a dense layer. These are the shares of its parts, by their launches.
HOST_SHARE_OF_ATTENTION = 0.45
HOST_SHARE_OF_MLP = 0.3
HOST_SHARE_OF_STREAM = 1 - HOST_SHARE_OF_ATTENTION - HOST_SHARE_OF_MLP


def host_us_of_experts(hardware: Hardware) -> float:
    """For a feed-forward that routes tokens. Its launches alone would say too little: it also waits for the counts."""
    return hardware.host_moe_layer_us - (1 - HOST_SHARE_OF_MLP) * hardware.host_dense_layer_us


class PartCosts(NamedTuple):
    """Of a sublayer, a layer, the embedding or the head.

    Attributes:
        host_us: What the host takes to launch its kernels, forward and backward.
        collectives: How many it makes in forward, and in backward.
    """

    work: PassTimes
    activations: Activations
    host_us: float = 0.0
    collectives: tuple[int, int] = (0, 0)

    def then(self, other: PartCosts) -> PartCosts:
        """Of this part followed by the other."""
        work = PassTimes()
        work.include(self.work)
        work.include(other.work)
        collectives = self.collectives[0] + other.collectives[0], self.collectives[1] + other.collectives[1]
        return PartCosts(work, self.activations.then(other.activations), self.host_us + other.host_us, collectives)
