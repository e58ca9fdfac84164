"""Reads `--param-group GLOB KEY=VALUE...`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_lite.errors import ConfigError

_FORM = "Write a glob and then lr_scale=X, weight_decay=Y or optimizer=adam, such as '*.router.*' lr_scale=0.1."


class ParamGroup(NamedTuple):
    glob: str
    settings: dict[str, Any]


def parse_param_groups(entries: Sequence[str]) -> list[ParamGroup]:
    """A word with no '=' begins a group. An entry may hold several words, as a line of a YAML list does."""
    groups: list[ParamGroup] = []
    for word in " ".join(map(str, entries)).split():
        key, equals, text = word.partition("=")
        if not equals:
            groups.append(ParamGroup(word, {}))
            continue
        if not groups:
            raise ConfigError(f"--param-group has no glob before {word[:100]}. {_FORM}")
        glob, settings = groups[-1]
        if key in settings:
            raise ConfigError(f"--param-group {glob} gives {key} twice. Keep one.")
        settings[key] = _read_value(glob, key, text)
    for glob, settings in groups:
        if not settings:
            raise ConfigError(
                f"--param-group {glob[:100]} sets nothing. {_FORM} Quote the glob, or the shell may expand it."
            )
    return groups


def _read_value(glob: str, key: str, text: str) -> float | str:
    if (key, text) == ("optimizer", "adam"):
        return text
    if key not in ("lr_scale", "weight_decay"):
        raise ConfigError(f"--param-group {glob} cannot set {key[:100]}={text[:100]}. {_FORM}")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ConfigError(f"--param-group {glob} has {key}={text[:100]}, but it must be a finite number, at least 0.")
    return value
