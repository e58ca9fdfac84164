"""A small model of each newer family, as the keys of its config.json.

Each keeps its family's proportions (many narrow experts, three linear layers in four) at about the cost of
`benchmarks.throughput`'s reference model.
"""

from __future__ import annotations

from typing import Any

_COMMON = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "use_cache": False,
}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "moe_intermediate_size": 192,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,  # `transformers` does not train them.
}
# As in the published models, heads are 128 wide, keys as wide as the stream, and values twice that.
_DELTA_NET = {
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v3": {
        **_COMMON,
        **_DEEPSEEK_EXPERTS,
        "model_type": "deepseek_v3",
        "num_key_value_heads": 8,
        "q_lora_rank": 192,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
        "n_group": 4,
        "topk_group": 2,
    },
    "glm4_moe": {
        **_COMMON,
        **_DEEPSEEK_EXPERTS,
        "model_type": "glm4_moe",
        "head_dim": 64,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "gpt_oss": {
        **_COMMON,
        "model_type": "gpt_oss",
        "head_dim": 64,
        "num_local_experts": 16,
        "intermediate_size": 256,
        "sliding_window": 128,
    },
    "qwen3_next": {
        **_COMMON,
        **_DELTA_NET,
        "model_type": "qwen3_next",
        "num_experts": 16,
        "moe_intermediate_size": 192,
        "shared_expert_intermediate_size": 192,
    },
    "qwen3_5": {key: value for key, value in _COMMON.items() if key != "num_experts_per_tok"}
    | {**_DELTA_NET, "model_type": "qwen3_5_text"},
}

# One delta net, with as little else as a model can have.
DELTA_NET_ALONE = MODELS["qwen3_5"] | {"num_hidden_layers": 1, "vocab_size": 128, "intermediate_size": 16}
