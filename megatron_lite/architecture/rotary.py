"""The frequencies of rotary position embeddings (RoPE)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.requirements import require


@dataclass(frozen=True, kw_only=True)
class RotarySpec:
    """Pair j of a head turns by `position x frequencies[j]`, and is scaled by `gain`.

    With LongRoPE, every token of a sequence that is longer than `short_length` has `long_frequencies` instead.
    """

    frequencies: tuple[float, ...]
    gain: float
    interleaved: bool
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None

    @property
    def channels(self) -> int:
        return 2 * len(self.frequencies)


def rotary_spec(
    model: TransformerConfig, channels: int, *, base: float | None = None, stretched: bool = True
) -> RotarySpec:
    """The model's RoPE over `channels` of a head. A layer may have its own `base`, or go without the scaling."""
    base = base or model.rotary_base
    scaling = model.rope_scaling_type if stretched else "none"
    if scaling == "longrope":
        return _longrope_spec(model, channels, base)
    factor = model.rope_scaling_factor
    pairs = channels // 2
    frequencies = []
    for pair in range(pairs):
        frequency = base ** (-pair / pairs)
        if scaling == "none" or factor == 1:
            kept = 1.0
        elif scaling == "llama3":
            kept = _llama3_ramp(model, frequency)
        elif scaling == "yarn":
            kept = _yarn_ramp(model, pair, channels, base)
        else:
            kept = 0.0
        kept = min(max(kept, 0.0), 1.0)
        frequencies.append(frequency * (kept + (1 - kept) / factor))
    gain = 1.0
    if scaling == "yarn":
        gain = model.yarn_attention_factor or 1 + 0.1 * math.log(factor)
    return RotarySpec(frequencies=tuple(frequencies), gain=gain, interleaved=model.rotary_interleaved)


def _longrope_spec(model: TransformerConfig, channels: int, base: float) -> RotarySpec:
    """arXiv 2402.13753."""
    pairs = channels // 2
    length = model.rope_original_max_position_embeddings
    require(length > 1, "With longrope, --rope-original-max-position-embeddings must be at least 2.")

    def slowed(flag: str, factors: tuple[float, ...]) -> tuple[float, ...]:
        require(
            len(factors) == pairs,
            f"{flag} has {len(factors)} numbers. Give one for each of the {pairs} pairs of channels that RoPE rotates.",
        )
        return tuple(base ** (-pair / pairs) / factor for pair, factor in enumerate(factors))

    usual_gain = math.sqrt(1 + math.log(model.rope_scaling_factor) / math.log(length))
    return RotarySpec(
        frequencies=slowed("--longrope-short-factors", model.longrope_short_factors),
        long_frequencies=slowed("--longrope-long-factors", model.longrope_long_factors),
        short_length=length,
        gain=model.longrope_attention_factor or usual_gain,
        interleaved=model.rotary_interleaved,
    )


# A ramp is 1 or more where a pair keeps its frequency, and 0 or less where it is slowed by the whole factor.


def _llama3_ramp(model: TransformerConfig, frequency: float) -> float:
    turns = model.rope_original_max_position_embeddings * frequency / math.tau
    return (turns - model.rope_low_freq_factor) / (model.rope_high_freq_factor - model.rope_low_freq_factor)


def _yarn_ramp(model: TransformerConfig, pair: int, channels: int, base: float) -> float:
    """arXiv 2309.00071."""

    def pair_that_turns(turns: float) -> float:
        length = model.rope_original_max_position_embeddings
        return channels * math.log(length / (turns * math.tau)) / (2 * math.log(base))

    first = max(pair_that_turns(model.yarn_beta_fast), 0)
    last = min(pair_that_turns(model.yarn_beta_slow), channels - 1)
    if model.yarn_correction_range_round_to_int:
        first = math.floor(first)
        last = math.ceil(last)
    return 1 - (pair - first) / ((last - first) or 1e-3)
