"""A model as one of llama.cpp's architectures: which one, its settings and its tensors' names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.engine_weights import EMBEDDING, HEAD, require_zero
from megatron_lite.convert.limits import Limits
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.transformer.rotary import RotaryTable

if TYPE_CHECKING:
    from gguf import GGUFWriter

_DEFAULT_CONTEXT_LENGTH = 2048

# The settings that only one architecture has.
OWN_SETTINGS = {
    "granite": ("embedding_multiplier", "residual_multiplier", "logit_multiplier", "softmax_scale"),
    "smollm3": ("no_rope_freq",),
}
INTERLEAVED_ROPE = ("llama", "granite", "smollm3")

_OUTSIDE_LAYERS = {
    EMBEDDING.removesuffix(".weight"): "token_embd",
    "embedding.position_embeddings": "position_embd",
    "decoder.final_layernorm": "output_norm",
    HEAD.removesuffix(".weight"): "output",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attention.linear_qkv.query": "attn_q",
    "self_attention.linear_qkv.key": "attn_k",
    "self_attention.linear_qkv.value": "attn_v",
    "self_attention.q_layernorm": "attn_q_norm",
    "self_attention.k_layernorm": "attn_k_norm",
    "self_attention.linear_proj": "attn_output",
    "pre_mlp_layernorm": "ffn_norm",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc1.gate": "ffn_gate",
    "mlp.linear_fc1.up": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.linear_fc1.gate": "ffn_gate_exps",
    "mlp.experts.linear_fc1.up": "ffn_up_exps",
    "mlp.experts.linear_fc2": "ffn_down_exps",
}
_FUSED_QKV = {f"self_attention.linear_qkv.{part}": "attn_qkv" for part in ("query", "key", "value")}


def architecture_of(config: TransformerConfig) -> str:
    """The nearest architecture. `llama` is the most general: it also takes biases, experts and llama3 scaling."""
    if config.position_embedding_type == "learned_absolute":
        return "gpt2"
    if config.rotary_channels and not all(map(config.has_rope, range(config.num_layers))):
        return "smollm3"
    if _multipliers(config) != (1, 1, 1, config.kv_channels**-0.5):
        return "granite"
    if config.qk_layernorm:
        return "qwen3moe" if config.num_moe_experts else "qwen3"
    only_qkv_bias = config.add_qkv_bias and not config.add_bias_linear
    # llama.cpp's qwen2 takes the heads to make up the hidden size.
    square = config.num_attention_heads * config.kv_channels == config.hidden_size
    if only_qkv_bias and square and not config.num_moe_experts and config.rope_scaling_type != "llama3":
        return "qwen2"
    return "llama"


def check_architecture(model: StoredModel) -> None:
    config = model.config
    architecture = architecture_of(model.config)
    limits = Limits(f"GGUF's {architecture} architecture", config)
    limits.require_known(OWN_SETTINGS.get(architecture, ()))
    if architecture == "gpt2":
        limits.require(
            normalization=("LayerNorm",),
            gated_linear_unit=(False,),
            activation_func=("gelu_tanh", "gelu"),
            add_bias_linear=(True,),
            qk_layernorm=(False,),
            num_moe_experts=(None,),
            num_query_groups=(config.num_attention_heads,),
            kv_channels=(config.hidden_size / config.num_attention_heads,),
        )
        limits.require_plain_attention()
        return
    limits.require_llama_block()
    if architecture in OWN_SETTINGS:
        limits.require(qk_layernorm=(False,), num_moe_experts=(None,), add_bias_linear=(False,), add_qkv_bias=(False,))
    has_rope = [config.has_rope(layer) for layer in range(config.num_layers)]
    if architecture == "smollm3" and has_rope != [(layer + 1) % 4 != 0 for layer in range(config.num_layers)]:
        limits.refuse("no_rope_freq", "it leaves RoPE out of just every fourth layer")
    if architecture != "llama":
        limits.require(rope_scaling_type=("none", "linear", "yarn"))
    if config.qk_layernorm:
        limits.require(add_bias_linear=(False,), add_qkv_bias=(False,))
    if config.rope_scaling_type == "yarn":
        limits.require(yarn_beta_fast=(32.0,), yarn_beta_slow=(1.0,))
    if config.num_moe_experts:
        limits.require(moe_router_pre_softmax=(False,))
        if not all(map(config.is_moe_layer, range(config.num_layers))):
            limits.refuse("moe_layer_freq", "every layer must have experts")
        require_zero(model, [name for name in model.shapes if _is_expert_bias(name)], limits.engine)


def tensor_sources(shapes: Mapping[str, tuple[int, ...]], architecture: str) -> dict[str, list[str]]:
    """For each GGUF tensor, the weights whose rows it holds in turn: several for experts and a fused QKV."""
    in_layers = _IN_LAYERS | _FUSED_QKV if architecture == "gpt2" else _IN_LAYERS
    sources: dict[str, list[str]] = {}
    for name in shapes:
        if _is_expert_bias(name):
            continue
        module, kind = re.sub(r"\.experts\.\d+", ".experts", name).rsplit(".", 1)
        layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module)
        stem = f"blk.{layer[1]}.{in_layers[layer[2]]}" if layer else _OUTSIDE_LAYERS[module]
        sources.setdefault(f"{stem}.{kind}", []).append(name)
    return sources


def rope_divisors(config: TransformerConfig) -> list[float]:
    """How much each pair of channels is slowed. This tensor is how a GGUF states llama3 scaling."""
    scaled = RotaryTable.of(config).frequencies
    return [config.rotary_base ** (-pair / len(scaled)) / frequency for pair, frequency in enumerate(scaled)]


def add_settings(writer: GGUFWriter, config: TransformerConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings or _DEFAULT_CONTEXT_LENGTH)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.moe_ffn_hidden_size if config.num_moe_experts else config.ffn_hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_query_groups)
    writer.add_key_length(config.kv_channels)
    writer.add_value_length(config.kv_channels)
    if config.normalization == "LayerNorm":
        writer.add_layer_norm_eps(config.layernorm_epsilon)
    else:
        writer.add_layer_norm_rms_eps(config.layernorm_epsilon)
    if config.num_moe_experts:
        writer.add_expert_count(config.num_moe_experts)
        writer.add_expert_used_count(config.moe_router_topk)
        writer.add_expert_feed_forward_length(config.moe_ffn_hidden_size)
    if config.rotary_channels:
        _add_rope(writer, config)
    if architecture_of(config) == "granite":
        embeddings, residual, logits, scores = _multipliers(config)
        writer.add_embedding_scale(embeddings)
        writer.add_residual_scale(residual)
        writer.add_logit_scale(1 / logits)
        writer.add_attention_scale(scores)


def _multipliers(config: TransformerConfig) -> tuple[float, float, float, float]:
    scores = config.softmax_scale or config.kv_channels**-0.5
    return config.embedding_multiplier, config.residual_multiplier, config.logit_multiplier, scores


def _add_rope(writer: GGUFWriter, config: TransformerConfig) -> None:
    from gguf import RopeScalingType

    writer.add_rope_dimension_count(config.rotary_channels)
    writer.add_rope_freq_base(config.rotary_base)
    if config.rope_scaling_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(config.rope_scaling_type))
        writer.add_rope_scaling_factor(config.rope_scaling_factor)
    if config.rope_scaling_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(config.rope_original_max_position_embeddings)
        if config.yarn_attention_factor:  # llama.cpp multiplies this by the paper's gain.
            usual = 1 + 0.1 * math.log(config.rope_scaling_factor)
            writer.add_rope_scaling_attn_factors(config.yarn_attention_factor / usual)


def _is_expert_bias(name: str) -> bool:
    return ".experts." in name and name.endswith(".bias")
