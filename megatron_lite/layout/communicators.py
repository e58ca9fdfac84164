"""How NCCL is to run each group. None of it changes what is computed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Megatron-LM's names for the groups along these axes. Where there are two, the later one's options win.
GROUP_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("tp",): ("tp",),
    ("cp",): ("cp",),
    ("dp",): ("dp",),
    ("pp",): ("pp",),
    ("ep",): ("ep",),
    ("etp",): ("ep_tp",),
    ("edp",): ("ep_dp",),
    ("ends",): ("embd",),
    ("cp", "dp"): ("dp_cp",),
    ("tp", "cp"): ("tp_cp",),
    ("tp", "pp"): ("mp",),
    ("tp", "cp", "dp"): ("dp_cp", "tp_dp_cp"),
    ("cp", "dp", "ends"): ("dp_cp", "embd"),
    ("etp", "ep"): ("ep", "tp_ep_mp"),
    ("etp", "edp"): ("ep_dp",),
}

# A send or a receive holds its multiprocessors while it waits for the other end, which is much of a step. Four of them
# should fill a 400 Gb/s link, and leave an H100's GEMMs 97% of the device.
PIPELINE_MAX_CTAS = 4


@dataclass(frozen=True, kw_only=True)
class CommunicatorOptions:
    """Of one group, under the keys of Megatron-LM's file. None leaves the choice to NCCL."""

    is_high_priority_stream: bool = False
    min_ctas: int | None = None
    max_ctas: int | None = None
    cga_cluster_size: int | None = None
    net_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class CommunicatorSettings:
    """Of all groups.

    Attributes:
        high_priority: For the groups that `by_name` does not decide. A transfer that is meant to run beside a GEMM
            otherwise starts only when that GEMM has no block left to place, and its peers wait as long.
        pipeline_max_ctas: The most thread blocks that a pipeline message takes. 0 leaves it to NCCL.
        by_name: Fields of `CommunicatorOptions`, by a name in `GROUP_NAMES`.
    """

    high_priority: bool = True
    pipeline_max_ctas: int = PIPELINE_MAX_CTAS
    by_name: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def options_for(self, axes: tuple[str, ...], channel: str) -> CommunicatorOptions:
        values: dict[str, Any] = {"is_high_priority_stream": self.high_priority}
        for name in GROUP_NAMES[axes]:
            values |= self.by_name.get(name, {})
        if channel == "pipeline" and self.pipeline_max_ctas:
            values.setdefault("max_ctas", max(self.pipeline_max_ctas, values.get("min_ctas", 0)))
        return CommunicatorOptions(**values)
