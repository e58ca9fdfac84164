"""SmolLM3: a Llama that leaves RoPE out of some layers."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Values


def _lacks_rope(file: ConfigFile, layer: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for a layer with RoPE."""
    listed = file.get("no_rope_layers", list)
    if listed is not None:
        if layer >= len(listed) or listed[layer] not in (0, 1):
            file.refuse("no_rope_layers", "It must have a 0 or a 1 for each layer.")
        return not listed[layer]
    return (layer + 1) % file.count("no_rope_layer_interval", 4) == 0


class RopeLayers:
    also_reads = ("no_rope_layer_interval",)

    def read(self, file: ConfigFile, ours: Values) -> Values:
        lacking = [_lacks_rope(file, layer) for layer in range(ours["num_layers"])]
        if not any(lacking):
            return {}
        return {"no_rope_freq": decoder.period_of(lacking) or tuple(map(int, lacking))}

    def write(self, config: TransformerConfig) -> Values:
        return {"no_rope_layers": [int(config.has_rope(layer)) for layer in range(config.num_layers)]}


FAMILY = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    fixed=decoder.FIXED,
    settings=(
        *decoder.settings(
            vocabulary=128256,
            ffn=11008,
            positions=32768,
            hidden=2048,
            layers=36,
            heads=16,
            kv_heads=4,
            rope_base=2e6,
            tied=True,
        ),
        RopeLayers(),
        decoder.LayerWindows(None, _lacks_rope, switched=True),
    ),
    weights=decoder.WEIGHTS,
    biases={"qkv": "attention_bias", "projection": "attention_bias", "mlp": "mlp_bias"},
    preference=-1,
    classifier="SmolLM3ForSequenceClassification",
)
