"""An engine's weights, read as if they were a checkpoint, so that the Hugging Face export serves them too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint, Shard
from megatron_lite.comm import ParallelContext
from megatron_lite.convert.huggingface.target import HuggingFaceTarget
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.engine.state import describe_tensors
from megatron_lite.layout import Box
from megatron_lite.models.stored import Metadata


class LiveCheckpoint(Checkpoint):
    """It has no files. Every rank builds one from its `unique` shards, and all read the same regions together."""

    def __init__(
        self, shards: Sequence[Shard], metadata: Metadata, context: ParallelContext, *, iteration: int
    ) -> None:
        self._context = context
        self._shards: defaultdict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            self._shards[shard.name].append(shard)
        tensors: Any = describe_tensors(shards, context.world)
        shapes = {name: described.shape for name, described in tensors.items()}
        self._describe(Path("The engine"), iteration, metadata.to_json(), tensors=tensors, shapes=shapes, extras={})

    def read(self, name: str, box: Box | None = None, *, out: Tensor | None = None) -> Tensor:
        """Each element is on one rank, so a sum with the others' zeros is exact in any dtype."""
        device = self._context.device
        box = box or Box.whole(self.tensors[name].shape)
        if out is None:
            out = torch.empty(box.shape, dtype=self.tensors[name].dtype, device=device)
        in_place = out.is_contiguous() and out.device.type == device.type
        region = out.zero_() if in_place else torch.zeros(box.shape, dtype=out.dtype, device=device)
        for shard in self._shards[name]:
            if shared := shard.box.intersect(box):
                region[shared.relative_to(box).slices] = shard.tensor[shared.relative_to(shard.box).slices]
        self._context.world.all_reduce(region)
        return out if in_place else out.copy_(region)


def huggingface_tensors(
    weights: LiveCheckpoint,
    device: torch.device,
    *,
    dtype: str | None,
    leave_out: Sequence[str],
    before_each: Callable[[], None],
) -> Iterator[tuple[str, Tensor]]:
    """Those of `export --format hf`, made one at a time. A model that no family fits is refused at once."""
    model = StoredModel(weights, leave_out=leave_out)
    model.tokenizer = None  # It has no say in the tensors' names.
    target = HuggingFaceTarget(model, dtype, may_rewrite=True)

    def whole(name: str) -> Tensor:
        before_each()
        with torch.no_grad(), torch.device(device):
            return target.fill(name, torch.empty_like(target.layout(name), device=device))

    return ((name, whole(name)) for name in target.tensors)
