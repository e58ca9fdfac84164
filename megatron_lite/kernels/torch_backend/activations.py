"""Activation functions in torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.precision import widen

aten = torch.ops.aten

# x * sigmoid(a x) is silu(a x) / a, and its slope is silu's at a x.
_QUICK_GELU = 1.702


class _Function(NamedTuple):
    """Both members write to their last argument, which for `backward` may be `grad` itself."""

    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


def _gelu(approximate: str) -> _Function:
    return _Function(
        lambda x, out: aten.gelu.out(x, approximate=approximate, out=out),
        lambda grad, x, out: aten.gelu_backward.grad_input(grad, x, approximate=approximate, grad_input=out),
    )


_RELU = _Function(
    lambda x, out: torch.clamp_min(x, 0, out=out),
    lambda grad, x, out: aten.threshold_backward.grad_input(grad, x, 0, grad_input=out),
)
_FUNCTIONS = {
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": _Function(
        lambda x, out: aten.silu.out(x, out=out),
        lambda grad, x, out: aten.silu_backward.grad_input(grad, x, grad_input=out),
    ),
    "relu": _RELU,
    "squared_relu": _Function(
        lambda x, out: _RELU.forward(x, out).square_(),
        lambda grad, x, out: _RELU.backward(grad, x, out).mul_(x).mul_(2),
    ),
    "quick_gelu": _Function(
        lambda x, out: torch.mul(x, _QUICK_GELU, out=out).sigmoid_().mul_(x),
        lambda grad, x, out: aten.silu_backward.grad_input(grad, x * _QUICK_GELU, grad_input=out),
    ),
}


def _gate_and_up(x: Tensor, clamp: float | None, offset: float) -> tuple[Tensor, Tensor]:
    gate, up = x.chunk(2, dim=-1)
    if clamp is None:
        return gate, up + offset if offset else up
    return gate.clamp(max=clamp), up.clamp(-clamp, clamp).add_(offset)


def activation_forward(x: Tensor, kind: str, gated: bool, clamp: float | None = None, offset: float = 0.0) -> Tensor:
    function, wide = _FUNCTIONS[kind], widen(x)
    if not gated:
        return function.forward(wide, wide.new_empty(x.shape)).to(x.dtype)
    gate, up = _gate_and_up(wide, clamp, offset)
    return function.forward(gate, gate.new_empty(gate.shape)).mul_(up).to(x.dtype)


def activation_backward(
    grad: Tensor, x: Tensor, kind: str, gated: bool, clamp: float | None = None, offset: float = 0.0
) -> Tensor:
    function, wide, grad = _FUNCTIONS[kind], widen(x), widen(grad)
    grad_x = wide.new_empty(x.shape)
    if gated:
        gate, up = _gate_and_up(wide, clamp, offset)
        grad_gate, grad_up = grad_x.chunk(2, dim=-1)
        function.backward(torch.mul(grad, up, out=grad_gate), gate, grad_gate)
        function.forward(gate, grad_up).mul_(grad)
        if clamp is not None:
            raw_gate, raw_up = wide.chunk(2, dim=-1)
            # In place, the comparisons stay in floating point, which a CPU multiplies much faster than it masks.
            grad_gate.mul_(gate.eq_(raw_gate))
            grad_up.mul_(torch.abs(raw_up, out=up).le_(clamp))
    else:
        function.backward(grad, wide, grad_x)
    return grad_x.to(x.dtype)
