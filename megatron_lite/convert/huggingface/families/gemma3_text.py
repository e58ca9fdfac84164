"""Gemma 3's text model: a Gemma 2 with QK norms, whose layers with a window have a RoPE of their own."""

from megatron_lite.convert.huggingface import decoder, gemma
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Only, Same, Wrapper
from megatron_lite.convert.huggingface.layer_rope import RopeByLayerType


def _has_window(file: ConfigFile, layer: int) -> bool:
    return (layer + 1) % file.count("sliding_window_pattern", 6) != 0


_ROPE = RopeByLayerType(default_base=1e6, default_window_base=1e4, window_base_key="rope_local_base_freq")
_NO_CAP = Only("final_logit_softcapping", None, "transformers applies it only outside the wrapper. Set it to null.")

FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    fixed={**gemma.FIXED, "qk_layernorm": True},
    settings=(
        *gemma.settings(vocabulary=262208, positions=131072, rope=_ROPE),
        decoder.LayerWindows(4096, _has_window, also_reads=("sliding_window_pattern",)),
        Same("final_logit_softcapping", "final_logit_softcapping", float),
    ),
    weights=gemma.WEIGHTS,
    biases=gemma.BIASES,
    ignored=("attn_logit_softcapping",),
    wrappers=(Wrapper("gemma3", tied=True, text_settings=(_NO_CAP,)),),
    classifier="Gemma3TextForSequenceClassification",
)
