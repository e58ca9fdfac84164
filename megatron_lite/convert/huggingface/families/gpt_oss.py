"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped GLU."""

from __future__ import annotations

import warnings

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import OURS, THEIRS
from megatron_lite.convert.huggingface.family import Family, Only, Same, Values, Weight, with_bias
from megatron_lite.convert.huggingface.rope import Rope

_ROPE = Rope(150000.0)
_DEFAULT_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class _YarnByDefault:
    """In this family, a file that names no scaling has the published models' YaRN."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        if not file.values.get("rope_scaling") and file.values.get("rope_parameters") is None:
            file = ConfigFile({**file.values, "rope_parameters": _DEFAULT_YARN}, file.name)
        return _ROPE.read(file, ours)

    def write(self, config: TransformerConfig) -> Values:
        return _ROPE.write(config)


class _SecondNames:
    """The published files repeat two settings under the names of OpenAI's own code. `transformers` ignores those."""

    also_reads = ("initial_context_length",)

    def read(self, file: ConfigFile, ours: Values) -> Values:
        for key, value in self._values(ours).items():
            if file.get(key, int, value) != value:
                warnings.warn(
                    f"{file.name} has {key} = {file.values[key]}, but its other keys make that {value}. As in "
                    "transformers, they win.",
                    stacklevel=2,
                )
        return {}

    def write(self, config: TransformerConfig) -> Values:
        return self._values(config.architecture())

    @staticmethod
    def _values(ours: Values) -> Values:
        values = {"experts_per_token": ours["moe_router_topk"]}
        if ours["rope_scaling_type"] == "yarn":
            values["initial_context_length"] = ours["rope_original_max_position_embeddings"]
        return values


def _stacked(ours: str, theirs: str, part: tuple[int, int] = (0, 1)) -> list[Weight]:
    """Their weights are `[experts, in, out]`, and gate and up take turns along the outputs."""
    ours = f"{OURS}.mlp.experts.{{}}.{ours}"
    theirs = f"{THEIRS}.mlp.experts.{theirs}"
    alternating = part[1] > 1
    return [
        Weight(f"{ours}.weight", theirs, part, transposed=True, stacked=True, alternating=alternating),
        Weight(f"{ours}.bias", f"{theirs}_bias", part, stacked=True, alternating=alternating),
    ]


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    fixed={
        **decoder.FIXED,
        "activation_func": "quick_gelu",
        "glu_linear_offset": 1.0,
        "softmax_type": "learnable",
        "add_router_bias": True,
    },
    settings=(
        *decoder.settings(
            vocabulary=201088,
            ffn=2880,
            positions=131072,
            hidden=2880,
            layers=36,
            heads=64,
            kv_heads=8,
            head_size=64,
            epsilon=1e-5,
            ffn_field="moe_ffn_hidden_size",
            # Its experts never look at this key.
            activation=Only("hidden_act", "silu"),
            rope=_YarnByDefault(),
        ),
        decoder.LayerWindows(128, lambda _, layer: layer % 2 == 0),
        Same("num_local_experts", "num_moe_experts", int, 128, alias="num_experts"),
        decoder.Routing(4),
        Same("swiglu_limit", "activation_func_clamp_value", float, 7.0),
        Only("swiglu_alpha", 1.702),
        _SecondNames(),
    ),
    weights=(
        *decoder.WEIGHTS,
        Weight(f"{OURS}.self_attention.softmax_offset", f"{THEIRS}.self_attn.sinks"),
        *with_bias(f"{OURS}.mlp.router", f"{THEIRS}.mlp.router"),
        *_stacked("linear_fc1.gate", "gate_up_proj", part=(0, 2)),
        *_stacked("linear_fc1.up", "gate_up_proj", part=(1, 2)),
        *_stacked("linear_fc2", "down_proj"),
    ),
    biases={"qkv": "attention_bias", "projection": "attention_bias", "mlp": None},
    biased_by_default=True,
    classifier="GptOssForSequenceClassification",
)
