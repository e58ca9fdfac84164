"""The update rules that `--optimizer` can name. Their code is in `optim/rules`, or in a plug-in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

BUILT_IN_RULES = ("adam", "sgd", "muon")

PLUGIN_RULES: dict[str, Any] = {}
"""Subclasses of `UpdateRule`, by name."""


class RuleNames(Sequence[str]):
    """The choices of `--optimizer`, which grow as plug-ins are loaded."""

    def __getitem__(self, index: Any) -> Any:
        return (*BUILT_IN_RULES, *PLUGIN_RULES)[index]

    def __len__(self) -> int:
        return len(BUILT_IN_RULES) + len(PLUGIN_RULES)
