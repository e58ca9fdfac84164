"""How kernels tell a meter what a GPU would run, while a layer is measured on the meta device.

torch's own operators need no help. These do: on a GPU each is one fused kernel, and elsewhere it is many operators.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor


class Meter(Protocol):
    @property
    def backend(self) -> Any:
        """Has the functions of `torch_backend`, and counts each call as one kernel."""

    def add_product(self, target: Tensor, left: Tensor, right: Tensor) -> None:
        """Count `target += left @ right`, where `target` may be wider than the operands."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, pattern: Any, **options: Any) -> Tensor:
        """Stands in for `kernels.attention.attention`."""


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def meter_for(tensor: Tensor) -> Meter | None:
    """This thread's meter, if `tensor` is being measured."""
    return _current.get() if tensor.is_meta else None


@contextmanager
def metered_by(meter: Meter) -> Iterator[None]:
    token = _current.set(meter)
    try:
        yield
    finally:
        _current.reset(token)
