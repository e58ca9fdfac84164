"""Megatron-LM's `args` as our model settings, and back."""

from __future__ import annotations

import math
import reprlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.architecture.syntax import parse_layer_pattern
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.allow_list import is_off, warn_of_guesses
from megatron_lite.convert.megatron.harmless import is_harmless
from megatron_lite.convert.megatron.pickles import Placeholder
from megatron_lite.errors import CheckpointError
from megatron_lite.models.omissions import Omissions, describe_names

VOCABULARY_MULTIPLE = 128

# Our field, its type, and its names in `args` where they differ. Releases disagree, so all are read and written.
_SHARED: list[tuple[str, type, tuple[str, ...]]] = [
    ("num_layers", int, ("num_layers", "encoder_num_layers")),
    ("hidden_size", int, ()),
    ("num_attention_heads", int, ()),
    ("ffn_hidden_size", int, ()),
    ("kv_channels", int, ()),
    ("normalization", str, ()),
    ("layernorm_epsilon", float, ("norm_epsilon", "layernorm_epsilon")),
    ("layernorm_zero_centered_gamma", bool, ("apply_layernorm_1p", "layernorm_zero_centered_gamma")),
    ("add_bias_linear", bool, ()),
    ("add_qkv_bias", bool, ()),
    ("qk_layernorm", bool, ()),
    ("softmax_scale", float, ()),
    ("window_size", tuple, ()),
    ("position_embedding_type", str, ()),
    ("max_position_embeddings", int, ()),
    ("rotary_base", float, ()),
    ("rotary_percent", float, ()),
    ("rotary_interleaved", bool, ()),
    ("rope_scaling_factor", float, ()),
    ("num_moe_experts", int, ("num_experts",)),
    ("moe_ffn_hidden_size", int, ()),
    ("moe_shared_expert_intermediate_size", int, ()),
    ("moe_shared_expert_gate", bool, ()),
    ("moe_router_topk", int, ()),
    ("moe_router_score_function", str, ()),
    ("moe_router_pre_softmax", bool, ()),
    ("moe_router_topk_scaling_factor", float, ()),
    ("moe_router_enable_expert_bias", bool, ()),
]

# What `Arguments.model` reads besides.
_READ = {name for field, _, names in _SHARED for name in names or [field]}
_READ |= {"group_query_attention", "num_query_groups", "untie_embeddings_and_output_weights", "moe_layer_freq"}
_READ |= {"use_legacy_models", "use_mcore_models", "apply_residual_connection_post_layernorm", "disable_bias_linear"}
_READ |= {"activation_func", "gated_linear_unit", "swiglu", "squared_relu", "openai_gelu", "use_te_activation_func"}
_READ |= {"use_rotary_position_embeddings", "add_position_embedding", "use_rope_scaling"}
_READ |= {"rotary_seq_len_interpolation_factor", "window_attn_skip_freq", "no_rope_freq"}

_ACTIVATIONS = {name: name for name in ("gelu", "silu", "relu", "squared_relu")} | {"fast_gelu": "gelu_tanh"}
# The others, such as Sinkhorn's, choose other experts.
_BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")

