"""The mixer `latent_attention`: DeepSeek's multi-head latent attention, or MLA (arXiv 2405.04434)."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.kinds.attention import mean_visible_keys
from megatron_lite.architecture.mup import score_scale
from megatron_lite.architecture.option import flag_of, option
from megatron_lite.architecture.registry import MIXER, Kind, register
from megatron_lite.architecture.requirements import TP_FLAG, require, require_divides
from megatron_lite.architecture.rotary import RotarySpec, rotary_spec
from megatron_lite.architecture.sublayer import LinearFlops, NormSpec, SublayerSpec
from megatron_lite.layout import Layout

# Settings of ordinary attention that this kind does not read: each one's idle value, and what to do instead.
_NOT_READ = {
    "rotary_percent": (1.0, "Choose the rotated channels with --qk-pos-emb-head-dim"),
    "rotary_interleaved": (False, "Drop it: --latent-rope-interleave says this, and is on by default"),
    "rope_scaling_type": ("none", "Use --rotary-scaling-factor, which is YaRN's"),
    "window_rotary_base": (None, "Drop it"),
    "window_rope_scaling": (True, "Drop it"),
    "qk_norm_across_heads": (False, "Drop it: --qk-layernorm normalises the latents"),
    "attention_output_gate": (False, "Drop it"),
    "softmax_type": ("vanilla", "Drop it"),
}


def _ingredient(default: Any, help: str, **details: Any) -> Any:
    """A setting that only `derive` reads. Specs compare its results, so two spellings of a model are equal."""
    entry = option(default, help, **details)
    entry.compare = False
    return entry


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(SublayerSpec):
    """Keys and values are expanded from one narrow latent a token, and queries from another.

    A head's query and key are `[content | rotated]`. The key's rotated channels skip the latent, and all heads share
    them. The settings have Megatron-LM's names and defaults.

    Attributes:
        latent_norm: Of each latent, or None.
        down_bias: Whether the projections to the latents have biases. Those from them never do.
        scale, softcap, window: As in `AttentionSpec`.
    """

    q_lora_rank: int | None = option(None, "MLA: width of the queries' latent. Default: they have none.", minimum=1)
    kv_lora_rank: int = option(32, "MLA: width of the latent of keys and values.", minimum=1)
    qk_head_dim: int = option(128, "MLA: a head's query and key channels that are not rotated.", minimum=1)
    qk_pos_emb_head_dim: int = option(64, "MLA: those that are.", minimum=2)
    v_head_dim: int = option(128, "MLA: a head's value channels.", minimum=1)
    attention_latent_norm_epsilon: float | None = _ingredient(
        None, "MLA: the epsilon of --qk-layernorm's norms of the latents. Default: --norm-epsilon.", minimum=0
    )
    latent_rope_interleave: bool = _ingredient(True, "MLA: rotate neighbouring channels, not halves.")
    rotary_scaling_factor: float = _ingredient(1.0, "MLA: how far YaRN stretches RoPE.", minimum=1)
    original_max_position_embeddings: int = _ingredient(4096, "MLA: the length before stretching.", minimum=1)
    mscale: float = _ingredient(
        1.0, "MLA: with m(x) = 1 + 0.1 x ln(factor), RoPE's gain is m(mscale) / m(mscale-all-dim).", minimum=0
    )
    mscale_all_dim: float = _ingredient(0.0, "MLA: the scores are multiplied by m(mscale-all-dim) squared.", minimum=0)

    heads: int
    latent_norm: NormSpec | None
    down_bias: bool
    output_bias: bool
    scale: float
    softcap: float | None
    window: int | None
    rotary: RotarySpec | None

    follows_cp_comm_type = True

    @classmethod
    def is_selected(cls, model: TransformerConfig, layer: int) -> bool:
        return bool(model.multi_latent_attention)

    @classmethod
    def derive(cls, model: TransformerConfig, layer: int) -> dict[str, Any]:
        _check_settings(model)
        latent_norm = None
        if model.qk_layernorm:
            epsilon = model.setting("attention_latent_norm_epsilon")
            latent_norm = replace(NormSpec.of(model), epsilon=model.layernorm_epsilon if epsilon is None else epsilon)
        key_size = model.setting("qk_head_dim") + model.setting("qk_pos_emb_head_dim")
        sharpening = yarn_gain(model.setting("rotary_scaling_factor"), model.setting("mscale_all_dim")) ** 2
        return {
            "heads": model.num_attention_heads,
            "latent_norm": latent_norm,
            "down_bias": bool(model.add_qkv_bias),
            "output_bias": bool(model.add_bias_linear),
            "scale": model.softmax_scale or sharpening * score_scale(model, key_size),
            "softcap": model.attn_logit_softcapping,
            "window": model.window_of(layer),
            "rotary": _rotary_of(model, layer),
        }

    @property
    def key_size(self) -> int:
        return self.qk_head_dim + self.qk_pos_emb_head_dim

    @property
    def latent_and_key(self) -> list[int]:
        """The widths of all that the keys and values are made from: the latent, and the shared rotated key."""
        return [self.kv_lora_rank, self.qk_pos_emb_head_dim]

    @property
    def down_parts(self) -> dict[str, int]:
        """The outputs of the projection to the latents, by their names in a checkpoint."""
        parts = {"query": self.q_lora_rank} if self.q_lora_rank else {}
        return parts | {"key_value": sum(self.latent_and_key)}

    def check(self, layout: Layout) -> None:
        require_divides(TP_FLAG, layout.tp, "--num-attention-heads", self.heads)

    def cache_elements(self, layout: Layout, tokens: int) -> int:
        return tokens * sum(self.latent_and_key)

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        heads = self.heads // layout.tp
        return {
            "--q-lora-rank": self.q_lora_rank or self.hidden_size,
            "--kv-lora-rank": self.kv_lora_rank,
            "--qk-pos-emb-head-dim": self.qk_pos_emb_head_dim,
            "the projection to queries": heads * self.key_size,
            "the projection to keys and values": heads * (self.qk_head_dim + self.v_head_dim),
            "attention's output": heads * self.v_head_dim,
        }

    @classmethod
    def small_settings(cls, model: TransformerConfig, layout: Layout) -> dict[str, Any]:
        sizes = {"kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16}
        return sizes | {"q_lora_rank": 32} if model.setting("q_lora_rank") else sizes

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        total = linear("linear_qkv", self.hidden_size, sum(self.down_parts.values()))
        total += linear("linear_qkv", self.q_lora_rank or self.hidden_size, self.heads * self.key_size)
        total += linear("linear_qkv", self.kv_lora_rank, self.heads * (self.qk_head_dim + self.v_head_dim))
        total += linear("linear_proj", self.heads * self.v_head_dim, self.hidden_size)
        channels = self.heads * (self.key_size + self.v_head_dim)
        return total + round(6 * mean_visible_keys(seq_length, self.window) * channels)


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _rotary_of(model: TransformerConfig, layer: int) -> RotarySpec | None:
    """As in Megatron-LM, this kind has a RoPE of its own, whatever --position-embedding-type says."""
    if model.no_rope_freq is not None and not model.has_rope(layer):
        return None
    factor = model.setting("rotary_scaling_factor")
    own = copy.copy(model)
    own.rope_scaling_type = "none" if model.rope_type == "rope" else "yarn"
    own.rope_scaling_factor = factor
    own.rope_original_max_position_embeddings = model.setting("original_max_position_embeddings")
    own.rotary_interleaved = model.setting("latent_rope_interleave")
    if model.yarn_attention_factor is None:
        above, below = (yarn_gain(factor, model.setting(name)) for name in ("mscale", "mscale_all_dim"))
        own.yarn_attention_factor = above / below
    return rotary_spec(own, model.setting("qk_pos_emb_head_dim"))


def _check_settings(model: TransformerConfig) -> None:
    rotated = model.setting("qk_pos_emb_head_dim")
    require(rotated % 2 == 0, f"RoPE rotates pairs of channels, but --qk-pos-emb-head-dim is {rotated}. Make it even.")
    require(
        model.qk_layernorm or model.setting("attention_latent_norm_epsilon") is None,
        "--attention-latent-norm-epsilon has no effect without --qk-layernorm. Add that, or drop it.",
    )
    require(
        model.rope_type != "rope" or model.setting("rotary_scaling_factor") == 1 or model.setting("mscale_all_dim"),
        "--rotary-scaling-factor has no effect with --rope-type rope. Use --rope-type yarn, or drop it.",
    )
    if len(model.mixer) > 1:  # Other kinds of layer may read the rest.
        return
    require(
        model.num_query_groups == model.num_attention_heads,
        "Latent attention has one key and value for each head. Drop --group-query-attention.",
    )
    for name, (idle, way_out) in _NOT_READ.items():
        flag = flag_of(name, model.details(name))
        require(model.setting(name) == idle, f"{flag} does not apply to latent attention. {way_out}.")


register(Kind(role=MIXER, name="latent_attention", spec=LatentAttentionSpec, built_in=True))
