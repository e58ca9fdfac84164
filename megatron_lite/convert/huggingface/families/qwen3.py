"""Qwen3: a Llama that normalises each head's query and key."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.family import Family

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    fixed={**decoder.FIXED, "qk_layernorm": True},
    settings=(
        *decoder.settings(vocabulary=151936, ffn=22016, positions=32768, kv_heads=32, head_size=128),
        decoder.Window(4096, switched=True, first_layer=28),
    ),
    weights=decoder.WEIGHTS,
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    common=True,
    classifier="Qwen3ForSequenceClassification",
)