# An arg that is neither read nor harmless is refused when it is set. For these, the refusal can say what we lack.
_UNSUPPORTED = {
    "multi_latent_attention": "multi-latent attention",
    "experimental_attention_variant": "another kind of attention",
    "linear_attention_type": "linear attention",
    "attention_output_gate": "gated attention",
    "qk_l2_norm": "L2-normalised queries and keys",
    "mtp_num_layers": "multi-token prediction",
    "is_hybrid_model": "Mamba layers",
    "hybrid_override_pattern": "Mamba layers",
    "hybrid_layer_pattern": "Mamba layers",
    "heterogeneous_layers_config_path": "layers of different sizes",
    "heterogeneous_layers_config_encoded_json": "layers of different sizes",
    "decoder_num_layers": "an encoder and a decoder",
    "retro_add_retriever": "retrieval",
    "spec": "a custom layer spec",
    "use_mup": "maximal-update scaling",
    "quick_geglu": "the quick GeGLU activation",
    "glu_linear_offset": "an offset in the gated activation",
    "activation_func_clamp_value": "a clamped activation",
    "moe_router_group_topk": "routing within groups of experts",
    "moe_router_topk_limited_devices": "routing within groups of experts",
    "moe_expert_capacity_factor": "experts that drop tokens",
    "moe_apply_probs_on_input": "routing weights on the experts' inputs",
    "moe_latent_size": "experts in a latent space",
    "attn_logit_softcapping": "capped attention scores",
    "activation_func_tanh_clamp_scale": "a clamped activation",
    "activation_func_tanh_clamp_scale_linear": "a clamped activation",
    "moe_mlp_glu_interleave_size": "gate and up rows that alternate",
    "moe_shared_expert_glu_interleave_size": "gate and up rows that alternate",
    "moe_shortcut_connection": "experts that read the layer before",
    "moe_num_hash_layers": "routing by token id",
    "moe_router_force_load_balancing": "random routing",
    "moe_router_force_biased": "random routing",
    "moe_expert_rank_capacity_factor": "experts that drop tokens",
    "moe_token_dropping": "experts that drop tokens",
    "heterogeneous_block_specs": "layers of different sizes",
    "enable_mhc_connections": "several residual streams",
    "wide_residual": "several residual streams",
    "wide_residual_num_streams": "several residual streams",
    "enable_gpt_oss": "gpt-oss's layers",
    "export_qk_l2_norm": "L2-normalised queries and keys",
    "export_moe_apply_probs_on_input": "routing weights on the experts' inputs",
    "softmax_type": "attention sinks",
    "moe_router_load_balancing_type": "another way to choose experts",
    "model_class": "a class that may change the model in code",
}
_LLAMA3_FIXED = {"rope_original_max_position_embeddings": 8192, "rope_low_freq_factor": 1, "rope_high_freq_factor": 4}
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80  # Room for a class's import path.


