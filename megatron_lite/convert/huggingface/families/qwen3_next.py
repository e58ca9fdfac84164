"""Qwen3-Next: delta nets and gated attention, with experts. A delta net's projections are stored by key head."""

from megatron_lite.convert.huggingface import decoder, qwen_hybrid
from megatron_lite.convert.huggingface.family import Family
from megatron_lite.convert.huggingface.mtp import QWEN3_NEXT_MTP

FAMILY = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    fixed={**qwen_hybrid.FIXED, "moe_shared_expert_gate": True},
    settings=(
        *qwen_hybrid.settings(vocabulary=151936, hidden=2048, ffn=5632, layers=48, kv_heads=2),
        *qwen_hybrid.expert_settings(experts=512),
        decoder.Routing(10, switch="norm_topk_prob", switched_on=True),
        decoder.ExpertLayers(),
    ),
    weights=(
        *qwen_hybrid.WEIGHTS,
        *qwen_hybrid.input_weights("in_proj_qkvz", "query", "key", "value", "gate", by_key_head=True),
        *qwen_hybrid.input_weights("in_proj_ba", "beta", "decay", by_key_head=True),
        *qwen_hybrid.EXPERT_WEIGHTS,
    ),
    biases=qwen_hybrid.BIASES,
    mtp=QWEN3_NEXT_MTP,
    preference=1,
    classifier="Qwen3NextForSequenceClassification",
)
