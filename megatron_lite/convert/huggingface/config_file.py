"""A model's JSON files, and the values of its config.json with their types checked."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from megatron_lite.errors import CheckpointError, ConfigError

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
# Many times the index of the largest published model.
MAX_JSON_BYTES = 2**28
MAX_COUNT = 2**28

_KINDS = {int: f"a whole number from 0 to {MAX_COUNT:,}", float: "a number", bool: "true or false"}
_KINDS |= {str: "a string", list: "a list", dict: "an object"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not one object")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not usable JSON: {error}. Correct it, or download it again.") from None
    return content


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


class ConfigFile:
    """`name` says where the values came from, and `prefix` which object inside that file holds them."""

    def __init__(self, values: Mapping[str, Any], name: str, prefix: str = "") -> None:
        self.values = values
        self.name = name
        self._prefix = prefix

    def get(self, key: str, kind: type, default: Any = None, *, nullable: bool = False) -> Any:
        """An absent key gives `default`. So does null, unless it has a meaning of its own."""
        value: Any = self.values.get(key, default)
        if value is None:
            return None if nullable else default
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        elif kind is float and type(value) is int and value.bit_length() < 64:
            value = float(value)
        elif kind is bool and value in (0, 1):
            value = bool(value)
        in_range = 0 <= value <= MAX_COUNT if type(value) is int else type(value) is not float or math.isfinite(value)
        if type(value) is not kind or not in_range:
            raise ConfigError(f"{self._quote(key)}, but it must be {_KINDS[kind]}. Correct the file.")
        return value

    def count(self, key: str, default: int) -> int:
        """A whole number of at least 1."""
        value = self.get(key, int, default)
        if value == 0:
            self.refuse(key, "It must be at least 1.")
        return value

    def marked_layers(self, key: str, layers: int, *, marked: str, other: str) -> list[bool]:
        """From a list that has one of two words for each layer, whether each has the first."""
        kinds = self.get(key, list, [])
        if len(kinds) != layers or any(kind not in (marked, other) for kind in kinds):
            self.refuse(key, f"It must say {marked} or {other} for each of the {layers} layers.")
        return [kind == marked for kind in kinds]

    def inside(self, key: str) -> ConfigFile:
        return ConfigFile(self.get(key, dict, {}), self.name, f"{self._prefix}{key}.")

    def without(self, key: str) -> ConfigFile:
        return ConfigFile({name: value for name, value in self.values.items() if name != key}, self.name, self._prefix)

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise ConfigError(f"{self._quote(key)}, which megatron-lite cannot honour. {reason}")

    def _quote(self, key: str) -> str:
        text = json.dumps(self.values.get(key))
        if len(text) > 80:
            text = f"{text[:80]}..."
        return f"{self.name} has {self._prefix}{key} = {text}"
