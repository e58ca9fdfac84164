"""Remembers which model a run started from, and tells whether a checkpoint still has that model's weights.

A LoRA run may start from a checkpoint that was itself trained in full. Its adapter then fits no published model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import checksum, memory_of
from megatron_lite.layout import Box

Read = Callable[[str, Box], Tensor]
Shapes = Mapping[str, tuple[int, ...]]

# Every full training step moves the first mixer's weights. This is the one to read, if the mixer has it.
_MIXER = "decoder.layers.0.self_attention."
_PROBED = f"{_MIXER}linear_proj.weight"
_ROWS = 16


def record_base(name: str, read: Read, shapes: Shapes) -> dict[str, Any]:
    """A run rounds frozen weights to its own dtype, so each dtype has a fingerprint."""
    probe = _probe(read, shapes)
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return {"name": name, "fingerprints": sorted({_fingerprint(probe.to(dtype)) for dtype in dtypes})}


def unchanged_base(record: Mapping[str, Any], read: Read, shapes: Shapes) -> str | None:
    """The recorded name, or None if there is none or the weights have moved since."""
    return record["name"] if _fingerprint(_probe(read, shapes)) in record.get("fingerprints", ()) else None


def _probe(read: Read, shapes: Shapes) -> Tensor:
    name = _PROBED
    if name not in shapes:
        name = max(name for name, shape in shapes.items() if name.startswith(_MIXER) and len(shape) == 2)
    shape = shapes[name]
    return read(name, Box.whole(shape).along(0, 0, min(_ROWS, shape[0])))


def _fingerprint(values: Tensor) -> str:
    return checksum(memory_of(values.double().contiguous()))
