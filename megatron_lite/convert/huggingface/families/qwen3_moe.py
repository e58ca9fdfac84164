"""Qwen3-MoE: a Qwen3 with experts in some or all layers."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.decoder import ExpertLayers
from megatron_lite.convert.huggingface.family import Family, Same

FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fixed={**decoder.FIXED, "qk_layernorm": True},
    settings=(
        *decoder.settings(vocabulary=151936, ffn=6144, positions=32768, hidden=2048, layers=24, kv_heads=4),
        decoder.Window(4096, switched=True),
        Same("num_experts", "num_moe_experts", int, 128, alias="num_local_experts"),
        Same("moe_intermediate_size", "moe_ffn_hidden_size", int, 768),
        decoder.Routing(8, switch="norm_topk_prob"),
        ExpertLayers(),
    ),
    weights=(*decoder.WEIGHTS, *decoder.expert_weights("mlp", gate="gate_proj", up="up_proj", down="down_proj")),
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    preference=-1,
    common=True,
    classifier="Qwen3MoeForSequenceClassification",
)
