"""Collectives that autograd can differentiate. Each one's backward is its transpose.

| Function         | Forward          | Backward         |
|------------------|------------------|------------------|
| `copy_to`        | identity         | all-reduce       |
| `reduce_from`    | all-reduce       | identity         |
| `count_once`     | identity         | zero, but rank 0 |
| `scatter_to`     | keep own slice   | all-gather       |
| `gather_from`    | all-gather       | keep own slice   |
| `gather_shared`  | all-gather       | reduce-scatter   |
| `reduce_scatter` | reduce-scatter   | all-gather       |
| `all_to_all`     | all-to-all       | all-to-all, back |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.comm.group import Group, Work

_Transform = Callable[[Tensor], Tensor]


def start_gather(x: Tensor, group: Group, *, async_op: bool = True) -> tuple[Tensor, Work]:
    """Begin to all-gather along dimension 0, outside autograd."""
    ranks = group.size()
    if ranks == 1:
        return x, Work()
    length, *rest = x.shape
    whole = x.new_empty((length * ranks, *rest))
    return whole, group.all_gather(whole, x.contiguous(), async_op=async_op)


def start_reduce_scatter(x: Tensor, group: Group, *, async_op: bool = True) -> tuple[Tensor, Work]:
    """Begin to reduce-scatter along dimension 0, outside autograd."""
    if group.size() == 1:
        return x, Work()
    length, *rest = x.shape
    shard = x.new_empty((_shard_length(length, group), *rest))
    return shard, group.reduce_scatter(shard, x.contiguous(), async_op=async_op)


def gathered(x: Tensor, group: Group) -> Tensor:
    """All-gather along dimension 0, outside autograd, when nothing can run meanwhile."""
    return start_gather(x, group, async_op=False)[0]


def scattered_sum(x: Tensor, group: Group) -> Tensor:
    """Reduce-scatter along dimension 0, outside autograd, when nothing can run meanwhile."""
    return start_reduce_scatter(x, group, async_op=False)[0]


def finish(result: Tensor, work: Work) -> Tensor:
    work.wait()
    return result


def _shard_length(length: int, group: Group) -> int:
    if length % group.size():
        raise ValueError(f"{group.size()} ranks cannot split a dimension of length {length} evenly.")
    return length // group.size()


def _gather(x: Tensor, group: Group, dim: int) -> Tensor:
    return gathered(x.movedim(dim, 0), group).movedim(0, dim).contiguous()


def _slice(x: Tensor, group: Group, dim: int) -> Tensor:
    length = _shard_length(x.shape[dim], group)
    return x.narrow(dim, group.rank() * length, length).clone(memory_format=torch.contiguous_format)


def _all_reduce(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    group.all_reduce(total)
    return total


def _identity(x: Tensor) -> Tensor:
    return x.view_as(x)


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Transform, backward: _Transform) -> Tensor:
        ctx.transpose = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


def _apply(x: Tensor, group: Group, forward: _Transform, backward: _Transform) -> Tensor:
    return x if group.size() == 1 else _Linear.apply(x, forward, backward)


def copy_to(x: Tensor, group: Group) -> Tensor:
    return _apply(x, group, _identity, partial(_all_reduce, group=group))


def reduce_from(x: Tensor, group: Group) -> Tensor:
    return _apply(x, group, partial(_all_reduce, group=group), _identity)


def count_once(x: Tensor, group: Group) -> Tensor:
    """For a tensor that all ranks hold and use alike: the ranks' gradients then sum to the one that each got."""
    return _apply(x, group, _identity, torch.zeros_like if group.rank() else _identity)


def scatter_to(x: Tensor, group: Group, dim: int = 0) -> Tensor:
    return _apply(x, group, partial(_slice, group=group, dim=dim), partial(_gather, group=group, dim=dim))


def gather_from(x: Tensor, group: Group, dim: int = 0) -> Tensor:
    """For a result that every rank goes on to use in the same way."""
    return _apply(x, group, partial(_gather, group=group, dim=dim), partial(_slice, group=group, dim=dim))


def gather_shared(x: Tensor, group: Group) -> Tensor:
    """For a result that each rank uses in its own way, so that the gradients must be summed."""
    return _apply(x, group, partial(_gather, group=group, dim=0), partial(scattered_sum, group=group))


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return _apply(x, group, partial(scattered_sum, group=group), partial(_gather, group=group, dim=0))


class _Exchange:
    """One all-to-all and its transpose, of which at most one is in flight."""

    def __init__(self, group: Group, output_splits: Sequence[int], input_splits: Sequence[int]) -> None:
        self._group = group
        self._splits = (output_splits, input_splits)
        self._pending: list[tuple[Tensor, Work, Tensor]] = []

    def start(self, x: Tensor, *, back: bool) -> Tensor:
        received, sent = self._splits[::-1] if back else self._splits
        x, output = x.contiguous(), x.new_empty(sum(received), *x.shape[1:])
        self._pending.append((output, self._group.all_to_all(output, x, received, sent, async_op=True), x))
        return x.new_empty(0)

    def finish(self) -> Tensor:
        output, work, _ = self._pending.pop()
        return finish(output, work)


def start_all_to_all(
    x: Tensor, group: Group, output_splits: Sequence[int], input_splits: Sequence[int]
) -> Callable[[], Tensor]:
    """Launch an all-to-all, and return the function that waits for its result.

    An empty tensor joins the two halves in the graph. Autograd runs nodes in reverse order of creation, so
    whatever is computed between them also hides the exchange in backward.
    """
    if group.size() == 1:
        return lambda: x
    exchange = _Exchange(group, output_splits, input_splits)
    token = _Linear.apply(x, partial(exchange.start, back=False), lambda _: exchange.finish())
    return lambda: _Linear.apply(token, lambda _: exchange.finish(), partial(exchange.start, back=True))


def all_to_all(x: Tensor, group: Group, output_splits: Sequence[int], input_splits: Sequence[int]) -> Tensor:
    return start_all_to_all(x, group, output_splits, input_splits)()
