"""Mixtral: a Mistral with experts in every layer."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.family import Family, Same

FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    fixed=decoder.FIXED,
    settings=(
        *decoder.settings(
            vocabulary=32000,
            ffn=14336,
            positions=131072,
            kv_heads=8,
            epsilon=1e-5,
            rope_base=1e6,
            ffn_field="moe_ffn_hidden_size",
        ),
        decoder.Window(None),
        Same("num_local_experts", "num_moe_experts", int, 8, alias="num_experts"),
        decoder.Routing(2),
    ),
    weights=(*decoder.WEIGHTS, *decoder.expert_weights("block_sparse_moe", gate="w1", up="w3", down="w2")),
    common=True,
    classifier="MixtralForSequenceClassification",
)
