"""The text model of Qwen3.5 with experts, which are in every layer."""

from megatron_lite.convert.huggingface import decoder, qwen_hybrid
from megatron_lite.convert.huggingface.family import Family, Wrapper
from megatron_lite.convert.huggingface.mtp import QWEN3_5_MOE_MTP

FAMILY = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    fixed={**qwen_hybrid.FIXED, "moe_shared_expert_gate": True},
    settings=(
        *qwen_hybrid.settings(vocabulary=248320, hidden=2048, ffn=5632, layers=40, kv_heads=2),
        *qwen_hybrid.expert_settings(experts=256),
        decoder.Routing(8),
    ),
    weights=(*qwen_hybrid.QWEN3_5_WEIGHTS, *qwen_hybrid.EXPERT_WEIGHTS),
    biases=qwen_hybrid.BIASES,
    mtp=QWEN3_5_MOE_MTP,
    wrappers=(Wrapper("qwen3_5_moe"),),
)
