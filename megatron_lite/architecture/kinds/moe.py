"""The feed-forward `moe`: a router, its experts, and perhaps an MLP that every token passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.kinds.mlp import MLPSpec, mlp_spec
from megatron_lite.architecture.registry import FEED_FORWARD, Kind, register
from megatron_lite.architecture.requirements import TP_FLAG, require, require_divides
from megatron_lite.architecture.sublayer import LinearFlops, SmoothingSite, SublayerSpec
from megatron_lite.layout import Layout


@dataclass(frozen=True, kw_only=True)
class GroupLimitSpec:
    """The experts form `groups` equal runs, and a token chooses within the `kept` best (arXiv 2412.19437).

    A group's score is the sum of its `scored_by` best experts'.
    """

    groups: int
    kept: int
    scored_by: int

    @classmethod
    def of(cls, model: TransformerConfig) -> GroupLimitSpec | None:
        """None if every expert is open to every token."""
        groups = model.moe_router_num_groups
        kept = model.moe_router_group_topk
        if not groups or not kept or groups == kept:
            return None
        return cls(
            groups=groups, kept=kept, scored_by=model.moe_router_group_score_topk or model.moe_router_topk // kept
        )

    def check(self, experts: int, topk: int) -> None:
        require_divides("--moe-router-num-groups", self.groups, "--num-experts", experts)
        size = experts // self.groups
        require(
            self.kept <= self.groups,
            f"--moe-router-group-topk {self.kept} exceeds --moe-router-num-groups {self.groups}. Lower it.",
        )
        require(
            topk <= self.kept * size,
            f"--moe-router-topk {topk} exceeds the {self.kept * size} experts in --moe-router-group-topk {self.kept} "
            "groups. Lower it, or keep more groups.",
        )
        require(
            1 <= self.scored_by <= size,
            f"A group of {size} experts cannot be scored by its best {self.scored_by}. Give "
            f"--moe-router-group-score-topk, from 1 to {size}; its default is --moe-router-topk / "
            "--moe-router-group-topk.",
        )


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """How a token's `topk` of the `experts` are chosen and weighed.

    Attributes:
        sigmoid: Scores are sigmoids, not a softmax.
        pre_softmax: The softmax is over all experts, not over the chosen ones.
        scale: Multiplies the weights.
        trained_bias: The logits have an ordinary bias, which shifts both the choice and the weights.
        balancing_bias: A bias, which follows the loads and has no gradient, shifts the choice.
    """

    experts: int
    topk: int
    sigmoid: bool
    pre_softmax: bool
    scale: float
    trained_bias: bool
    balancing_bias: bool
    group_limit: GroupLimitSpec | None

    @classmethod
    def of(cls, model: TransformerConfig) -> RouterSpec:
        sigmoid = model.moe_router_score_function == "sigmoid"
        return cls(
            experts=model.num_moe_experts or 0,
            topk=model.moe_router_topk,
            sigmoid=sigmoid,
            pre_softmax=model.moe_router_pre_softmax and not sigmoid,
            scale=model.moe_router_topk_scaling_factor or 1.0,
            trained_bias=bool(model.add_router_bias),
            balancing_bias=bool(model.moe_router_enable_expert_bias),
            group_limit=GroupLimitSpec.of(model),
        )

    def check(self) -> None:
        require(self.experts, "--feed-forward names a layer with experts, so give --num-experts.")
        require(
            self.topk <= self.experts,
            f"--moe-router-topk {self.topk} exceeds --num-experts {self.experts}. Lower it.",
        )
        require(
            self.topk > 1 or self.pre_softmax or self.sigmoid,
            "With --moe-router-topk 1, a softmax over the one chosen expert is always 1, so the router would "
            "never learn. Add --moe-router-pre-softmax.",
        )
        if self.group_limit:
            self.group_limit.check(self.experts, self.topk)


@dataclass(frozen=True, kw_only=True)
class MoESpec(SublayerSpec):
    """With `shared_gate`, each token weighs the `shared` MLP by a sigmoid of its own."""

    router: RouterSpec
    expert: MLPSpec
    shared: MLPSpec | None
    shared_gate: bool

    has_experts = True

    @classmethod
    def derive(cls, model: TransformerConfig, layer: int) -> dict[str, Any]:
        shared_width = model.moe_shared_expert_intermediate_size
        return {
            "router": RouterSpec.of(model),
            "expert": mlp_spec(model, model.moe_ffn_hidden_size),
            "shared": mlp_spec(model, shared_width) if shared_width else None,
            "shared_gate": bool(model.moe_shared_expert_gate),
        }

    @classmethod
    def is_selected(cls, model: TransformerConfig, layer: int) -> bool:
        return model.is_moe_layer(layer)

    def check(self, layout: Layout) -> None:
        self.router.check()
        require_divides("--expert-model-parallel-size", layout.ep, "--num-experts", self.router.experts)
        require_divides("--expert-tensor-parallel-size", layout.etp, "--moe-ffn-hidden-size", self.expert.width)
        if self.shared:
            require_divides(TP_FLAG, layout.tp, "--moe-shared-expert-intermediate-size", self.shared.width)

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        widths = {"--moe-ffn-hidden-size": self.expert.width // layout.etp}
        if self.shared:
            widths["--moe-shared-expert-intermediate-size"] = self.shared.width // layout.tp
        return widths

    @classmethod
    def small_settings(cls, model: TransformerConfig, layout: Layout) -> dict[str, Any]:
        settings = {"moe_ffn_hidden_size": 16 * layout.etp}
        if model.moe_shared_expert_intermediate_size:
            settings["moe_shared_expert_intermediate_size"] = 16 * layout.tp
        return settings

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        total = linear("router", self.hidden_size, self.router.experts)
        total += self.router.topk * self.expert.flops(seq_length, linear)
        if self.shared:
            total += self.shared.flops(seq_length, linear)
        if self.shared_gate:
            total += linear("shared_expert_gate", self.hidden_size, 1)
        return total

    def smoothing_sites(self) -> list[SmoothingSite] | None:
        mlps = {f"experts.{expert}": self.expert for expert in range(self.router.experts)}
        if self.shared:
            mlps["shared_experts"] = self.shared
        found = []
        for name, mlp in mlps.items():
            if (sites := mlp.smoothing_sites()) is None:
                return None
            for site in sites:
                source = site.source and f"{name}.{site.source}"
                found.append(site._replace(reader=f"{name}.{site.reader}", source=source))
        return found


register(Kind(role=FEED_FORWARD, name="moe", spec=MoESpec, built_in=True))
