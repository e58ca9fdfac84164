"""Finds the settings of attention and of the MLP that a model's other kinds of layer leave unread."""

from __future__ import annotations

import copy
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.kinds.attention import AttentionSpec
from megatron_lite.architecture.kinds.gated_delta_net import GatedDeltaNetSpec
from megatron_lite.architecture.kinds.latent_attention import LatentAttentionSpec
from megatron_lite.architecture.kinds.mlp import MLPSpec
from megatron_lite.architecture.kinds.moe import MoESpec
from megatron_lite.architecture.model import model_spec
from megatron_lite.errors import ConfigError

# Those that ordinary attention or the MLP reads, and that another kind need not.
_OF_MIXERS = """
    kv_channels num_query_groups add_qkv_bias qk_layernorm qk_norm_across_heads attention_output_gate softmax_scale
    attn_logit_softcapping mup_base_head_dim window_size window_rotary_base window_rope_scaling no_rope_freq
    rotary_base rotary_percent rotary_interleaved rope_scaling_type rope_scaling_factor
    rope_original_max_position_embeddings rope_low_freq_factor rope_high_freq_factor yarn_beta_slow yarn_beta_fast
    yarn_attention_factor
""".split()  # noqa: SIM905
_OF_FEED_FORWARDS = """
    ffn_hidden_size activation_func gated_linear_unit activation_func_clamp_value glu_linear_offset
""".split()  # noqa: SIM905


def unread_settings(model: TransformerConfig) -> list[str]:
    """The fields that are set, though the model would be the same without them because of its kinds of layer.

    They are no error, since a preset or a pretrained model brings them along when a kind is swapped.
    """
    layers = model_spec(model).distinct_layers
    mixers = [layer.mixer.sublayer for layer in layers]
    feed_forwards = [layer.feed_forward.sublayer for layer in layers]
    plain = TransformerConfig(hidden_size=model.hidden_size, num_attention_heads=model.num_attention_heads)

    names = []
    if not any(isinstance(mixer, AttentionSpec) for mixer in mixers):
        names += _OF_MIXERS
        if any(isinstance(mixer, LatentAttentionSpec) for mixer in mixers):
            # It reads these, though two values may round to one ramp.
            names = [name for name in names if not name.startswith("yarn_")]
    elif not all(isinstance(mixer, AttentionSpec) for mixer in mixers):
        names += ["window_size"]  # Its pattern may name only the other layers.
    if not any(isinstance(feed_forward, MLPSpec | MoESpec) for feed_forward in feed_forwards):
        names += _OF_FEED_FORWARDS
    unread = [name for name in names if _is_unread(model, name, getattr(plain, name))]

    rotates = any(isinstance(mixer, AttentionSpec | LatentAttentionSpec) for mixer in mixers)
    if model.position_embedding_type == "rope" and not rotates and _is_unread(model, "position_embedding_type", "none"):
        unread.insert(0, "position_embedding_type")
    return unread


def _is_unread(model: TransformerConfig, name: str, default: Any) -> bool:
    if model.core_architecture()[name] == default:
        return False
    without = copy.copy(model)
    setattr(without, name, default)
    try:
        return model_spec(without) == model_spec(model)
    except ConfigError:
        return False


def idle_recompute_modules(model: TransformerConfig) -> list[str]:
    """The values of --recompute-modules that name a part which no layer has."""
    sublayers = [branch.sublayer for branch in model_spec(model).distinct_branches]
    experts = [sublayer for sublayer in sublayers if isinstance(sublayer, MoESpec)]
    shared = any(moe.shared for moe in experts)
    has_delta_net = any(isinstance(sublayer, GatedDeltaNetSpec) for sublayer in sublayers)
    has = {
        "mlp": not all(layer.feed_forward.sublayer.has_experts for layer in model_spec(model).distinct_layers),
        "mlp_act": shared or any(isinstance(sublayer, MLPSpec) for sublayer in sublayers),
        "moe": bool(experts),
        "moe_act": bool(experts),
        "shared_experts": shared,
        "gdn": has_delta_net,
        "gdn_norm_out": has_delta_net,
        "mla_up_proj": any(isinstance(sublayer, LatentAttentionSpec) for sublayer in sublayers),
    }
    return [name for name in model.recompute_modules or () if not has.get(name, True)]
