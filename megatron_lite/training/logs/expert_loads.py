"""The experts' loads of one step, as a bounded number of TensorBoard values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

# Up to so many, each expert has a curve, and each layer a summary.
_MAX_EXPERTS = 128
_MAX_LAYERS = 96


def summarize_loads(loads: Mapping[int, Sequence[float]]) -> dict[str, float]:
    """From each layer's tokens by expert. A summary's values are multiples of the mean load, so 1 is even."""
    if not loads:
        return {}
    counts = np.array(list(loads.values()))
    shares = counts / np.maximum(counts.mean(axis=1, keepdims=True), 1e-30)
    values = {"expert-load/max": shares.max(), "expert-load/min": shares.min()}
    stride = -(-len(loads) // _MAX_LAYERS)
    for layer, row in zip(list(loads)[::stride], shares[::stride], strict=True):
        values[f"expert-load/layer-{layer}/max"] = row.max()
        values[f"expert-load/layer-{layer}/min"] = row.min()
    if counts.size <= _MAX_EXPERTS:
        for layer, tokens in loads.items():
            values |= {f"expert-load/layer-{layer}/expert-{expert}": load for expert, load in enumerate(tokens)}
    return values
