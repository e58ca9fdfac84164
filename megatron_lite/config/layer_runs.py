"""How a stage's layers keep their activations: on the device, on the host, or not at all."""

from __future__ import annotations

from typing import NamedTuple

from megatron_lite.architecture.config import TransformerConfig


class LayerRun(NamedTuple):
    """Consecutive layers, counted within their stage.

    Attributes:
        recomputed: Only the run's input is saved.
        offloaded: What is saved waits in the host's memory.
    """

    layers: range
    recomputed: bool
    offloaded: bool


def layer_runs(model: TransformerConfig, count: int) -> list[LayerRun]:
    """Of a stage with `count` layers. The last run is never offloaded, since backward needs it first."""
    full = model.recompute_granularity == "full"
    by_block = model.recompute_method == "block"
    number = model.recompute_num_layers or 1
    if not full and not model.cpu_offloading_num_layers:
        return [LayerRun(range(count), recomputed=False, offloaded=False)]
    length = number if full and not by_block else 1
    runs = []
    for first in range(0, count, length):
        layers = range(first, min(first + length, count))
        recomputed = full and (not by_block or first < number)
        offloaded = first < model.cpu_offloading_num_layers and layers.stop < count
        runs.append(LayerRun(layers, recomputed=recomputed, offloaded=offloaded))
    return runs
