"""The costs of the feed-forward `mlp`."""

from __future__ import annotations

from megatron_lite.architecture.kinds.mlp import MLPSpec
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.costs import HOST_SHARE_OF_MLP, PartCosts
from megatron_lite.planner.timing import PassTimes, Timing

ANY_VALUE: dict[type, set[str]] = {MLPSpec: {"width", "activation", "gated", "bias"}}


def costs(spec: MLPSpec, timing: Timing, kept_input: int) -> PartCosts:
    shapes = timing.shapes
    width = spec.width // shapes.tp
    work = timing.column_then_row(len(spec.input_parts) * width, width)
    recomputed = shapes.model.recomputes("mlp_act")
    work.include(activation_work(spec, timing, shapes.tokens * width), recomputed=recomputed)
    inner = between_linears(spec, shapes.tokens * width * shapes.size, recomputed=recomputed)
    activations = inner._replace(
        saved=kept_input + inner.saved, deferred=shapes.input_bytes + shapes.whole_bytes + inner.deferred
    )
    host_us = HOST_SHARE_OF_MLP * timing.hardware.host_dense_layer_us + timing.fp8_host_us_of_column_then_row()
    return PartCosts(work, activations, host_us, timing.collectives_of_column_then_row())


def activation_work(spec: MLPSpec, timing: Timing, outputs: int) -> PassTimes:
    inputs = len(spec.input_parts)
    return timing.passes(outputs, forward=inputs + 1, backward=2 * inputs + 1, kernels=1)


def between_linears(spec: MLPSpec, output_bytes: int, *, recomputed: bool) -> Activations:
    """Of an activation function that gives so many bytes.

    A deferred weight pass holds its input's gradient and its output. If it is `recomputed`, its input stands in for
    its output, and under a gate that is twice as wide.
    """
    input_bytes = len(spec.input_parts) * output_bytes
    if recomputed:
        return Activations(saved=input_bytes, deferred=2 * input_bytes, scratch=3 * output_bytes)
    both = input_bytes + output_bytes
    return Activations(saved=both, deferred=both, scratch=3 * output_bytes)
