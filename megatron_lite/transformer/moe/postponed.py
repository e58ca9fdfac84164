"""Moves a weight's gradient to a later point of backward, where it can run behind an exchange of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PostponedGradient(NamedTuple):
    """For one use of a weight. Its function takes `link` as an input, and in backward appends to `work`.

    Attributes:
        link: An empty tensor, by which backward reaches the point where `postpone_gradient` was called.
        work: Holds at most one function, which returns what autograd should get for the weight.
    """

    link: Tensor
    work: list[Callable[[], Tensor | None]]


class _RunPostponed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, work: list[Callable[[], Tensor | None]]) -> Tensor:
        ctx.work = work
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        return ctx.work.pop()(), None


def postpone_gradient(weight: Tensor) -> PostponedGradient | None:
    """Autograd runs its nodes from the newest to the oldest, so the gradient follows all that is computed from here on.

    The weight is an input here too, so autograd reports its gradient as complete only afterwards.
    """
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return None
    work: list[Callable[[], Tensor | None]] = []
    return PostponedGradient(_RunPostponed.apply(weight, work), work)
