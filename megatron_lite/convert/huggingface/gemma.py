"""The rows that Gemma 2 and Gemma 3 share."""

from __future__ import annotations

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import OURS, THEIRS
from megatron_lite.convert.huggingface.family import Activation, Only, Setting, Values, Weight

FIXED = {**decoder.FIXED, "norm_placement": "sandwich", "layernorm_zero_centered_gamma": True, "scale_embeddings": True}
BIASES = {"qkv": "attention_bias", "projection": "attention_bias"}
# Their post_attention_layernorm follows attention. Llama's, of the same name, precedes the MLP.
WEIGHTS = decoder.weights_with(
    Weight(f"{OURS}.post_attention_layernorm.weight", f"{THEIRS}.post_attention_layernorm.weight"),
    Weight(f"{OURS}.pre_mlp_layernorm.weight", f"{THEIRS}.pre_feedforward_layernorm.weight"),
    Weight(f"{OURS}.post_mlp_layernorm.weight", f"{THEIRS}.post_feedforward_layernorm.weight"),
)


class QueryScale:
    """Scores are divided by the square root of a whole number, which need not be the size of a head."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        scalar = file.count("query_pre_attn_scalar", 256)
        return {"softmax_scale": None if scalar == ours["kv_channels"] else scalar**-0.5}

    def write(self, config: TransformerConfig) -> Values:
        scalar = max(round(config.softmax_scale**-2), 1) if config.softmax_scale else config.kv_channels
        return {"query_pre_attn_scalar": scalar}


def settings(*, vocabulary: int, positions: int, rope: Setting | None = None) -> tuple[Setting, ...]:
    return (
        *decoder.settings(
            vocabulary=vocabulary,
            ffn=9216,
            positions=positions,
            hidden=2304,
            layers=26,
            heads=8,
            kv_heads=4,
            head_size=256,
            tied=True,
            activation=Activation("hidden_activation", "gelu_pytorch_tanh"),
            rope=rope,
        ),
        decoder.HeadsDivideWidth(),
        QueryScale(),
        Only("use_bidirectional_attention", False),
    )
