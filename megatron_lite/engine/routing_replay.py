"""Records which experts each token went to, for a later batch to ask for the same ones.

A small change of the weights, or another engine's rounding, sends a token to other experts, and its probability jumps.
Replay keeps a policy gradient's ratios to the change in the weights alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.engine.batch import expert_layers
from megatron_lite.engine.objective_passes import LogProbPasses
from megatron_lite.transformer import Frame


class RecordingPasses(LogProbPasses):
    """`LogProbPasses` that also keep the routers' choices."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._frames: list[tuple[int, Tensor, dict[int, Tensor]]] = []

    def _frame(self, microbatch: int, inputs: dict[str, Tensor]) -> Frame:
        frame = super()._frame(microbatch, inputs)
        frame.recorded_experts = {}
        places = frame.shard(frame.places, sequence_parallel=True).squeeze(1)
        self._frames.append((microbatch, places, frame.recorded_experts))
        return frame

    def routed_experts(self) -> Tensor:
        """`[batch, s, MoE layers, k]`, on every rank. All ranks call this together: just one routed each token."""
        batch = self._batch
        layers = expert_layers(self._config)
        shape = (batch.size, batch.seq_length, len(layers), self._config.moe_router_topk)
        whole = torch.zeros(shape, dtype=torch.int32, device=self._context.device)
        for microbatch, places, recorded in self._frames:
            first = batch.first_samples[microbatch]
            count = batch.real_samples(microbatch)
            for layer, experts in recorded.items():
                samples = whole[first : first + count, :, layers.index(layer)]
                samples[:, places] = experts.transpose(0, 1)[:count].int()
        self._context.world.all_reduce(whole)
        return whole
