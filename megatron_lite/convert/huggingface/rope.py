"""RoPE's settings. transformers 4 has `rope_theta` and `rope_scaling`, and 5 has `rope_parameters` for both."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Only, Same, Values

_LENGTH = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_FACTOR = Same("factor", "rope_scaling_factor", float)
_ORIGINAL = Same(_LENGTH, "rope_original_max_position_embeddings", int)

SCALINGS: dict[str, tuple[Same, ...]] = {
    "none": (),
    "linear": (_FACTOR,),
    "llama3": (
        _FACTOR,
        _ORIGINAL,
        Same("low_freq_factor", "rope_low_freq_factor", float),
        Same("high_freq_factor", "rope_high_freq_factor", float),
    ),
    "yarn": (
        _FACTOR,
        _ORIGINAL,
        Same("beta_fast", "yarn_beta_fast", float, 32.0),
        Same("beta_slow", "yarn_beta_slow", float, 1.0),
        Same("attention_factor", "yarn_attention_factor", float),
    ),
}
_KNOWN = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate", "mscale", "mscale_all_dim"}
_KNOWN |= {"finetuned", *(row.theirs for rows in SCALINGS.values() for row in rows)}


def rope_key(file: ConfigFile) -> str:
    """The key that holds this file's scaling."""
    return "rope_scaling" if file.values.get("rope_scaling") else "rope_parameters"


@dataclass(frozen=True)
class Rope:
    """Where the spellings disagree, the one that transformers 5 takes wins. Export writes both.

    Attributes:
        default_share: The default of `partial_rotary_factor`, in a family that can rotate a part of each head.
        idle_keys: Further keys among RoPE's, which change nothing for text.
    """

    default_base: float = 10000.0
    _: KW_ONLY
    default_share: float | None = None
    idle_keys: tuple[str, ...] = ()

    def read(self, file: ConfigFile, ours: Values) -> Values:
        key = rope_key(file)
        rope = file.inside(key)
        type_key = "rope_type" if "rope_type" in rope.values else "type"
        kind = rope.get(type_key, str, "default")
        kind = "none" if kind == "default" else kind
        if kind not in SCALINGS:
            rope.refuse(type_key, "The kinds of RoPE are default, linear, llama3 and yarn.")
        for unknown in sorted(rope.values.keys() - _KNOWN - set(self.idle_keys)):
            rope.refuse(unknown, "If it has no effect on the model, remove it.")
        Only("rope_interleaved", False).read(file, ours)

        base = rope.get("rope_theta", float, file.get("rope_theta", float, self.default_base))
        values: Values = {"rotary_base": base, "rope_scaling_type": kind}
        if self.default_share is None:
            for place in (file, rope):
                Only(_SHARE, 1.0).read(place, ours)
        else:
            values["rotary_percent"] = rope.get(_SHARE, float, file.get(_SHARE, float, self.default_share))
        for row in SCALINGS[kind]:
            values |= row.read(rope, ours)
        if _ORIGINAL.ours in values:
            longest = ours["max_position_embeddings"]
            values[_ORIGINAL.ours] = length = file.get(_LENGTH, int) or values[_ORIGINAL.ours] or longest
            if kind == "yarn":
                values[_FACTOR.ours] = factor = values[_FACTOR.ours] or longest / length
                values["yarn_correction_range_round_to_int"] = bool(rope.get("truncate", bool, True, nullable=True))
                values["yarn_attention_factor"] = values["yarn_attention_factor"] or _mscale_ratio(rope, factor)
        for row in SCALINGS[kind]:
            if values[row.ours] is None and row.theirs != "attention_factor":
                file.refuse(key, f"It lacks {row.theirs}: add that.")
        return values

    def write(self, config: TransformerConfig) -> Values:
        kind = config.rope_scaling_type if config.rope_scaling_type in SCALINGS else "none"
        base = float(config.rotary_base)
        scaling: Values = {"rope_type": "default" if kind == "none" else kind}
        for row in SCALINGS[kind]:
            scaling |= {key: value for key, value in row.write(config).items() if value is not None}
        if kind == "yarn" and not config.yarn_correction_range_round_to_int:
            scaling["truncate"] = False
        share = {} if self.default_share is None else {_SHARE: float(config.rotary_percent)}
        return {
            **share,
            "rope_theta": base,
            "rope_scaling": None if kind == "none" else scaling,
            "rope_parameters": {**scaling, **share, "rope_theta": base},
        }


def _mscale_ratio(rope: ConfigFile, factor: float) -> float | None:
    """DeepSeek's way to give YaRN's attention factor."""
    above, below = rope.get("mscale", float), rope.get("mscale_all_dim", float)
    if not (above and below and factor > 1):
        return None
    return (1 + 0.1 * above * math.log(factor)) / (1 + 0.1 * below * math.log(factor))
