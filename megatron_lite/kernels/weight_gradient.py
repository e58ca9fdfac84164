"""Where a weight's gradient goes: straight into the engine's buffer, or else back to autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from megatron_lite.kernels.precision import compute_dtype

Accumulate = Callable[[Tensor], object]


class GradientSink(Protocol):
    """The engine attaches one to each trainable parameter, as its attribute `grad_sink`."""

    @property
    def target(self) -> Tensor:
        """What to add the gradient to. Ask for it when adding: under ZeRO-2 and -3 its memory comes and goes."""

    @property
    def stand_in(self) -> Tensor | None:
        """The weight's memory and this sink in a tensor that autograd does not track, or None if it must."""

    @property
    def deferring(self) -> bool:
        """Whether this backward pass computes input gradients only, and leaves the rest for later."""

    def submit(self, accumulate: Accumulate) -> None:
        """Call `accumulate(target)`, now or in the deferred weight pass."""


# An operator in a compiled graph takes only tensors, so it finds a weight's sink by the weight's address.
_by_address: WeakValueDictionary[int, GradientSink] = WeakValueDictionary()


def attach_sink(weight: Tensor, sink: GradientSink) -> None:
    """Call it again whenever the weight's memory moves."""
    weight.grad_sink = sink  # type: ignore[attr-defined]
    _by_address[weight.data_ptr()] = sink


def forget_address(weight: Tensor) -> None:
    """Before the weight's memory is freed."""
    _by_address.pop(weight.data_ptr(), None)


def sink_at_address_of(weight: Tensor) -> GradientSink:
    return _by_address[weight.data_ptr()]


def sink_of(weight: Tensor | None) -> GradientSink | None:
    """Read this in forward: the weight that backward unpacks may be a copy without attributes."""
    return getattr(weight, "grad_sink", None)


def operand_for(weight: Tensor, x: Tensor) -> Tensor:
    """What an autograd function that uses sinks should take as its weight, beside its input `x`.

    Such a function returns no gradient for the weight, so autograd's visit to it only tells the engine that the
    gradient is complete. That matters in a step's last micro-batch. In the others it costs the host 7% of a layer.
    """
    sink = getattr(weight, "grad_sink", None)
    stand_in = None if sink is None else sink.stand_in
    return weight if stand_in is None or not x.requires_grad else stand_in


def weight_gradient(weight: Tensor, sink: GradientSink | None, accumulate: Accumulate) -> Tensor | None:
    """Let `accumulate` add the gradient to a tensor in place, and give what backward should return."""
    if sink is not None:
        sink.submit(accumulate)
        return None
    grad = torch.zeros_like(weight, dtype=compute_dtype(weight.dtype))
    accumulate(grad)
    return grad.to(weight.dtype)


def bias_gradient(grad: Tensor, sink: GradientSink | None) -> Tensor | None:
    """Sum `grad` over the tokens, and give what backward should return.

    A sink gets the sum at once and unrounded: in 16 bits, it would overflow sooner in a larger micro-batch.
    """
    rows = grad.reshape(-1, grad.shape[-1])
    if sink is None:
        return rows.sum(0)
    sink.target.add_(rows.sum(0, dtype=sink.target.dtype))
    return None
