"""A GPT-2 model under OPT's names.

compressed-tensors quantises `nn.Linear` only, and GPT-2's class has none. OPT is the same function with linears, and
with two unused rows at the start of its position table.
"""

from __future__ import annotations

import re
from typing import Any

from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError

POSITIONS = "embedding.position_embeddings.weight"
POSITION_OFFSET = 2

_MODULES = {
    "embedding.word_embeddings": "embed_tokens",
    "embedding.position_embeddings": "embed_positions",
    "final_layernorm": "final_layer_norm",
    "input_layernorm": "self_attn_layer_norm",
    "self_attention.linear_qkv.query": "self_attn.q_proj",
    "self_attention.linear_qkv.key": "self_attn.k_proj",
    "self_attention.linear_qkv.value": "self_attn.v_proj",
    "self_attention.linear_proj": "self_attn.out_proj",
    "pre_mlp_layernorm": "final_layer_norm",
    "mlp.linear_fc1": "fc1",
    "mlp.linear_fc2": "fc2",
}


def opt_name(ours: str) -> str:
    if ours == "output_layer.weight":
        return "lm_head.weight"
    match = re.fullmatch(r"(?:decoder\.)?(layers\.\d+\.|)(.*)(\.weight|\.bias)", ours)
    assert match is not None, "every tensor is a weight or a bias"
    return f"model.decoder.{match[1]}{_MODULES[match[2]]}{match[3]}"


def opt_config(gpt2: dict[str, Any], model: TransformerConfig) -> dict[str, Any]:
    """From the config.json of the same model as a GPT-2."""
    if model.layernorm_epsilon != 1e-5:
        raise ConfigError(
            f"A GPT-2 model is quantised as an OPT, whose norms have an epsilon of 1e-05, but this one has "
            f"--norm-epsilon {model.layernorm_epsilon:g}. Export it with --format hf instead."
        )
    shared = ("vocab_size", "activation_function", "tie_word_embeddings", "dtype", "torch_dtype")
    return {
        "architectures": ["OPTForCausalLM"],
        "model_type": "opt",
        **{key: gpt2[key] for key in (*shared, "bos_token_id", "eos_token_id", "pad_token_id")},
        "hidden_size": model.hidden_size,
        "word_embed_proj_dim": model.hidden_size,
        "ffn_dim": model.ffn_hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "max_position_embeddings": gpt2["n_positions"],
        "do_layer_norm_before": True,
        "dropout": 0.0,
    }
