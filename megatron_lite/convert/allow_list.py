"""Sorts the settings of another program's file into those that may be passed over, and those that may not."""

from __future__ import annotations

import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any

from megatron_lite.models.omissions import describe_names


class Names:
    """A set of names, written as words and globs between spaces and line ends."""

    def __init__(self, text: str) -> None:
        words = text.split()
        self._exact = {word for word in words if "*" not in word}
        self._globs = [re.compile(translate(word)) for word in words if "*" in word]

    def __contains__(self, name: str) -> bool:
        return name in self._exact or any(glob.match(name) for glob in self._globs)


def is_off(value: Any) -> bool:
    """Null, false, zero or empty: the default that programs give a new feature."""
    return value is None or (isinstance(value, int | float | str | list | tuple | dict) and not value)


def describe_settings(names: Iterable[str], values: Mapping[str, Any]) -> str:
    return describe_names(f"{name} = {reprlib.repr(values[name])}" for name in names)


def warn_of_guesses(holder: str, names: list[str]) -> None:
    if names:
        warnings.warn(
            f"{holder} has settings that this release does not know, and takes to be without effect: "
            f"{describe_names(names)}. If one does shape the model, the import is not that model.",
            stacklevel=3,
        )