class Arguments:
    """The `args` of the checkpoint in `folder`, each value checked as it is read."""

    def __init__(self, values: Mapping[str, Any], folder: Path) -> None:
        self._values = {str(name): value for name, value in values.items()}
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self._values.get(name)) is None:
            return default
        if kind is tuple and isinstance(value, list | tuple) and all(type(item) is int for item in value):
            return tuple(value)
        number = type(value) in (int, float) and abs(value) < 2**53
        if (kind is float and number) or (kind is int and number and value == int(value)):
            return kind(value)
        if kind in (bool, str) and type(value) is kind:
            return value
        raise CheckpointError(
            f"In {self._folder}, args.{name} is not a usable {kind.__name__}. Restore the checkpoint from a copy, "
            "or describe the whole model with --config FILE.yaml."
        )

    def _refuse(self, name: str, meaning: str) -> CheckpointError:
        return CheckpointError(
            f"{self._folder} sets {name} to {reprlib.repr(self._values[name])}, and megatron_lite does not have "
            f"{meaning}. To take the weights into a model that differs, describe the whole of it with "
            "--config FILE.yaml."
        )

    def model(self) -> TransformerConfig:
        """The architecture but for the vocabulary, which `args` may not know."""
        if self.get("position_embedding_type", str, "none") not in ("learned_absolute", "rope", "none"):
            raise self._refuse("position_embedding_type", "Megatron's form of these positions")
        get = self.get
        config = TransformerConfig()
        for field, kind, names in _SHARED:
            values = [value for name in names or [field] if (value := get(name, kind)) is not None]
            if values:
                setattr(config, field, any(values) if kind is bool else values[0])
        if "add_bias_linear" not in self and get("disable_bias_linear", bool):
            config.add_bias_linear = False
        if config.window_size is not None and len(config.window_size) != 2:
            raise self._refuse("window_size", "a window that is not LEFT,0")
        if get("group_query_attention", bool):
            config.num_query_groups = get("num_query_groups", int, 1)
        config.share_embeddings_and_output_weights = not get("untie_embeddings_and_output_weights", bool)
        config.moe_layer_freq = self._layer_pattern("moe_layer_freq", default=1)
        config.window_attn_skip_freq = self._layer_pattern("window_attn_skip_freq") if config.window_size else None
        if not config.moe_shared_expert_intermediate_size:
            config.moe_shared_expert_gate = False
        self._read_positions(config)
        if config.position_embedding_type == "rope":
            config.no_rope_freq = self._layer_pattern("no_rope_freq") or None

        # megatron-core accepts --openai-gelu and --apply-residual-connection-post-layernorm, and ignores both.
        legacy = get("use_legacy_models", bool, not (get("use_mcore_models", bool) or "ckpt_format" in self._values))
        config.apply_residual_connection_post_layernorm = legacy and get(
            "apply_residual_connection_post_layernorm", bool, False
        )
        config.gated_linear_unit = get("swiglu", bool, False) or get("gated_linear_unit", bool, False)
        config.activation_func = self._activation(config, legacy=legacy)
        return config

    def account_for_the_rest(self, omissions: Omissions) -> None:
        """Refuse each arg that `model` does not read and that might shape the model, unless it may be left out."""
        omissions.allow(
            self.unsupported(),
            lambda names: (
                f"{self._folder} sets what the import cannot take over: {self.describe(names)}. "
                "Its weights may compute something else without that."
            ),
        )
        # No flag makes an object: a script has attached it.
        guessed = [name for name, value in self._unread().items() if is_off(value) or _is_object(value)]
        warn_of_guesses(str(self._folder), [name for name in guessed if name not in _UNSUPPORTED])

    def unsupported(self) -> list[str]:
        return [
            name
            for name, value in self._unread().items()
            if not self._is_neutral(name, value) and (name in _UNSUPPORTED or not _is_object(value))
        ]

    def describe(self, names: list[str]) -> str:
        return describe_names(
            f"{name} = {_SHORT.repr(self._values[name])} ({_UNSUPPORTED.get(name, 'unknown')})" for name in names
        )

    def _unread(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in sorted(self._values.items())
            if value is not None and name not in _READ and (name in _UNSUPPORTED or not is_harmless(name))
        }

    def _is_neutral(self, name: str, value: Any) -> bool:
        if name == "softmax_type":
            return bool(value == "vanilla")
        if name == "moe_router_load_balancing_type":
            kinds = value if isinstance(value, list) else [value]
            return not self._values.get("num_experts") or all(kind in _BALANCING_LOSSES for kind in kinds)
        return is_off(value)

    def _activation(self, config: TransformerConfig, *, legacy: bool) -> str:
        if self.get("swiglu", bool):
            return "silu"
        if self.get("squared_relu", bool):
            return "squared_relu"
        function = self._values.get("activation_func") or "gelu"
        path = function.name if isinstance(function, Placeholder) else function
        module, _, name = path.rpartition(".") if isinstance(path, str) else ("", "", "")
        if name not in _ACTIVATIONS or module.partition(".")[0] not in ("", "torch", "megatron"):
            raise self._refuse("activation_func", "that activation")
        # The fused kernels are the tanh form. Without a gate, they need a bias.
        fused = self.get("bias_gelu_fusion", bool) and (config.add_bias_linear or config.gated_linear_unit)
        fused = fused and not self.get("use_te_activation_func", bool)
        if name == "gelu" and (fused or (legacy and self.get("openai_gelu", bool))):
            return "gelu_tanh"
        return _ACTIVATIONS[name]

    def _layer_pattern(self, name: str, default: int | None = None) -> Any:
        pattern = self._values.get(name)
        if not isinstance(pattern, str):
            return self.get(name, tuple if isinstance(pattern, list | tuple) else int, default)
        try:
            return parse_layer_pattern(pattern)
        except ValueError:
            raise self._refuse(name, "that form of pattern") from None

    def _read_positions(self, config: TransformerConfig) -> None:
        if self.get("use_rotary_position_embeddings", bool):
            config.position_embedding_type = "rope"
        elif config.position_embedding_type != "rope" and not self.get("add_position_embedding", bool, True):
            config.position_embedding_type = "none"
        if self.get("use_rope_scaling", bool):
            config.rope_scaling_type = "llama3"
        if (factor := self.get("rotary_seq_len_interpolation_factor", float, 1.0)) != 1:
            if config.rope_scaling_type != "none":
                raise self._refuse("rotary_seq_len_interpolation_factor", "linear and llama3 scaling at once")
            config.rope_scaling_type = "linear"
            config.rope_scaling_factor = factor


def _is_object(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Placeholder) for item in items)


