"""The mixer `attention`: multi-head or grouped-query self-attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.mup import score_scale
from megatron_lite.architecture.registry import MIXER, Kind, register
from megatron_lite.architecture.requirements import TP_FLAG, require, require_divides
from megatron_lite.architecture.rotary import RotarySpec, rotary_spec
from megatron_lite.architecture.sublayer import LinearFlops, SmoothingSite, SublayerSpec
from megatron_lite.layout import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(SublayerSpec):
    """Sizes are those of the whole model.

    Attributes:
        qk_norm: What one norm of the queries, or of the keys, spans: "head", "all heads", or None for no norm.
        scale: Multiplies the scores.
        softcap: Scores become `softcap x tanh(score / softcap)`.
        softmax_type: "vanilla", or the kind of sink in each head's softmax: "off-by-one" (0) or "learnable".
        window: How many earlier tokens a token sees, or None for all.
        output_gate: The QKV projection also gives a gate for each channel of the heads' results.
    """

    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: str | None
    scale: float
    softcap: float | None
    softmax_type: str
    window: int | None
    rotary: RotarySpec | None
    output_gate: bool = False

    follows_cp_comm_type = True

    @classmethod
    def derive(cls, model: TransformerConfig, layer: int) -> dict[str, Any]:
        require_divides(
            "--num-query-groups", model.num_query_groups, "--num-attention-heads", model.num_attention_heads
        )
        qk_norm = None
        if model.qk_layernorm:
            qk_norm = "all heads" if model.qk_norm_across_heads else "head"
        return {
            "heads": model.num_attention_heads,
            "kv_heads": model.num_query_groups,
            "head_size": model.kv_channels,
            "qkv_bias": bool(model.add_bias_linear or model.add_qkv_bias),
            "output_bias": bool(model.add_bias_linear),
            "qk_norm": qk_norm,
            "scale": model.softmax_scale or score_scale(model, model.kv_channels),
            "softcap": model.attn_logit_softcapping,
            "window": model.window_of(layer),
            "rotary": _rotary_of(model, layer),
            "output_gate": bool(model.attention_output_gate),
        }

    @property
    def input_parts(self) -> dict[str, int]:
        """The widths of what the QKV projection gives."""
        key = self.kv_heads * self.head_size
        parts = {"query": self.heads * self.head_size, "key": key, "value": key}
        if self.output_gate:
            parts["output_gate"] = parts["query"]
        return parts

    def check(self, layout: Layout) -> None:
        tp = layout.tp
        groups = self.kv_heads
        require_divides(TP_FLAG, tp, "--num-attention-heads", self.heads)
        require(
            groups % tp == 0 or (tp % groups == 0 and self.head_size % (tp // groups) == 0),
            f"{TP_FLAG} {tp} cannot share out --num-query-groups {groups} with heads of {self.head_size}. It must "
            f"divide {groups}, or be {groups} times a divisor of {self.head_size}.",
        )

    def local_kv_heads(self, layout: Layout) -> int:
        """With more TP ranks than KV heads, several ranks use the same one."""
        return max(self.kv_heads // layout.tp, 1)

    def cache_elements(self, layout: Layout, tokens: int) -> int:
        kept = tokens if self.window is None else min(tokens, self.window + 1)
        return 2 * kept * self.local_kv_heads(layout) * self.head_size

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        return {
            "attention's output": self.heads * self.head_size // layout.tp,
            "the QKV projection": sum(self.input_parts.values()) // layout.tp,
        }

    @classmethod
    def small_settings(cls, model: TransformerConfig, layout: Layout) -> dict[str, Any]:
        head_size = math.lcm(8, max(layout.tp // model.num_query_groups, 1))
        share = 1.0 if model.rotary_percent == 1 else 0.5
        pairs = int(head_size * share) // 2
        return {
            "kv_channels": head_size,
            "rotary_percent": share,
            "longrope_short_factors": tuple(islice(cycle(model.longrope_short_factors), pairs)),
            "longrope_long_factors": tuple(islice(cycle(model.longrope_long_factors), pairs)),
        }

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        query = self.heads * self.head_size
        total = linear("linear_qkv", self.hidden_size, sum(self.input_parts.values()))
        total += linear("linear_proj", query, self.hidden_size)
        # Two products, each done three times, of two operations for each channel and visible key.
        return total + round(12 * mean_visible_keys(seq_length, self.window) * query)

    def smoothing_sites(self) -> list[SmoothingSite] | None:
        # Where attention's weights sum to 1, it passes a shift of the values on. A sink takes a share of that sum.
        takes_shift = self.softmax_type == "vanilla" and not self.output_gate
        sharers = self.heads // self.kv_heads
        return [
            SmoothingSite(
                "linear_proj", "linear_qkv.value", takes_shift=takes_shift, sharers=sharers, head_size=self.head_size
            )
        ]


def mean_visible_keys(seq_length: int, window: int | None) -> float:
    """On average a token sees half the sequence, or less through a window."""
    if window is None or window + 1 >= seq_length:
        return seq_length / 2
    reach = window + 1
    return reach - reach**2 / (2 * seq_length)


def _rotary_of(model: TransformerConfig, layer: int) -> RotarySpec | None:
    if not model.has_rope(layer):
        return None
    channels = model.rotary_channels
    require(
        0 < channels <= model.kv_channels and channels % 2 == 0,
        f"RoPE rotates pairs of channels, but a head of {model.kv_channels} with --rotary-percent "
        f"{model.rotary_percent:g} gives {channels}. Make that even, and at most the head's size, with "
        "--kv-channels or --rotary-percent.",
    )
    if model.window_of(layer) is None:
        return rotary_spec(model, channels)
    return rotary_spec(model, channels, base=model.window_rotary_base, stretched=model.window_rope_scaling)


register(Kind(role=MIXER, name="attention", spec=AttentionSpec, built_in=True))
