"""GLM-4.5 and its successors: DeepSeek-V3's experts, with ordinary attention that rotates half of each head."""

from megatron_lite.convert.huggingface import decoder, deepseek
from megatron_lite.convert.huggingface.family import Family, Same
from megatron_lite.convert.huggingface.mtp import DEEPSEEK_MTP
from megatron_lite.convert.huggingface.rope import Rope

FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    fixed={**decoder.FIXED, **deepseek.EXPERTS_FIXED},
    settings=(
        *decoder.settings(
            vocabulary=151552,
            ffn=10944,
            positions=131072,
            layers=46,
            heads=96,
            kv_heads=8,
            epsilon=1e-5,
            rope=Rope(default_share=0.5),
        ),
        Same("use_qk_norm", "qk_layernorm", bool, False),
        *deepseek.expert_settings(experts=128, width=1408, topk=8, scale=1.0, groups=(1, 1)),
        deepseek.FirstDenseLayers(1),
    ),
    weights=(*decoder.WEIGHTS, *deepseek.EXPERT_WEIGHTS),
    biases={"qkv": "attention_bias"},
    preference=-2,
    mtp=DEEPSEEK_MTP,
)
