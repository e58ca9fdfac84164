"""The built-in attention, with two places for a user's own steps."""

from __future__ import annotations

from typing import Any, Self

from torch import Tensor

from megatron_lite.architecture.kinds.attention import AttentionSpec
from megatron_lite.errors import ConfigError
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.custom.weights import CustomSublayer
from megatron_lite.transformer.mixers.attention import AttentionInputs, SelfAttention
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.sublayer import Slot


class Attention(CustomSublayer, SelfAttention):
    """Extend this to change attention and keep its fused kernels, windows, RoPE, packing, CP and generation cache.

    Override `setup`, and `before_attention` or `after_attention`. Both must treat each token on its own, since under
    CP a rank has only some. In both, x is the sublayer's input, `[s, b, h]`, and the heads are this TP rank's.
    """

    spec: AttentionSpec
    is_one_graph = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls) or "__init__" in vars(cls):
            raise ConfigError(
                f"{cls.__name__} must leave __init__ and forward alone. Make its weights in setup(), and override "
                "before_attention or after_attention; or extend Mixer, whose forward is all yours."
            )

    @classmethod
    def build(cls, spec: AttentionSpec, slot: Slot) -> Self:
        mask_type = "causal" if slot.causal else "padding"
        return cls(slot.config, mask_type, slot.scope, spec=spec, layer_number=slot.layer_number)._finish_building(slot)

    def before_attention(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Change the queries, keys and values, after their norm and RoPE. Each is `[s, b, heads, head_size]`."""
        return q, k, v

    def after_attention(self, x: Tensor, heads: Tensor) -> Tensor:
        """Change the heads' results, `[s, b, heads x head_size]`, before the output projection."""
        return heads

    def forward(
        self, x: Tensor, inputs: AttentionInputs, recompute: Recompute | None = None
    ) -> tuple[Tensor, Tensor | None]:
        rotary, dropout, frame = inputs
        qkv, gate = self._project(x, recompute)
        q, k, v = self._split_heads(qkv, rotary)
        x = self._enter(x)
        q, k, v = self.before_attention(x, q, k, v)
        heads = maybe_recompute(self.recompute_core, self.core_attention, q, k, v, frame, dropout)
        return self.linear_proj(self.after_attention(x, self._gated(heads, gate)))
