"""Names the settings by which two models differ. Two ways to spell one model do not."""

from __future__ import annotations

import copy
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.model import model_spec
from megatron_lite.errors import ConfigError


def differing_settings(one: TransformerConfig, other: TransformerConfig) -> list[str]:
    """The fields that make these different models. It is empty exactly when they are the same model."""
    if model_spec(one) == model_spec(other):
        return []
    ours = one.architecture()
    theirs = other.architecture()
    # A setting that only one of the two reads follows from another that differs.
    unequal = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    causes = [name for name in unequal if _changes(one, name, theirs[name]) and _changes(other, name, ours[name])]
    return causes or unequal or sorted(ours.keys() ^ theirs.keys())


def _changes(model: TransformerConfig, name: str, value: Any) -> bool:
    changed = copy.copy(model)
    changed.adopt_architecture(model.architecture() | {name: value})
    try:
        return model_spec(changed) != model_spec(model)
    except (ConfigError, IndexError):  # The value does not fit the other settings, such as the number of layers.
        return True
