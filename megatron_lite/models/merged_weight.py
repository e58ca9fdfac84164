"""A weight with LoRA's term added, whose gradient is never rounded to fp16.

That gradient is a sum over the micro-batch. In fp16 it would overflow sooner in a larger one, so the micro-batch
size would decide which steps are skipped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.weight_gradient import Accumulate, sink_of


@dataclass
class _Collector:
    """The merged weight's `GradientSink`, for one micro-batch."""

    target: Tensor
    deferring: bool = False

    def submit(self, accumulate: Accumulate) -> None:
        accumulate(self.target)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, a: Tensor, b: Tensor, scale: float, collector: _Collector) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.scale = scale
        ctx.collector = collector
        ctx.sinks = sink_of(a), sink_of(b)
        ctx.save_for_backward(a, b)
        return weight.addmm(b, a, alpha=scale)

    @staticmethod
    def backward(ctx: Any, rounded: Tensor | None) -> tuple[None, ...]:
        a, b = ctx.saved_tensors
        a_sink, b_sink = ctx.sinks
        grad = ctx.collector.target
        if rounded is not None:  # From a use that knows nothing of sinks.
            grad += rounded
        a_sink.target.addmm_(b.float().t(), grad, alpha=ctx.scale)
        b_sink.target.addmm_(grad, a.float().t(), alpha=ctx.scale)
        return None, None, None, None, None


def merged_with_fp32_gradient(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`weight + scale * b @ a`, under the engine: `weight` is frozen, and the factors have sinks."""
    collector = _Collector(torch.zeros_like(weight, dtype=torch.float32))
    merged = _Merge.apply(weight, a, b, scale, collector)
    merged.grad_sink = collector
    return merged
