"""The text model of the dense Qwen3.5: delta nets and gated attention."""

from megatron_lite.convert.huggingface import qwen_hybrid
from megatron_lite.convert.huggingface.family import Family, Wrapper
from megatron_lite.convert.huggingface.mtp import QWEN3_5_MTP

FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    fixed=qwen_hybrid.FIXED,
    settings=qwen_hybrid.settings(vocabulary=248320, hidden=4096, ffn=12288, layers=32, kv_heads=4),
    weights=qwen_hybrid.QWEN3_5_WEIGHTS,
    biases=qwen_hybrid.BIASES,
    mtp=QWEN3_5_MTP,
    preference=2,  # Over a Qwen3-Next that has experts in no layer.
    wrappers=(Wrapper("qwen3_5"),),
    classifier="Qwen3_5TextForSequenceClassification",
)
