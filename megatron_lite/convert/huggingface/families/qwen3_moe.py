"""Qwen3-MoE: a Qwen3 with experts in some or all layers."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Same, Values


class ExpertLayers:
    """Their period counts layers from 1, and ours from 0, so both sides list the layers instead."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        step, dense = file.get("decoder_sparse_step", int, 1), file.get("mlp_only_layers", list, [])
        if step == 0:
            file.refuse("decoder_sparse_step", "It must be at least 1.")
        pattern = tuple(int(layer not in dense and (layer + 1) % step == 0) for layer in range(ours["num_layers"]))
        return {"moe_layer_freq": 1 if all(pattern) else pattern}

    def write(self, config: TransformerConfig) -> Values:
        dense = [layer for layer in range(config.num_layers) if not config.is_moe_layer(layer)]
        return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fixed={**decoder.FIXED, "qk_layernorm": True},
    settings=(
        *decoder.settings(vocabulary=151936, ffn=6144, positions=32768, hidden=2048, layers=24, kv_heads=4),
        decoder.Window(4096, switched=True),
        Same("num_experts", "num_moe_experts", int, 128, alias="num_local_experts"),
        Same("moe_intermediate_size", "moe_ffn_hidden_size", int, 768),
        decoder.Routing(8, switch="norm_topk_prob"),
        ExpertLayers(),
    ),
    weights=(*decoder.WEIGHTS, *decoder.expert_weights("mlp", gate="gate_proj", up="up_proj", down="down_proj")),
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    preference=-1,
    common=True,
)
