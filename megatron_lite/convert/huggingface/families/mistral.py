"""Mistral: a Llama with a sliding window."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.family import Family, Wrapper

FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    fixed=decoder.FIXED,
    settings=(*decoder.settings(vocabulary=32000, ffn=14336, positions=131072, kv_heads=8), decoder.Window(4096)),
    weights=decoder.WEIGHTS,
    common=True,
    wrappers=(Wrapper("mistral3", tied=True),),
    classifier="MistralForSequenceClassification",
)
