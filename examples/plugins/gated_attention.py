"""Attention whose heads each pass a sigmoid gate of the layer's input (arXiv 2505.06708).

megatron-lite train --plugin examples/plugins/gated_attention.py --mixer gated_attention --gate-bias 2 ...
"""

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.plugin import Attention, AttentionSpec, option, register_mixer


@dataclass(frozen=True, kw_only=True)
class GatedAttentionSpec(AttentionSpec):
    gate_bias: float = option(0.0, "Added to each gate. A large value starts the gates open.")


@register_mixer("gated_attention", GatedAttentionSpec)
class GatedAttention(Attention):
    spec: GatedAttentionSpec

    def setup(self) -> None:
        spec = self.spec
        # Like the heads, a column layer's outputs are split over the tensor-parallel ranks.
        self.gate = self.add_column("gate", spec.hidden_size, spec.heads * spec.head_size)

    def after_attention(self, x: Tensor, heads: Tensor) -> Tensor:
        return heads * (self.gate(x) + self.spec.gate_bias).sigmoid()
