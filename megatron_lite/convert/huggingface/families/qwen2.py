"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.family import Family, Wrapper

FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    fixed=decoder.FIXED,
    settings=(
        *decoder.settings(vocabulary=151936, ffn=22016, positions=32768, kv_heads=32),
        decoder.Window(4096, switched=True, first_layer=28),
    ),
    weights=decoder.WEIGHTS,
    biases={"qkv": None},
    forced_tokenizer="Qwen2Tokenizer",
    common=True,
    wrappers=(Wrapper("llava_onevision"),),
    classifier="Qwen2ForSequenceClassification",
)
