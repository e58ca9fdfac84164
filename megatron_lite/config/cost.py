"""The arithmetic that a model costs, per token."""

from __future__ import annotations

from megatron_lite.architecture.config import TransformerConfig


def layer_flops(model: TransformerConfig, index: int, seq_length: int) -> int:
    """Forward and backward, of the linears that a token passes through and of its attention."""
    hidden = model.hidden_size
    query = model.num_attention_heads * model.kv_channels
    key = model.num_query_groups * model.kv_channels
    total = _linear_flops(model, "linear_qkv", hidden, query + 2 * key)
    total += _linear_flops(model, "linear_proj", query, hidden)
    total += _attention_flops(model, query, seq_length)
    if not model.is_moe_layer(index):
        return total + _mlp_flops(model, model.ffn_hidden_size)
    total += _linear_flops(model, "router", hidden, model.num_moe_experts or 0)
    total += model.moe_router_topk * _mlp_flops(model, model.moe_ffn_hidden_size)
    if model.moe_shared_expert_intermediate_size:
        total += _mlp_flops(model, model.moe_shared_expert_intermediate_size)
    return total


def head_flops(model: TransformerConfig) -> int:
    hidden, vocabulary = model.hidden_size, model.vocab_size
    return _linear_flops(model, "output_layer", hidden, vocabulary, trained_under_lora=model.lora_train_embeddings)


def _linear_flops(
    model: TransformerConfig, name: str, inputs: int, outputs: int, *, trained_under_lora: bool = False
) -> int:
    """2 for each weight in forward, 2 for the input's gradient, and 2 for the weight's unless it is frozen."""
    if not model.lora_rank:
        return 6 * inputs * outputs
    total = (6 if trained_under_lora else 4) * inputs * outputs
    if name in model.lora_target_modules:
        total += 6 * model.lora_rank * (inputs + outputs)
    return total


def _mlp_flops(model: TransformerConfig, width: int) -> int:
    wide = 2 * width if model.gated_linear_unit else width
    first = _linear_flops(model, "linear_fc1", model.hidden_size, wide)
    return first + _linear_flops(model, "linear_fc2", width, model.hidden_size)


def _attention_flops(model: TransformerConfig, query: int, seq_length: int) -> int:
    """12 for each channel and visible key. On average a token sees half the sequence, or less through a window."""
    if model.window_size is None or model.window_size[0] + 1 >= seq_length:
        return 6 * seq_length * query
    reach = model.window_size[0] + 1
    return round(12 * (reach - reach**2 / (2 * seq_length)) * query)


def embedding_flops(model: TransformerConfig) -> int:
    """A lookup has no products; this counts its additions, for balancing stages."""
    return 2 * model.hidden_size


def flops_per_token(model: TransformerConfig, seq_length: int) -> int:
    """What MFU counts. Recompute is never included."""
    return sum(layer_flops(model, index, seq_length) for index in range(model.num_layers)) + head_flops(model)
