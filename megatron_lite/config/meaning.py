"""What an architecture's settings come to, so that two ways to spell one model compare as equal."""

from __future__ import annotations

import math
from typing import Any

from megatron_lite.architecture.config import TransformerConfig

_SCALING_READS = {
    "none": (),
    "linear": ("rope_scaling_factor",),
    "llama3": (
        "rope_scaling_factor",
        "rope_original_max_position_embeddings",
        "rope_low_freq_factor",
        "rope_high_freq_factor",
    ),
    "yarn": (
        "rope_scaling_factor",
        "rope_original_max_position_embeddings",
        "yarn_beta_slow",
        "yarn_beta_fast",
        "yarn_attention_factor",
    ),
}
_ALL_SCALING = {name for names in _SCALING_READS.values() for name in names}
_ROTARY = {"rotary_base", "rotary_percent", "rotary_interleaved", "rope_scaling_type"}
_EXPERTS = {
    "num_moe_experts",
    "moe_layer_freq",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "moe_router_topk",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_enable_expert_bias",
}
_ADAPTERS = {"lora_alpha", "lora_target_modules", "lora_train_embeddings"}


def meaning_of(model: TransformerConfig) -> dict[str, Any]:
    """`model.architecture()` with one spelling of each value, and without the settings that this model never reads."""
    values = model.architecture()
    pattern = model.moe_layer_freq
    if isinstance(pattern, int) and pattern > 0:
        values["moe_layer_freq"] = [int(index % pattern == 0) for index in range(model.num_layers)]
    values["moe_router_topk_scaling_factor"] = model.moe_router_topk_scaling_factor or 1.0
    values["add_qkv_bias"] = model.add_qkv_bias or model.add_bias_linear
    values["rotary_percent"] = model.rotary_channels
    if model.rope_scaling_type in ("linear", "llama3") and model.rope_scaling_factor == 1:
        values["rope_scaling_type"] = "none"
    values["yarn_attention_factor"] = model.yarn_attention_factor or 1 + 0.1 * math.log(
        max(model.rope_scaling_factor, 1)
    )
    values["lora_target_modules"] = sorted(set(model.lora_target_modules))

    unread = set[str]()
    sparse = values["moe_layer_freq"] if isinstance(values["moe_layer_freq"], list) else [1]
    if not (model.num_moe_experts and any(sparse)):
        unread |= _EXPERTS
    elif all(sparse):
        unread.add("ffn_hidden_size")
    if model.moe_router_score_function == "sigmoid":
        unread.add("moe_router_pre_softmax")
    if model.position_embedding_type != "learned_absolute":
        unread.add("max_position_embeddings")
    if model.position_embedding_type == "rope":
        unread |= _ALL_SCALING - set(_SCALING_READS.get(values["rope_scaling_type"], _ALL_SCALING))
    else:
        unread |= _ROTARY | _ALL_SCALING
    if not model.lora_rank:
        unread |= _ADAPTERS
    return {name: value for name, value in values.items() if name not in unread}
