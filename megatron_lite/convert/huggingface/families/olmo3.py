"""OLMo 3: norms after the sublayers, QK norms that span all heads, and a window in three layers of four."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.decoder import OURS, THEIRS
from megatron_lite.convert.huggingface.family import Family, Weight
from megatron_lite.convert.huggingface.layer_rope import RopeByLayerType

_ROPE = RopeByLayerType(default_base=5e5, default_window_base=5e5)

FAMILY = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    fixed={**decoder.FIXED, "norm_placement": "post", "qk_layernorm": True, "qk_norm_across_heads": True},
    settings=(
        *decoder.settings(vocabulary=50304, ffn=11008, positions=2048, epsilon=1e-5, rope=_ROPE),
        decoder.LayerWindows(4096, lambda _, layer: (layer + 1) % 4 != 0),
    ),
    weights=decoder.weights_with(
        Weight(f"{OURS}.post_attention_layernorm.weight", f"{THEIRS}.post_attention_layernorm.weight"),
        Weight(f"{OURS}.post_mlp_layernorm.weight", f"{THEIRS}.post_feedforward_layernorm.weight"),
    ),
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    classifier="Olmo3ForSequenceClassification",
)
