"""Reads `megatron_flags.toml`: what becomes of each of Megatron-LM's flags that is no setting here."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
# Each group's lists of flags, with their `nargs` for argparse.
_ARITIES: dict[str, int | str | None] = {"switches": 0, "one_value": None, "lists": "*"}


@dataclass(frozen=True, kw_only=True)
class ForeignFlag:
    """One row of the table.

    Attributes:
        nargs: The values that it takes, as argparse counts them.
        missing: It asks for something that is not built. Otherwise it changes no result.
        why: The way out if it is missing, and otherwise the heading of its group.
        neutral: The value with which a missing flag asks for nothing.
    """

    nargs: int | str | None
    missing: bool
    why: str
    neutral: str | None = None

    def is_refused(self, words: Sequence[str] | None) -> bool:
        """`words` are its values. A switch has "true" or "false", and a YAML key with no value has None."""
        if not self.missing or not words:
            return False
        if self.nargs == 0:
            return is_on(words)
        given = " ".join(words).lower()
        if self.neutral is None:
            return True
        try:
            return float(given) != float(self.neutral)
        except ValueError:
            return given != self.neutral.lower()


def is_on(words: Sequence[str] | None) -> bool:
    """Of a switch, which a YAML file may turn off."""
    return words is not None and " ".join(words).lower() not in ("false", "no", "off", "0")


def _rows() -> dict[str, ForeignFlag]:
    rows = {}
    for verdict in ("without_effect", "missing"):
        for group in _TABLE[verdict]:
            why = " ".join(group["why"].split())
            for key, nargs in _ARITIES.items():
                for entry in group.get(key, "").split():
                    name, _, neutral = entry.partition("=")
                    rows[name] = ForeignFlag(
                        nargs=nargs, missing=verdict == "missing", why=why, neutral=neutral or None
                    )
    return rows


FOREIGN_FLAGS = _rows()

OTHER_NAMES: dict[str, list[str]] = {name: meaning.split() for name, meaning in _TABLE["other_names"].items()}
"""Each maps to the name of a setting, and then to its value if the other name implies one."""

# A YAML file's keys arrive in lower case and with dashes.
_BY_KEY = {name.lower().replace("_", "-"): row for name, row in FOREIGN_FLAGS.items()}


def foreign_flag(name: str) -> ForeignFlag | None:
    """The row of a flag without its dashes. As with our own, every switch has a `no-` form."""
    if row := FOREIGN_FLAGS.get(name) or _BY_KEY.get(name):
        return row
    negated = FOREIGN_FLAGS.get(name.removeprefix("no-"))
    if negated and negated.nargs == 0:
        return ForeignFlag(nargs=0, missing=False, why=negated.why)
    return None
