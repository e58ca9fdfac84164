"""The base of every update rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from megatron_lite.config import OptimizerConfig


@dataclass(frozen=True, kw_only=True)
class UpdateStep:
    """What one update has in common for a group of weights. Its tensors are scalars, which the host never reads.

    Attributes:
        eps_scale: Multiplies Adam's epsilon.
        taken: The updates before this one, without the skipped ones.
        divisor: Of the gradients: the loss scale, times what clipping asks for. In fp32.
        skip: 1 if nothing may change, else 0. In fp32.
    """

    lr: float
    weight_decay: float
    eps_scale: float
    taken: Tensor
    divisor: Tensor
    skip: Tensor


class UpdateRule:
    """Turns gradients into a direction. The engine then sets `weight -= lr * (direction + weight_decay * weight)`.

        @register_update_rule("signum")
        class Signum(UpdateRule):
            def state_shapes(self, shape):
                return {"average": shape}

            def direction(self, gradient, state, step):
                return state["average"].lerp_(gradient, 0.1).sign()

    The engine shards, saves and loads the state, clips the gradients, and undoes a skipped step.

    Attributes:
        whole_matrices: If false, the rule treats each element alone, and is given flat runs of elements from any
            weights. If true, it is given stacks `[n, rows, columns]` of whole logical matrices, each on one rank of
            the job, and AdamW takes the embedding, the head and whatever is no matrix.
        config: The job's settings, such as `adam_beta1`.
    """

    whole_matrices: ClassVar[bool] = False

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    def state_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The tensors to keep for a weight of this shape, by name. They start at zero, and are at least fp32.

        Every weight has the same names. Only with `whole_matrices` may a shape differ from the weight's.
        """
        return {}

    def direction(self, gradient: Tensor, state: Mapping[str, Tensor], step: Tensor) -> Tensor:
        """Update `state` in place, and return a tensor of the gradient's shape.

        Args:
            gradient: Summed over all ranks, and clipped. It may be overwritten.
            state: As `state_shapes` declared it. With `whole_matrices`, each is stacked as the gradient is.
            step: A scalar that counts the updates from 1. Reading it on the host would stall a GPU.
        """
        raise NotImplementedError

    def update(
        self, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: UpdateStep
    ) -> None:
        """Update flat runs of elements. The built-in rules override this with one fused kernel."""
        for index, gradient in enumerate(gradients):
            own = {name: tensors[index] for name, tensors in state.items()}
            gradient.copy_(guarded_direction(self, gradient, own, step))
        descend(weights, gradients, step)


def guarded_direction(rule: UpdateRule, gradient: Tensor, state: Mapping[str, Tensor], step: UpdateStep) -> Tensor:
    """Clip `gradient` in place, and ask `rule`. It works on a copy of `state`, which a skipped step throws away."""
    trial = {name: tensor.clone() for name, tensor in state.items()}
    direction = rule.direction(gradient.div_(step.divisor), trial, step.taken + 1)
    if not isinstance(direction, Tensor) or direction.shape != gradient.shape:
        raise TypeError(f"{type(rule).__name__}.direction must return a tensor of the gradient's shape.")
    for name, tensor in state.items():
        torch.where(step.skip.bool(), tensor, trial[name], out=tensor)
    return direction


def descend(weights: list[Tensor], directions: list[Tensor], step: UpdateStep) -> None:
    """With no momentum, SGD's weight decay is the decoupled one. Its fused kernel can skip on the device."""
    sgd(
        weights,
        directions,
        [None] * len(weights),
        fused=True,
        found_inf=step.skip,
        lr=step.lr,
        weight_decay=step.weight_decay,
        momentum=0,
        dampening=0,
        nesterov=False,
        maximize=False,
    )
