"""The rows that Qwen3-Next and Qwen3.5 share: gated delta nets, with gated attention in every few layers."""

from __future__ import annotations

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import FULL, OURS, THEIRS
from megatron_lite.convert.huggingface.family import Only, Same, Setting, Values, Weight
from megatron_lite.convert.huggingface.rope import Rope

LINEAR = "linear_attention"
FIXED = {**decoder.FIXED, "qk_layernorm": True, "layernorm_zero_centered_gamma": True, "attention_output_gate": True}
BIASES = {"qkv": "attention_bias", "projection": "attention_bias"}

_SIZES = (
    Same("linear_num_key_heads", "linear_num_key_heads", int, 16),
    Same("linear_num_value_heads", "linear_num_value_heads", int, 32),
    Same("linear_key_head_dim", "linear_key_head_dim", int, 128),
    Same("linear_value_head_dim", "linear_value_head_dim", int, 128),
    Same("linear_conv_kernel_dim", "linear_conv_kernel_dim", int, 4),
)


class DeltaNets:
    """Which layers are delta nets, and their sizes."""

    # The state is always kept in fp32.
    also_reads = ("full_attention_interval", "mamba_ssm_dtype")

    def read(self, file: ConfigFile, ours: Values) -> Values:
        pattern = self._pattern(file, ours["num_layers"])
        if not any(pattern):
            return {}
        if ours["activation_func"] != "silu":
            file.refuse("hidden_act", "The delta net's convolution would take it too, and that has only silu.")
        period = pattern.index(0) + 1 if 0 in pattern else len(pattern) + 1
        is_periodic = pattern == _periodic(period, len(pattern))
        values = {"experimental_attention_variant": "gdn", "linear_attention_freq": period if is_periodic else pattern}
        for row in _SIZES:
            values |= row.read(file, ours)
        return values

    def write(self, config: TransformerConfig) -> Values:
        kinds = [config.kind_of("mixer", layer).name for layer in range(config.num_layers)]
        theirs: Values = {"layer_types": [LINEAR if kind == "gated_delta_net" else FULL for kind in kinds]}
        for row in _SIZES:
            theirs |= row.write(config)
        return theirs

    def _pattern(self, file: ConfigFile, layers: int) -> tuple[int, ...]:
        if file.get("layer_types", list) is None:
            return _periodic(file.count("full_attention_interval", 4), layers)
        return tuple(map(int, file.marked_layers("layer_types", layers, marked=LINEAR, other=FULL)))


def _periodic(period: int, layers: int) -> tuple[int, ...]:
    return tuple(int((layer + 1) % period != 0) for layer in range(layers))


def settings(*, vocabulary: int, hidden: int, ffn: int, layers: int, kv_heads: int) -> tuple[Setting, ...]:
    """The arguments are the defaults of the family's class in `transformers`."""
    # M-RoPE gives each section of a head the position along one axis of an image. In text, all three are the same.
    rope = Rope(default_share=0.25, idle_keys=("mrope_section", "mrope_interleaved"))
    return (
        *decoder.settings(
            vocabulary=vocabulary,
            hidden=hidden,
            ffn=ffn,
            layers=layers,
            positions=32768,
            heads=16,
            kv_heads=kv_heads,
            head_size=256,
            rope=rope,
        ),
        DeltaNets(),
        Only("attn_output_gate", True),
        Only("output_gate_type", "swish"),
        Only("mtp_use_dedicated_embeddings", False),
    )


def expert_settings(*, experts: int) -> tuple[Setting, ...]:
    return (
        Same("num_experts", "num_moe_experts", int, experts),
        Same("moe_intermediate_size", "moe_ffn_hidden_size", int, 512),
        Same("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", int, 512),
    )


def input_weights(theirs: str, *parts: str, by_key_head: bool = False) -> list[Weight]:
    """Parts of a delta net's input projection that they join in one tensor."""
    groups = (lambda config: config.setting("linear_num_key_heads")) if by_key_head else None
    return [
        Weight(f"{_OURS}.linear_in.{part}.weight", f"{_THEIRS}.{theirs}.weight", (index, len(parts)), groups=groups)
        for index, part in enumerate(parts)
    ]


_OURS = f"{OURS}.self_attention"
_THEIRS = f"{THEIRS}.linear_attn"
WEIGHTS = decoder.weights_with(
    *(
        Weight(
            f"{_OURS}.linear_qkv.{part}.{tensor}",
            f"{THEIRS}.self_attn.q_proj.{tensor}",
            (index, 2),
            groups=lambda config: config.num_attention_heads,
        )
        for index, part in enumerate(("query", "output_gate"))
        for tensor in ("weight", "bias")
    ),
    *(
        Weight(f"{_OURS}.conv1d.{part}.weight", f"{_THEIRS}.conv1d.weight", (index, 3), unit_dim=True)
        for index, part in enumerate(("query", "key", "value"))
    ),
    Weight(f"{_OURS}.A_log", f"{_THEIRS}.A_log"),
    Weight(f"{_OURS}.dt_bias", f"{_THEIRS}.dt_bias"),
    Weight(f"{_OURS}.out_norm.weight", f"{_THEIRS}.norm.weight"),
    Weight(f"{_OURS}.linear_out.weight", f"{_THEIRS}.out_proj.weight"),
)
QWEN3_5_WEIGHTS = (
    *WEIGHTS,
    *input_weights("in_proj_qkv", "query", "key", "value"),
    *input_weights("in_proj_z", "gate"),
    *input_weights("in_proj_b", "beta"),
    *input_weights("in_proj_a", "decay"),
)
EXPERT_WEIGHTS = (
    *decoder.expert_weights("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    *decoder.SHARED_EXPERT_WEIGHTS,
)
