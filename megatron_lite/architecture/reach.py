"""The settings that say how far a model sees. They shape no tensor, so a run may change them and keep all its state."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from megatron_lite.architecture.config import TransformerConfig

REACH_SETTINGS = (
    "max_position_embeddings",
    "rotary_base",
    "rope_scaling_type",
    "rope_scaling_factor",
    "rope_original_max_position_embeddings",
    "rope_low_freq_factor",
    "rope_high_freq_factor",
    "yarn_beta_slow",
    "yarn_beta_fast",
    "yarn_attention_factor",
    "yarn_correction_range_round_to_int",
    "longrope_short_factors",
    "longrope_long_factors",
    "longrope_attention_factor",
    "window_size",
    "window_attn_skip_freq",
    "window_rotary_base",
    "window_rope_scaling",
    # Latent attention's own.
    "rope_type",
    "rotary_scaling_factor",
    "original_max_position_embeddings",
    "mscale",
    "mscale_all_dim",
)


def with_reach_of(model: TransformerConfig, other: TransformerConfig, names: Iterable[str]) -> TransformerConfig:
    """A copy of `model` with `other`'s values of those `names` that are among `REACH_SETTINGS`."""
    model = copy.copy(model)
    for name in set(names).intersection(REACH_SETTINGS):
        is_table_length = name == "max_position_embeddings" and model.position_embedding_type == "learned_absolute"
        if not is_table_length and model.setting(name) != other.setting(name):
            model.set_setting(name, other.setting(name))
    return model