def inexpressible(config: TransformerConfig) -> str | None:
    """The first setting that the export does not write, if there is one. Megatron-LM itself has some of them."""
    activation = config.activation
    gated = config.gated_linear_unit
    if activation not in (("silu",) if gated else ("gelu", "gelu_tanh", "squared_relu")):
        return f"--activation-func {activation} {'with' if gated else 'without'} --gated-linear-unit"
    if activation == "gelu_tanh" and (config.num_moe_experts or not config.add_bias_linear):
        return "--activation-func gelu_tanh with experts or without biases (it has only the fused bias-GELU)"
    if config.num_moe_experts and config.moe_shared_expert_intermediate_size and config.add_bias_linear:
        return "--moe-shared-expert-intermediate-size without --disable-bias-linear"
    if config.apply_residual_connection_post_layernorm:
        return "--apply-residual-connection-post-layernorm"
    scaling = config.rope_scaling_type if config.position_embedding_type == "rope" else "none"
    if scaling == "yarn":
        return "--rope-scaling-type yarn"
    for name, value in _LLAMA3_FIXED.items():
        if scaling == "llama3" and getattr(config, name) != value:
            return f"--{name.replace('_', '-')} {getattr(config, name):g} (it fixes {value})"
    return None


def padded_vocabulary(config: TransformerConfig) -> int:
    return math.ceil(config.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


def unrestored_flags(config: TransformerConfig) -> list[str]:
    """Megatron-LM's flags for those of the model's settings that its --use-checkpoint-args does not take over."""
    flags = []
    if config.layernorm_epsilon != 1e-5:
        flags.append(f"--norm-epsilon {config.layernorm_epsilon}")
    if config.layernorm_zero_centered_gamma:  # Newer releases restore it under a name that they no longer read.
        flags.append("--apply-layernorm-1p")
    if config.qk_layernorm:
        flags.append("--qk-layernorm")
    if config.window_size:
        flags.append(f"--window-size {config.window_size[0]},0")
    for name, pattern in _layer_patterns(config).items():
        if pattern:
            flags.append(f"--{name.replace('_', '-')} {shlex.quote(str(pattern).replace(' ', ''))}")
    if config.softmax_scale:
        flags.append(f"--softmax-scale {config.softmax_scale}")
    if config.moe_shared_expert_gate:
        flags.append("--moe-shared-expert-gate")
    if config.activation == "gelu" and config.add_bias_linear:
        flags.append("--no-bias-gelu-fusion")
    scaling = config.rope_scaling_type
    factor = config.rope_scaling_factor
    if config.rotary_channels and scaling == "llama3":
        flags.append(f"--use-rope-scaling --rope-scaling-factor {factor}")
    if config.rotary_channels and scaling == "linear" and factor == int(factor):
        flags.append(f"--rotary-seq-len-interpolation-factor {int(factor)}")
    return flags


def _layer_patterns(config: TransformerConfig) -> dict[str, int | list[int] | None]:
    patterns = {name: config.architecture()[name] for name in ("window_attn_skip_freq", "no_rope_freq")}
    # Megatron wants this period to divide the number of layers.
    if isinstance(config.no_rope_freq, int) and config.num_layers % config.no_rope_freq:
        patterns["no_rope_freq"] = [int(not config.has_rope(layer)) for layer in range(config.num_layers)]
    return patterns


def arguments_of(config: TransformerConfig) -> dict[str, Any]:
    """The `args` of a model that `inexpressible` passes."""
    values = {name: getattr(config, field) for field, _, names in _SHARED for name in names or [field]}
    pattern = config.moe_layer_freq if config.num_moe_experts else 1
    linear = config.rope_scaling_type == "linear"
    return values | {
        **_layer_patterns(config),
        "group_query_attention": config.num_query_groups != config.num_attention_heads,
        "num_query_groups": config.num_query_groups,
        "untie_embeddings_and_output_weights": not config.share_embeddings_and_output_weights,
        "swiglu": config.gated_linear_unit,
        "squared_relu": config.activation == "squared_relu",
        "bias_gelu_fusion": config.activation == "gelu_tanh",
        "add_position_embedding": True,
        "use_rope_scaling": config.rope_scaling_type == "llama3",
        "rotary_seq_len_interpolation_factor": config.rope_scaling_factor if linear else None,
        "moe_layer_freq": pattern if isinstance(pattern, int) else list(pattern),
        "moe_ffn_hidden_size": config.moe_ffn_hidden_size if config.num_moe_experts else None,
        "seq_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "padded_vocab_size": padded_vocabulary(config),
        "make_vocab_size_divisible_by": VOCABULARY_MULTIPLE,
        "use_legacy_models": False,
    }
