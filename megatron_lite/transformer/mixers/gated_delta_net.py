"""The gated delta net of Qwen3-Next and Qwen3.5, split by key heads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.architecture.kinds.gated_delta_net import GatedDeltaNetSpec
from megatron_lite.architecture.registry import MIXER
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.delta_rule.gated_norm import gated_norm
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.tensor_parallel import ColumnParallelLinear
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.frame import Frame
from megatron_lite.transformer.mixers.delta_recurrence import Past, Recurrence
from megatron_lite.transformer.offload import call_again
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.sublayer import Slot, Sublayer, output_projection, register_mixer


@register_mixer("gated_delta_net")
class GatedDeltaNet(Sublayer):
    """`[s, b, h] -> column-parallel [Q|K|V|gate|beta|decay] -> convolution, delta rule -> gated norm -> row-parallel`.

    A TP rank has some key heads and their value heads. It has no biases, no dropout and no position encoding.
    """

    role = MIXER
    spec_class = GatedDeltaNetSpec

    def __init__(self, spec: GatedDeltaNetSpec, slot: Slot) -> None:
        config = slot.config
        scope = slot.scope
        super().__init__(config, scope)
        if not slot.causal:
            raise ConfigError("A gated delta net sees only earlier tokens. Pass self_attn_mask_type='causal'.")
        self.spec = spec
        tp = scope.context.layout.tp
        self._key_heads = spec.linear_num_key_heads // tp
        self._convolved_widths = tuple(width // tp for width in spec.convolved_parts.values())
        self._projected_widths = [
            sum(self._convolved_widths),
            spec.value_width // tp,
            2 * spec.linear_num_value_heads // tp,
        ]
        self.recompute_all = config.recomputes("gdn")
        self.recompute_core = config.recomputes("core_attn") and not self.recompute_all
        self.recompute_norm = config.recomputes("gdn_norm_out") and not self.recompute_all

        self.linear_in = ColumnParallelLinear(
            spec.hidden_size,
            sum(spec.input_parts.values()),
            config=config,
            bias=False,
            parts=spec.input_parts,
            scope=scope.child("linear_in"),
        )
        taps = spec.linear_conv_kernel_dim
        like_torch = Init(std=(3 * taps) ** -0.5)  # The variance that `nn.Conv1d` starts with.
        filters = tuple(
            Part(scope.qualify("conv1d", part, "weight"), (width, taps), like_torch)
            for part, width in spec.convolved_parts.items()
        )
        self.conv1d = self.add_parameter("conv1d", ParamSpec(filters, split_dim=0))
        self.A_log = self._one_for_each_value_head("A_log", Init(method=_log_of_uniform_rates))
        self.dt_bias = self._one_for_each_value_head("dt_bias", Init(mean=1.0))
        # All heads share this scale, so each TP rank finds only a part of its gradient, with or without SP.
        scale = Part(scope.qualify("out_norm", "weight"), (spec.linear_value_head_dim,), Init(mean=1.0))
        self.out_norm = self.add_parameter("out_norm", ParamSpec((scale,), partial=tp > 1))
        self.linear_out = output_projection(config, spec.value_width, scope.child("linear_out"), bias=False)

    @classmethod
    def build(cls, spec: GatedDeltaNetSpec, slot: Slot) -> Self:
        return cls(spec, slot)

    def _one_for_each_value_head(self, name: str, init: Init) -> nn.Parameter:
        part = Part(self.scope.qualify(name), (self.spec.linear_num_value_heads,), init)
        return self.add_parameter(name, ParamSpec((part,), split_dim=0))

    def lora_targets(self) -> Iterator[tuple[str, nn.Module]]:
        yield "linear_qkv", self.linear_in
        yield "linear_proj", self.linear_out

    def forward(self, x: Tensor, frame: Frame, recompute: Recompute | None = None) -> tuple[Tensor, Tensor | None]:
        if frame.mask is not None:
            raise ConfigError(
                "A gated delta net cannot honour an explicit attention mask. Leave it out: padding at the end of a "
                "sample needs none, and packed documents are told by their boundaries."
            )
        return maybe_recompute(self.recompute_all, self._compute, x, frame, recompute)

    def _compute(self, x: Tensor, frame: Frame, recompute: Recompute | None) -> tuple[Tensor, Tensor | None]:
        projected, _ = self.linear_in(x, recompute=recompute)
        qkv, gate, rates = projected.split(self._projected_widths, dim=-1)
        heads = maybe_recompute(self.recompute_core, self._mix_tokens, qkv, rates, frame)
        again = call_again(self._norm, heads, gate) if self.recompute_norm else None
        return self.linear_out(self._norm(heads, gate), recompute=again)

    def _mix_tokens(self, qkv: Tensor, rates: Tensor, frame: Frame) -> Tensor:
        recurrence = Recurrence(
            key_heads=self._key_heads,
            widths=self._convolved_widths,
            taps=self.conv1d,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
        )
        if frame.cache is not None:
            # Any further rows are padding, which must not reach the state.
            count = len(frame.cache.positions)
            heads = recurrence.after(frame.cache.state(self.scope.name, Past), qkv[:count], rates[:count])
            return F.pad(heads, (0, 0, 0, 0, 0, 0, 0, len(qkv) - count))
        if frame.context.layout.cp == 1:
            return recurrence.whole(qkv, rates, frame)
        if self.config.linear_cp_mode == "headwise":
            return recurrence.headwise(qkv, rates, frame)
        return recurrence.chunkwise(qkv, rates, frame)

    def _norm(self, heads: Tensor, gate: Tensor) -> Tensor:
        return gated_norm(heads, gate.view(heads.shape), self.use("out_norm"), eps=self.spec.norm.epsilon).flatten(2)


def _log_of_uniform_rates(a_log: Tensor) -> None:
    """Always drawn in fp32: torch's generator gives other numbers in float64."""
    a_log.copy_(torch.empty_like(a_log, dtype=torch.float32).uniform_(0.01, 16).log_())
