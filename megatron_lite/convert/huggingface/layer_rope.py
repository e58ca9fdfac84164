"""RoPE in a family whose layers with a window have settings of their own."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import FULL, SLIDING
from megatron_lite.convert.huggingface.family import Values
from megatron_lite.convert.huggingface.rope import Rope

_PARAMETERS = "rope_parameters"


@dataclass(frozen=True, kw_only=True)
class RopeByLayerType:
    """transformers 5 keys `rope_parameters` by the type of layer. Version 4's flat keys describe the full layers.

    Attributes:
        default_base, default_window_base: Of the full layers, and of those with a window.
        window_base_key: Version 4's key for the second, if it had one.
    """

    default_base: float
    default_window_base: float
    window_base_key: str | None = None

    def read(self, file: ConfigFile, ours: Values) -> Values:
        by_type = file.inside(_PARAMETERS)
        for unknown in sorted(by_type.values.keys() - {FULL, SLIDING}):
            by_type.refuse(unknown, f"In this family each setting goes under {FULL} or {SLIDING}.")
        base = file.get("rope_theta", float, self.default_base)
        parameters = {**by_type.inside(FULL).values, **file.inside("rope_scaling").values}
        full = Rope(base).read(ConfigFile({_PARAMETERS: parameters}, file.name), ours)
        if parameters.get("truncate", True) is not True:
            key = "rope_scaling" if "truncate" in file.inside("rope_scaling").values else _PARAMETERS
            file.refuse(key, "In this family transformers does not apply truncate. Remove that key.")

        window_base = self.default_window_base
        if self.window_base_key:
            window_base = file.get(self.window_base_key, float, window_base)
        elif base != window_base and "rope_theta" not in by_type.inside(SLIDING).values:
            warnings.warn(
                f"{file.name} has rope_theta = {base:g}, which transformers 5 gives only to the full layers. Here too "
                f"those with a window have {window_base:g}. To change that, set {_PARAMETERS}.{SLIDING}.rope_theta.",
                stacklevel=2,
            )
        sliding = Rope(window_base).read(ConfigFile({_PARAMETERS: by_type.inside(SLIDING).values}, file.name), ours)
        window_base = sliding["rotary_base"]
        is_stretched = sliding["rope_scaling_type"] != "none"
        if is_stretched and sliding != full | {"rotary_base": window_base}:
            by_type.refuse(SLIDING, "Layers with a window have either no scaling, or that of the full layers.")
        return full | {
            "window_rotary_base": None if window_base == full["rotary_base"] else window_base,
            "window_rope_scaling": is_stretched or full["rope_scaling_type"] == "none",
        }

    def write(self, config: TransformerConfig) -> Values:
        theirs = Rope().write(config)
        full = theirs[_PARAMETERS]
        window_base = float(config.window_rotary_base or config.rotary_base)
        scaling = full if config.window_rope_scaling else {"rope_type": "default"}
        theirs[_PARAMETERS] = {FULL: full, SLIDING: scaling | {"rope_theta": window_base}}
        if self.window_base_key:
            theirs[self.window_base_key] = window_base
        return theirs
