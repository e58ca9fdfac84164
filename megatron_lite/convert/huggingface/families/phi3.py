"""Phi-3 and Phi-4: a Mistral with fused projections, which may rotate a part of each head, with LongRoPE."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import OURS, THEIRS
from megatron_lite.convert.huggingface.family import Family, Only, Values, Weight
from megatron_lite.convert.huggingface.rope import Rope, rope_key

_LENGTH = "original_max_position_embeddings"
_FACTORS = {"short_factor": "longrope_short_factors", "long_factor": "longrope_long_factors"}
_PLAIN = Rope(default_share=1.0)
_QKV = f"{OURS}.self_attention.linear_qkv"


class LongRope:
    """Plain RoPE or LongRoPE, which older files of this family call su or yarn. It has no other scaling."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        key = rope_key(file)
        rope = file.inside(key)
        type_key = "rope_type" if "rope_type" in rope.values else "type"
        kind = rope.get(type_key, str, "default")
        if kind == "default":
            return _PLAIN.read(file, ours)
        if kind not in ("longrope", "su", "yarn"):
            rope.refuse(type_key, "This family has plain RoPE and longrope.")
        if ours["kv_channels"] not in (None, ours["hidden_size"] // ours["num_attention_heads"]):
            file.refuse("head_dim", "With longrope, transformers needs the heads to make up hidden_size.")
        rest = {name: value for name, value in rope.values.items() if name not in _FACTORS} | {"rope_type": "default"}
        values = _PLAIN.read(ConfigFile({**file.values, key: rest}, file.name), ours)
        for theirs, name in _FACTORS.items():
            factors = rope.get(theirs, list, [])
            if not factors or not all(type(factor) in (int, float) and 0 < factor < 1e9 for factor in factors):
                rope.refuse(theirs, "It must list a positive number for each pair of rotated channels.")
            values[name] = tuple(map(float, factors))
        # The class's own key overrides the one beside the factors, even at its default.
        length = file.get(_LENGTH, int, 4096)
        if length < 2:
            file.refuse(_LENGTH, "It must be at least 2.")
        return values | {
            "rope_scaling_type": "longrope",
            "rope_original_max_position_embeddings": length,
            "rope_scaling_factor": max(rope.get("factor", float, ours["max_position_embeddings"] / length), 1.0),
            "longrope_attention_factor": rope.get("attention_factor", float),
        }

    def write(self, config: TransformerConfig) -> Values:
        longest = config.max_position_embeddings or 4096
        theirs: Values = _PLAIN.write(config) | {_LENGTH: longest}
        if config.rope_scaling_type != "longrope":
            return theirs
        length = config.rope_original_max_position_embeddings
        scaling: Values = {"type": "longrope"} | {key: list(getattr(config, name)) for key, name in _FACTORS.items()}
        # transformers 4 accepts only the three keys above, so these are written only where they are needed.
        if config.rope_scaling_factor != max(longest / length, 1.0):
            scaling["factor"] = float(config.rope_scaling_factor)
        if config.longrope_attention_factor:
            scaling["attention_factor"] = float(config.longrope_attention_factor)
        parameters = theirs["rope_parameters"] | scaling | {"rope_type": "longrope", _LENGTH: length}
        return theirs | {_LENGTH: length, "rope_scaling": scaling, "rope_parameters": parameters}


FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    fixed=decoder.FIXED,
    settings=(
        *decoder.settings(vocabulary=32064, ffn=8192, positions=4096, hidden=3072, epsilon=1e-5, rope=LongRope()),
        decoder.Window(None),
        # Of the code that Phi-4 was published with.
        Only("full_attn_mod", 1),
        Only("interpolate_factor", 1),
        Only("lm_head_bias", False),
    ),
    weights=decoder.weights_with(
        Weight(f"{_QKV}.query.weight", f"{THEIRS}.self_attn.qkv_proj.weight", part=(0, 3)),
        Weight(f"{_QKV}.key.weight", f"{THEIRS}.self_attn.qkv_proj.weight", part=(1, 3)),
        Weight(f"{_QKV}.value.weight", f"{THEIRS}.self_attn.qkv_proj.weight", part=(2, 3)),
        Weight(f"{OURS}.mlp.linear_fc1.gate.weight", f"{THEIRS}.mlp.gate_up_proj.weight", part=(0, 2)),
        Weight(f"{OURS}.mlp.linear_fc1.up.weight", f"{THEIRS}.mlp.gate_up_proj.weight", part=(1, 2)),
    ),
    published_class="modeling_phi3.Phi3ForCausalLM",
    classifier="Phi3ForSequenceClassification",
)
