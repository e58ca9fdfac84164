"""Llama 1 to 3, and the many models that share its class, such as SmolLM2 and TinyLlama."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.decoder import HeadsDivideWidth
from megatron_lite.convert.huggingface.family import Family, Wrapper

FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    fixed=decoder.FIXED,
    settings=(*decoder.settings(vocabulary=32000, ffn=11008, positions=2048), HeadsDivideWidth()),
    weights=decoder.WEIGHTS,
    biases={"qkv": "attention_bias", "projection": "attention_bias", "mlp": "mlp_bias"},
    preference=1,
    common=True,
    wrappers=(Wrapper("llava"), Wrapper("llava_next")),
    classifier="LlamaForSequenceClassification",
)
