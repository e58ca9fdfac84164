"""The MoE sublayer: route, dispatch, experts, combine."""

from __future__ import annotations

from torch import Tensor

from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.tensor_parallel import Scope
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.frame import Frame, FramedModule
from megatron_lite.transformer.mlp import MLP
from megatron_lite.transformer.moe.dispatch import Dispatch
from megatron_lite.transformer.moe.experts import Experts
from megatron_lite.transformer.moe.router import Router
from megatron_lite.transformer.recompute import maybe_recompute


class MoELayer(FramedModule):
    """Takes the MLP's place: `[s, b, h] -> ([s, b, h], bias)`. No token is dropped.

    Every token is routed by exactly one rank. So without SP the sequence is split over TP on entry and
    gathered on exit. Between them: all-to-all over ETP x EP, the experts, and all-to-all back.
    """

    def __init__(self, config: TransformerConfig, layer_number: int = 1, scope: Scope | None = None) -> None:
        super().__init__(config, scope or Scope.default(config))
        self.router = Router(config, layer_number, self.scope.child("router"))
        self.experts = Experts(config, self.scope.child("experts"))
        width = config.moe_shared_expert_intermediate_size
        self.shared_experts = MLP(config, width, self.scope.child("shared_experts")) if width else None
        self.recompute_shared = config.recomputes("shared_experts")

    def forward(
        self, x: Tensor, frame: Frame | None = None, recompute: Recompute | None = None
    ) -> tuple[Tensor, Tensor | None]:
        frame, context = frame or self.frame_for(x), self.scope.context
        mine = x if self.sequence_parallel else autograd.scatter_to(x, context.group("tp"))
        weights, experts = self.router(mine, frame)
        route = Dispatch(mine.flatten(0, 1), experts.flatten(0, 1), self.router.num_experts, context)
        shared = bias = None
        if self.shared_experts is not None:  # They run while the tokens travel.
            shared, bias = maybe_recompute(self.recompute_shared, self.shared_experts, x, recompute)
        output = route.collect(self.experts(route.arrived(), route.groups), weights.flatten(0, 1)).view_as(mine)
        if not self.sequence_parallel:
            output = autograd.gather_from(output, context.group("tp"))
        return output if shared is None else output + shared, bias
