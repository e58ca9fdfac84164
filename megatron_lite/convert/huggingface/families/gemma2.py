"""Gemma 2: a norm on each side of a sublayer, a window in every other layer, and capped scores and logits."""

from megatron_lite.convert.huggingface import decoder, gemma
from megatron_lite.convert.huggingface.family import Family, Same

FAMILY = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    fixed=gemma.FIXED,
    settings=(
        *gemma.settings(vocabulary=256000, positions=8192),
        decoder.LayerWindows(4096, lambda _, layer: layer % 2 == 0),
        Same("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0, nullable=True),
        Same("final_logit_softcapping", "final_logit_softcapping", float, 30.0, nullable=True),
    ),
    weights=gemma.WEIGHTS,
    biases=gemma.BIASES,
    ignored=("sliding_window_size",),
    classifier="Gemma2ForSequenceClassification",
)
