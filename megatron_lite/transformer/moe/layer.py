"""The MoE sublayer: route, dispatch, experts, combine."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from megatron_lite import kernels
from megatron_lite.architecture.kinds.moe import MoESpec
from megatron_lite.architecture.mup import hidden_std
from megatron_lite.architecture.registry import FEED_FORWARD
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule
from megatron_lite.tensor_parallel.matmul import Recompute, parallel_matmul
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.frame import Frame
from megatron_lite.transformer.mlp import MLP
from megatron_lite.transformer.moe.dispatch import Dispatch
from megatron_lite.transformer.moe.experts import Experts, takes_postponed_gradient
from megatron_lite.transformer.moe.postponed import postpone_gradient
from megatron_lite.transformer.moe.router import Router
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.sublayer import Slot, Sublayer, register_feed_forward


class _SharedExpertGate(ShardedModule):
    """`[s, b, h] -> [s, b, 1]`: each token's weight of the shared expert."""

    def __init__(self, config: TransformerConfig, scope: Scope, *, partial: bool) -> None:
        super().__init__(config, scope)
        init = init_rule(config.init_method, hidden_std(config))
        weight = Part(scope.qualify("weight"), (1, config.hidden_size), init)
        self.weight = self.add_parameter("weight", ParamSpec((weight,), partial=partial))

    def forward(self, x: Tensor) -> Tensor:
        return parallel_matmul(x, self.use("weight")).sigmoid()


@register_feed_forward("moe")
class MoELayer(Sublayer):
    """Takes the MLP's place: `[s, b, h] -> ([s, b, h], bias)`. No token is dropped.

    Every token is routed by exactly one rank. So without SP the sequence is split over TP on entry and
    gathered on exit. Between them: all-to-all over ETP x EP, the experts, and all-to-all back.

    Shared experts run behind the way back, in both passes. In backward, the way there runs behind the gradient of the
    experts' first weight.
    """

    role = FEED_FORWARD
    spec_class = MoESpec
    recompute_name = "moe"

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int = 1,
        scope: Scope | None = None,
        *,
        spec: MoESpec | None = None,
    ) -> None:
        super().__init__(config, scope or Scope.default(config))
        self.spec = spec = spec or MoESpec.of(config, layer_number - 1, "moe")
        child = self.scope.child
        self.router = Router(config, layer_number, child("router"), spec=spec.router)
        self.experts = Experts(config, child("experts"), spec=spec.expert)
        self.shared_experts = None
        if spec.shared:
            self.shared_experts = MLP(config, spec.shared.width, child("shared_experts"), spec=spec.shared)
        self.shared_expert_gate = None
        if spec.shared_gate:
            gate_scope = child("shared_expert_gate")
            self.shared_expert_gate = _SharedExpertGate(config, gate_scope, partial=self.sequence_parallel)
        self.recompute_shared = config.recomputes("shared_experts")

    @classmethod
    def build(cls, spec: MoESpec, slot: Slot) -> Self:
        return cls(slot.config, slot.layer_number, slot.scope, spec=spec)

    def forward(
        self, x: Tensor, frame: Frame | None = None, recompute: Recompute | None = None
    ) -> tuple[Tensor, Tensor | None]:
        frame = frame or self.frame_for(x)
        context = self.scope.context
        mine = x if self.sequence_parallel else autograd.scatter_to(x, context.group("tp"))
        weights, experts = self.router(mine, frame)
        route = Dispatch(mine.flatten(0, 1), experts.flatten(0, 1), self.router.num_experts, context)
        route.send_back(self._run_experts(route))
        shared = None
        bias = None
        if self.shared_experts is not None:
            with route.travelling():
                shared, bias = maybe_recompute(self.recompute_shared, self._run_shared, x, recompute)
        output = route.combine(weights.flatten(0, 1)).view_as(mine)
        if not self.sequence_parallel:
            output = autograd.gather_from(output, context.group("tp"))
        return output if shared is None else output + shared, bias

    def _run_experts(self, route: Dispatch) -> Tensor:
        if not (route.crosses_ranks and takes_postponed_gradient(self.experts)):
            return self.experts(route.arrived(), route.groups)
        postponed = postpone_gradient(self.experts.linear_fc1.weight)
        return self.experts(route.arrived(), route.groups, postponed=postponed)

    def _run_shared(self, x: Tensor, recompute: Recompute | None) -> tuple[Tensor, Tensor | None]:
        assert self.shared_experts is not None
        output, bias = self.shared_experts(x, recompute)
        if self.shared_expert_gate is None:
            return output, bias
        return kernels.bias_dropout_add(output, bias, None, None) * self.shared_expert_gate(x), None
