"""Refuses the settings that an inference engine would silently ignore."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError

COMMON_SETTINGS = frozenset(
    """
    num_layers hidden_size num_attention_heads vocab_size ffn_hidden_size kv_channels num_query_groups
    normalization layernorm_epsilon layernorm_zero_centered_gamma activation_func gated_linear_unit
    add_bias_linear add_qkv_bias qk_layernorm share_embeddings_and_output_weights
    apply_residual_connection_post_layernorm window_size
    position_embedding_type max_position_embeddings rotary_base rotary_percent rotary_interleaved
    rope_scaling_type rope_scaling_factor rope_original_max_position_embeddings rope_low_freq_factor
    rope_high_freq_factor yarn_beta_slow yarn_beta_fast yarn_attention_factor
    num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk
    moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_enable_expert_bias
    """.split()  # noqa: SIM905
)
"""What every format writes, folds into the weights or refuses. A new setting goes in the `SETTINGS` of each format
that learns it, so that the others go on refusing it."""
_COMMON_SCALINGS = ("none", "linear", "llama3", "yarn")
_STANDARD_KINDS = ("attention", "mlp", "moe")


@dataclass(frozen=True)
class Limits:
    """Checks `config` for `engine`, which is the subject of each message."""

    engine: str
    config: TransformerConfig

    def refuse(
        self, setting: str, reason: str, way_out: str = "Use --format hf or --format megatron instead."
    ) -> NoReturn:
        raise ConfigError(
            f"{self.engine} cannot express {setting} = {json.dumps(self._value(setting))}: {reason}. {way_out}"
        )

    def require(self, **allowed: tuple[Any, ...]) -> None:
        """Each named setting must have one of its values."""
        for setting, values in allowed.items():
            if self._value(setting) not in values:
                self.refuse(setting, f"it needs {' or '.join(map(json.dumps, values))}")

    def require_known(self, more: Collection[str] = ()) -> None:
        """The model must be what `COMMON_SETTINGS` and `more` alone make of it."""
        values = self.config.architecture()
        known = TransformerConfig()
        known.adopt_architecture({name: values[name] for name in values if name in COMMON_SETTINGS or name in more})
        if self.config.position_embedding_type == "rope" and self.config.rope_scaling_type not in _COMMON_SCALINGS:
            self.refuse("rope_scaling_type", "it does not know this scaling", "Try --format hf.")
        for kind in self.config.kinds():
            if kind.name not in _STANDARD_KINDS:
                raise ConfigError(
                    f"The export for {self.engine} does not write the {kind.role} {kind.name}. Try --format hf, if a "
                    "family has it."
                )
        for name in differing_settings(self.config, known):
            raise ConfigError(
                f"The export for {self.engine} does not write {name} = {json.dumps(self._value(name))}. Try --format "
                f"hf, or a model with {json.dumps(known.setting(name))}."
            )

    def require_plain_attention(self) -> None:
        self.require(apply_residual_connection_post_layernorm=(False,))
        window = self.config.window_size
        length = self.config.max_position_embeddings
        if window and not (length and window[0] + 1 >= length):
            self.refuse("window_size", "each token would attend to all earlier ones")

    def require_llama_block(self) -> None:
        self.require(
            normalization=("RMSNorm",),
            gated_linear_unit=(True,),
            activation_func=("silu",),
            position_embedding_type=("rope",),
            rotary_percent=(1.0,),
        )
        self.require_plain_attention()
        if self.config.num_moe_experts:
            self.require(
                moe_router_score_function=("softmax",),
                moe_router_topk_scaling_factor=(None, 1.0),
                moe_router_enable_expert_bias=(False,),
                moe_shared_expert_intermediate_size=(None,),
            )

    def _value(self, setting: str) -> Any:
        return self.config.architecture()[setting]
