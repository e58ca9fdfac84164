"""Granite: a Llama with four multipliers."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Same, Values


class Scales:
    """`attention_multiplier` replaces the usual scale of the scores, and `logits_scaling` divides."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        for key in ("attention_multiplier", "logits_scaling"):
            if file.get(key, float, 1.0) <= 0:
                file.refuse(key, "It must be positive.")
        return {
            "softmax_scale": file.get("attention_multiplier", float, 1.0),
            "logit_multiplier": 1 / file.get("logits_scaling", float, 1.0),
        }

    def write(self, config: TransformerConfig) -> Values:
        return {
            "attention_multiplier": float(config.softmax_scale or config.kv_channels**-0.5),
            # The reciprocal of a reciprocal may be off in its last digit.
            "logits_scaling": float(f"{1 / config.logit_multiplier:.15g}"),
        }


FAMILY = Family(
    "granite",
    "GraniteForCausalLM",
    fixed=decoder.FIXED,
    settings=(
        *decoder.settings(vocabulary=32000, ffn=11008, positions=2048),
        Same("embedding_multiplier", "embedding_multiplier", float, 1.0),
        Same("residual_multiplier", "residual_multiplier", float, 1.0),
        Scales(),
    ),
    weights=decoder.WEIGHTS,
    biases={"qkv": "attention_bias", "projection": "attention_bias", "mlp": "mlp_bias"},
)
