"""The file that describes a model to TurboMind: config.ini in layout A, config.yaml in layout B."""

from __future__ import annotations

from typing import Any

import yaml

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.special_tokens import SpecialTokens
from megatron_lite.convert.turbomind.int4 import GROUP_SIZE
from megatron_lite.transformer.rotary import RotaryTable

# lmdeploy's name for "no chat template". Its templates go by name, and a wrong one would change every prompt.
_CHAT_TEMPLATE = "base"
_DEFAULT_SESSION_LENGTH = 2048

# The defaults of lmdeploy 0.5.3. The engine reads them from the same section as the model's keys.
_ENGINE_SETTINGS = {
    "max_batch_size": 64,
    "max_prefill_token_num": 8192,
    "max_context_token_num": 1,
    "step_length": 1,
    "cache_max_entry_count": 0.8,
    "cache_block_seq_len": 64,
    "cache_chunk_size": -1,
    "enable_prefix_caching": False,
    "num_tokens_per_iter": 0,
    "max_prefill_iters": 1,
    "use_context_fmha": 1,
    "quant_policy": 0,
}
_NO_LORA = {
    "lora_policy": "",
    "lora_r": 0,
    "lora_scale": 0.0,
    "lora_max_wo_r": 0,
    "lora_rank_pattern": "",
    "lora_scale_pattern": "",
}


def padded(size: int, ranks: int) -> int:
    return -(-size // ranks) * ranks


def has_attention_bias(config: TransformerConfig) -> bool:
    return config.add_bias_linear or config.add_qkv_bias


def config_ini(config: TransformerConfig, special: SpecialTokens, ranks: int, dtype: str) -> str:
    end = special.stops[0] if special.stops else config.vocab_size - 1
    values = {
        **_shared_keys(config, ranks, dtype),
        "tensor_para_size": ranks,
        "inter_size": padded(config.ffn_hidden_size, ranks),
        "start_id": end if special.start is None else special.start,
        "end_id": end,
        "session_len": _session_length(config) + 8,  # The margin that lmdeploy's converter adds.
        "weight_type": {"float16": "fp16", "bfloat16": "bf16", "int4": "int4"}[dtype],
        **_rope_keys(config),
        **_ENGINE_SETTINGS,
        **_NO_LORA,
    }
    return "[llama]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())


def config_yaml(config: TransformerConfig, ranks: int, dtype: str) -> str:
    sparse = [config.is_moe_layer(layer) for layer in range(config.num_layers)]
    experts = any(sparse)
    yarn = config.rope_scaling_type == "yarn"
    model = {
        **_shared_keys(config, ranks, dtype),
        "chat_template": _CHAT_TEMPLATE,
        "model_format": "awq" if dtype == "int4" else "hf",
        "tp": ranks,
        "hidden_units": config.hidden_size,
        "embedding_size": config.vocab_size,
        "inter_size": [0 if moe else padded(config.ffn_hidden_size, ranks) for moe in sparse],
        "session_len": _session_length(config),
        "weight_type": dtype,
        "expert_num": [config.num_moe_experts if moe else 0 for moe in sparse] if experts else [],
        "expert_inter_size": padded(config.moe_ffn_hidden_size, ranks) if experts else 0,
        "experts_per_token": config.moe_router_topk if experts else 0,
        "norm_topk_prob": experts and not config.moe_router_pre_softmax,
        "routed_scale": 1.0,
        "topk_method": "greedy",
        "moe_shared_gate": False,
        "qk_norm": False,
        **dict.fromkeys(("moe_group_num", "topk_group", "tune_layer_num"), 1),
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_dim", "v_head_dim"), 0),
    }
    attention = {
        **_rope_keys(config),
        "attention_factor": RotaryTable.of(config).gain if yarn else -1.0,
        "beta_fast": float(config.yarn_beta_fast),
        "beta_slow": float(config.yarn_beta_slow),
        "softmax_scale": 0.0,
        "cache_block_seq_len": _ENGINE_SETTINGS["cache_block_seq_len"],
    }
    if yarn:  # The engine places YaRN's ramp by this key, so it holds the length before stretching.
        attention["max_position_embeddings"] = config.rope_original_max_position_embeddings
    return yaml.safe_dump({"model_config": model, "attention_config": attention, "lora_config": _NO_LORA})


def _session_length(config: TransformerConfig) -> int:
    return config.max_position_embeddings or _DEFAULT_SESSION_LENGTH


def _shared_keys(config: TransformerConfig, ranks: int, dtype: str) -> dict[str, Any]:
    return {
        "model_name": _CHAT_TEMPLATE,
        "model_arch": "MixtralForCausalLM" if config.num_moe_experts else "LlamaForCausalLM",
        "head_num": config.num_attention_heads,
        "kv_head_num": max(config.num_query_groups, ranks),
        "size_per_head": config.kv_channels,
        "num_layer": config.num_layers,
        "vocab_size": config.vocab_size,
        "norm_eps": float(config.layernorm_epsilon),
        "attn_bias": int(has_attention_bias(config)),
        "group_size": GROUP_SIZE if dtype == "int4" else 0,
    }


def _rope_keys(config: TransformerConfig) -> dict[str, Any]:
    scaled = config.rope_scaling_type != "none"
    llama3 = config.rope_scaling_type == "llama3"
    return {
        "rotary_embedding": config.kv_channels,
        "rope_theta": float(config.rotary_base),
        "max_position_embeddings": _session_length(config),
        "rope_scaling_type": config.rope_scaling_type if scaled else "",
        "rope_scaling_factor": float(config.rope_scaling_factor) if scaled else 0.0,
        "original_max_position_embeddings": config.rope_original_max_position_embeddings if llama3 else 0,
        "low_freq_factor": float(config.rope_low_freq_factor) if llama3 else 1.0,
        "high_freq_factor": float(config.rope_high_freq_factor) if llama3 else 1.0,
        "use_dynamic_ntk": 0,
        "use_logn_attn": 0,
    }
