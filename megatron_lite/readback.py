"""The one place where the host reads values from the device.

On a GPU every read waits for all the work that is queued before it, so each one is named here. A test can then list
a step's reads, or answer them itself on a device that computes no values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Interceptor(Protocol):
    def __call__(self, what: str, values: Any, /, **facts: Any) -> Any:
        """The values that the reader should get. `what` and `facts` are as the reader gave them."""


# Shared by all threads: on a GPU, recompute may read from autograd's thread.
_interceptor: Interceptor | None = None


def read(tensor: Tensor, what: str, **facts: Any) -> Any:
    """`tensor.tolist()`: a number, or nested lists.

    Args:
        what: Names this read, such as "expert counts".
        facts: What the reader knows of the values beforehand, for an interceptor to make plausible ones.
    """
    return _intercept(what, tensor.tolist(), facts)


def read_array(tensor: Tensor, what: str, **facts: Any) -> np.ndarray:
    """As `read`, for more values than lists should hold."""
    return _intercept(what, tensor.cpu().numpy(), facts)


def _intercept(what: str, values: Any, facts: dict[str, Any]) -> Any:
    return values if _interceptor is None else _interceptor(what, values, **facts)


def start_read(tensor: Tensor, what: str, **facts: Any) -> Callable[[], Any]:
    """Begin the transfer now, and return the function that finishes the `read`.

    That function waits for the work queued so far, and not for any that is queued in between.
    """
    if not tensor.is_cuda:
        return lambda: read(tensor, what, **facts)
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def finish() -> Any:
        copied.synchronize()
        return read(copy, what, **facts)

    return finish


@contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Pass the values of every read in this process through `interceptor`. The read itself still happens."""
    global _interceptor
    previous = _interceptor
    _interceptor = interceptor
    try:
        yield
    finally:
        _interceptor = previous
