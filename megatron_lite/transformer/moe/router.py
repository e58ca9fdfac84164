"""Chooses each token's experts, and keeps their loads even."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from megatron_lite import rng
from megatron_lite.architecture.kinds.moe import RouterSpec
from megatron_lite.architecture.mup import hidden_std
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.routing import GroupLimit, RouterLosses, Scoring, choose_experts, weigh_experts
from megatron_lite.kernels.sorting import count_by_sample
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.frame import Frame, RouterReport
from megatron_lite.transformer.moe.logits import router_logits
from megatron_lite.transformer.moe.padding import Padding


class Router(ShardedModule):
    """`[s/tp, b, h] -> (weights, experts)`, each `[s/tp, b, k]`.

    The balancing loss of n tokens is `E / (k n^2) x sum over experts of (tokens sent) x (summed score)`.
    Only the scores have a gradient, so each rank takes its own tokens' scores with the counts of all:
    one small all-reduce over TP x CP, and the ranks' losses sum to the whole. Padding counts in nothing.
    `global_aux_loss` needs no all-reduce here: the frame brings a forecast of the whole step's counts.
    """

    expert_bias: Tensor | None

    def __init__(
        self, config: TransformerConfig, layer_number: int, scope: Scope, *, spec: RouterSpec | None = None
    ) -> None:
        super().__init__(config, scope)
        self.spec = spec = spec or RouterSpec.of(config)
        self.layer_number = layer_number
        self.topk = spec.topk
        self.num_experts = experts = spec.experts
        self.sigmoid = spec.sigmoid
        self.pre_softmax = spec.pre_softmax
        self.scaling_factor = spec.scale
        self.group_limit = _group_limit(spec)
        self.bias_rate = config.moe_router_bias_update_rate
        self.balancing = config.moe_router_load_balancing_type
        self.balancing_weight = config.moe_aux_loss_coeff if self.balancing != "none" else 0.0
        self.z_weight = config.moe_z_loss_coeff or 0.0
        self.routes_at_random = config.moe_router_force_load_balancing
        self.sequence_group = scope.context.group("tp", "cp")

        init = init_rule(config.init_method, hidden_std(config))
        weight = Part(scope.qualify("weight"), (experts, config.hidden_size), init)
        self.weight = self.add_parameter("weight", ParamSpec((weight,), partial=scope.context.layout.tp > 1))
        self.bias: nn.Parameter | None = None
        if spec.trained_bias:
            offsets = Part(scope.qualify("bias"), (experts,))
            self.bias = self.add_parameter("bias", ParamSpec((offsets,), partial=scope.context.layout.tp > 1))
        self.adapter: nn.Module | None = None
        if spec.balancing_bias:
            bias = ParamSpec((Part(scope.qualify("expert_bias"), (experts,)),))
            self.add_buffer("expert_bias", bias, torch.promote_types(self.weight.dtype, torch.float32))
        else:
            self.expert_bias = None

    def forward(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        logits = router_logits(x, self.use("weight") if self.adapter is None else self.adapter(self.weight))
        if self.bias is not None:
            logits = logits + self.use("bias")
        if self.routes_at_random and self.training:
            logits = self._random_logits(logits, frame)
        experts = choose_experts(logits, self.expert_bias, self.topk, sigmoid=self.sigmoid, limit=self.group_limit)
        if self.config.moe_enable_routing_replay:
            experts = self._replay_and_record(experts, frame)
        scoring = Scoring(sigmoid=self.sigmoid, pre_softmax=self.pre_softmax, scale=self.scaling_factor or 1.0)
        if not self.training:
            weights, _ = weigh_experts(logits, experts, scoring, None)
            return weights, experts

        padding = self._padding(frame, logits.dtype)
        if padding is None:
            counts = count_by_sample(experts, self.num_experts, like=logits)
        else:
            counts = padding.count_by_sample(experts, self.num_experts)
        load = counts.sum(0)
        weights, values = weigh_experts(logits, experts, scoring, self._losses(counts, frame, padding))
        assert values is not None
        frame.routing[self.layer_number - 1] = RouterReport(load, *values.unbind())
        return weights, experts

    def _random_logits(self, logits: Tensor, frame: Frame) -> Tensor:
        """Normal values that follow each token's place in the step. Their gradient goes to `logits` unchanged."""
        key = rng.derive_key(frame.key, self.scope.qualify("random_logits"))
        rows = frame.shard(frame.rows, sequence_parallel=True)
        drawn = rng.normal(key, rows, torch.arange(self.num_experts, device=logits.device))
        return drawn.to(logits.dtype) + (logits - logits.detach())

    def _replay_and_record(self, experts: Tensor, frame: Frame) -> Tensor:
        """Only the choice is replayed. Its weights come from today's logits, so the router still learns."""
        layer = self.layer_number - 1
        if layer in frame.replayed_experts:
            replayed = frame.shard(frame.replayed_experts[layer], sequence_parallel=True)
            experts = torch.where(replayed < 0, experts, replayed.to(experts.dtype)).contiguous()
        if frame.recorded_experts is not None:
            frame.recorded_experts[layer] = experts
        return experts

    def _padding(self, frame: Frame, dtype: torch.dtype) -> Padding | None:
        lengths = frame.lengths
        if lengths is None:
            return None
        pooled = self.balancing == "aux_loss" and self.balancing_weight > 0
        return frame.once((Padding, pooled), lambda: Padding.of(frame, lengths, dtype, pooled=pooled))

    def _losses(self, counts: Tensor, frame: Frame, padding: Padding | None) -> RouterLosses:
        """`counts` is `[b, E]`, of this rank's tokens. It may be overwritten."""
        step_tokens = frame.seq_length * frame.step_samples
        balancing_factor = self.num_experts / (self.topk * frame.seq_length * step_tokens)
        if self.balancing_weight and self.balancing == "global_aux_loss":
            counts = self._global_costs(counts, frame, padding)
            balancing_factor = 1.0
        elif self.balancing_weight:
            if padding is not None:
                counts = counts * padding.gains.unsqueeze(1)
            if self.balancing == "aux_loss":  # As if each sample had the micro-batch's mean counts.
                counts = counts.sum(0, keepdim=True)
                balancing_factor /= frame.batch_size
            self.sequence_group.all_reduce(counts)
        return RouterLosses(
            counts=counts,
            balancing_factor=balancing_factor,
            balancing_weight=self.balancing_weight,
            z_factor=1 / step_tokens,
            z_weight=self.z_weight,
            loss_scale=frame.loss_scale,
            token_weights=None if padding is None else padding.token_weights,
        )

    def _global_costs(self, counts: Tensor, frame: Frame, padding: Padding | None) -> Tensor:
        """`[b or 1, E]`, to stand in the place of `counts`."""
        if frame.balancing_costs is None:
            if counts.is_meta:  # The layer is only being measured.
                return counts[:1]
            raise ConfigError(
                "global_aux_loss needs the loads of whole steps, which only an Engine keeps. In a training loop of "
                "your own, set moe_router_load_balancing_type to 'aux_loss' or 'seq_aux_loss'."
            )
        costs = frame.balancing_costs[self.layer_number - 1]
        if padding is None:
            return costs
        # Every real token of the global batch weighs the same, so this undoes the gains in the tokens' weights.
        return costs / padding.gains.clamp(min=1).unsqueeze(1)

    def update_bias(self, load: Tensor) -> None:
        """Favour the experts that got less than their share of a step's tokens (arXiv 2408.15664)."""
        if self.expert_bias is not None and self.weight.requires_grad:  # It is frozen with the weight.
            self.expert_bias += self.bias_rate * (load.sum() - load * self.num_experts).sign()


def _group_limit(spec: RouterSpec) -> GroupLimit | None:
    limit = spec.group_limit
    if limit is None:
        return None
    # As in Megatron-LM: where the softmax follows the choice, there are no scores yet to add up.
    by_logit = not (spec.sigmoid or spec.pre_softmax)
    return GroupLimit(groups=limit.groups, kept=limit.kept, scored_by=limit.scored_by, by_logit=by_logit)
