"""From a router's logits to each token's experts and their weights, and the router's two losses.

Choosing and weighing are separate steps, so that the choices may come from anywhere. `logits` is `[s, b, E]`, in at
least fp32, and `experts` is int64 `[s, b, k]`.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.operands import GroupLimit, RouterLosses, Scoring


def choose_experts(
    logits: Tensor, bias: Tensor | None, topk: int, *, sigmoid: bool, limit: GroupLimit | None = None
) -> Tensor:
    """Each token's `topk` experts, best first: by logit, or with a `bias` `[E]`, by score plus bias.

    With a `limit`, they come from the token's best groups.
    They are distinct and in range even if the logits are not finite, as in an fp16 step that will be skipped.
    """
    return backend_for(logits).choose_experts(logits.detach(), bias, topk, sigmoid, limit)


class _Weigh(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.backend = backend_for(logits)
        ctx.settings = (scoring, losses)
        ctx.save_for_backward(logits, experts)
        weights, values = ctx.backend.weigh_forward(logits, experts, scoring, losses)
        if values is not None:
            ctx.mark_non_differentiable(values)
        # Otherwise autograd would fill a tensor of zeros for the values' gradient.
        ctx.set_materialize_grads(False)
        return weights, values

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor, None, None, None]:
        logits, experts = ctx.saved_tensors
        if grad is None:
            grad = logits.new_zeros(experts.shape)
        return ctx.backend.weigh_backward(grad, logits, experts, *ctx.settings), None, None, None


def weigh_experts(
    logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
) -> tuple[Tensor, Tensor | None]:
    """The chosen experts' weights `[s, b, k]`, and given `losses`, their values `[2]`: balancing, then z.

    The values are for reports, and have no gradient. Instead, whenever backward comes through the weights, it
    adds the gradient of the weighted losses.
    """
    return _Weigh.apply(logits, experts, scoring, losses)
