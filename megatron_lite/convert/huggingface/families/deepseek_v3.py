"""DeepSeek-V3, R1 and Kimi K2: latent attention, and many narrow experts beside a shared one."""

from megatron_lite.convert.huggingface import decoder, deepseek
from megatron_lite.convert.huggingface.family import Family
from megatron_lite.convert.huggingface.mtp import DEEPSEEK_MTP

FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    fixed={**decoder.FIXED, **deepseek.EXPERTS_FIXED, **deepseek.LATENT_FIXED},
    settings=(
        *decoder.settings(
            vocabulary=129280, ffn=18432, positions=4096, hidden=7168, layers=61, heads=128, rope=deepseek.LatentRope()
        ),
        *deepseek.latent_settings(query_rank=1536, content=128, value=128),
        *deepseek.expert_settings(experts=256, width=2048, topk=8, scale=2.5, groups=(8, 4)),
        deepseek.FirstDenseLayers(3),
    ),
    weights=(*deepseek.LATENT_WEIGHTS, *deepseek.EXPERT_WEIGHTS),
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    preference=1,
    mtp=DEEPSEEK_MTP,
    published_class="modeling_deepseek.DeepseekV3ForCausalLM",
    aliases=("kimi_k2",),
    classifier="DeepseekV3ForSequenceClassification",
)
