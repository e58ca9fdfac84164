"""Dataclass fields that follow other fields until they are given a value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def derive_fields(cls: type, rules: Mapping[str, Callable[[Any], Any]], aliases: Mapping[str, str]) -> None:
    """Make each field in `rules` read as `rule(config)` for as long as it holds None, and each field
    in `aliases` another name of an earlier field.

    `dataclasses.replace` reads every field and passes it on, which would freeze a derived value. So
    `cls` ends with a field `_derived`, which reads as the values now derived; setting it, last in
    `__init__`, drops the arguments that merely repeat them.
    """

    def field(name: str) -> property:
        def read(config: Any) -> Any:
            value = vars(config).get(name)
            return rules[name](config) if value is None else value

        return property(read, lambda config, value: vars(config).__setitem__(name, value))

    def alias(name: str) -> property:
        def write(config: Any, value: Any) -> None:
            constructed = "_derived" in vars(config)
            vars(config)[aliases[name] if constructed else name] = value

        return property(lambda config: getattr(config, aliases[name]), write)

    def snapshot(config: Any) -> dict[str, Any]:
        return {name: getattr(config, name) for name in (*rules, *aliases) if vars(config).get(name) is None}

    def release(config: Any, derived: Mapping[str, Any] | None) -> None:
        stored = vars(config)
        for name, value in (derived or {}).items():
            if stored.get(name) == value:
                stored[name] = None
        for name, target in aliases.items():
            if (value := stored.pop(name, None)) is not None:
                stored[target] = value
        stored["_derived"] = None

    properties = {name: field(name) for name in rules} | {name: alias(name) for name in aliases}
    for name, accessor in (properties | {"_derived": property(snapshot, release)}).items():
        setattr(cls, name, accessor)
