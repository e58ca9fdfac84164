"""Keeps each weight's FP8 copy for the micro-batches of one step.

The optimizer, gathers and loads write to flat buffers that the parameters only view, so nothing on a parameter tells
that it has changed. A copy therefore lives only inside `steady_weights`, and its memory is free between steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# By the address of a steady weight, since the one that backward unpacks may be another object.
_copies: dict[int, dict[object, Any]] = {}


@contextmanager
def steady_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """The caller promises that, inside, these stay where they are, and that none changes after its first use."""
    addresses = {weight.data_ptr() for weight in weights}
    for address in addresses:
        _copies[address] = {}
    try:
        yield
    finally:
        for address in addresses:
            _copies.pop(address, None)


def quantized(weight: Tensor, expert: int | None, quantize: Callable[[Tensor], Any]) -> Any:
    """`quantize` of the weight, or of one expert's matrix in it. A weight that is not steady gets a fresh copy."""
    copies = _copies.get(weight.data_ptr(), {})
    key = (weight.shape, weight.stride(), expert)
    if key not in copies:
        copies[key] = quantize(weight if expert is None else weight[expert])
    return copies[key]
