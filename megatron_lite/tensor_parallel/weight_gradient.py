"""The former home of `kernels.weight_gradient`."""

from megatron_lite.kernels.weight_gradient import Accumulate, GradientSink, sink_of, weight_gradient

__all__ = ["Accumulate", "GradientSink", "sink_of", "weight_gradient"]
