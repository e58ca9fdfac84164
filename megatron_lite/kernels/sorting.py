"""Counts and stable sorts of small integers, such as experts' numbers. Nothing here waits for the device.

Keys are int64, and must lie in `range(bins)`, which is not checked. `like` is the activation that the keys belong
to: its device and dtype choose the back end.
"""

from torch import Tensor

from megatron_lite.kernels.backend import backend_for


def count_by_sample(keys: Tensor, bins: int, *, like: Tensor) -> Tensor:
    """`[s, b, k] -> [b, bins]`: how often each sample has each key."""
    return backend_for(like).count_by_sample(keys, bins)


def sorted_places(keys: Tensor, counts: Tensor, *, like: Tensor) -> Tensor:
    """Where each key lands in a stable sort of them all, in the keys' shape.

    `counts`, a contiguous int64 tensor with one element for each bin, is overwritten with how often each key occurs.
    """
    return backend_for(like).sorted_places(keys, counts)


def regroup(received: Tensor, rows: int, *, like: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """Order by expert the `rows` rows that lie by source, `received[source, expert]` at a time.

    Returns:
        Each row's new place as `[rows, 1]`, or None if one source or one expert leaves every row where it is.
        Each expert's number of rows, in int64.
        Where each expert's rows end, in int32.
    """
    return backend_for(like).regroup(received, rows)
