"""How a dataclass field declares itself as a setting. Flags, YAML keys and the reference follow from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from megatron_lite.errors import ConfigError


@dataclass(frozen=True)
class Option:
    """What is known of a field beyond its name, type and default.

    Attributes:
        flag: The flag without its dashes, where Megatron-LM's differs from the field's name.
        kind: An "architecture" setting fixes what the weights mean, so resume refuses a change. A
            "layout" setting only moves work. A "run" setting changes training from here on. A "tuning" setting
            changes only how the hardware is driven, so a checkpoint does not record it.
        inverted: The flag is a switch that turns this field off.
        parse: Reads the flag's text, where the field's type is not enough.
        minimum, below: The range of a number; `below` is exclusive.
        added: The first release lacks it. A checkpoint leaves it out while it has its default, so that release can
            still open the models that it can build.
        repeatable: A second flag adds its values to the first one's.
    """

    help: str
    choices: Sequence[str] = ()
    flag: str | None = None
    kind: str = "run"
    inverted: bool = False
    parse: Callable[[str], Any] | None = None
    minimum: float | None = None
    below: float | None = None
    added: bool = False
    repeatable: bool = field(default=False, kw_only=True)


def option(default: Any, help: str, *, choices: Sequence[str] = (), **details: Any) -> Any:
    """Make a dataclass field a setting: `gate_bias: float = option(0.0, "Added to the gate.", minimum=0)`.

    Args:
        default: Its value where no flag gives one.
        help: One sentence, for --help.
        choices: The values that a string may have.
        details: Other attributes of `Option`, such as `minimum` and `below`.
    """
    return field(default=default, metadata={"option": Option(help, tuple(choices), **details)})


def options_of(config: Any) -> dict[str, Option]:
    """The settings of a config class or instance, by field name."""
    return {entry.name: entry.metadata["option"] for entry in fields(config) if "option" in entry.metadata}


def flag_of(name: str, details: Option | None = None) -> str:
    """Of a field. Its `details` are needed only if they may give it another flag than its name."""
    if details is not None and details.flag:
        return f"--{details.flag}"
    return "--" + name.replace("_", "-")


def check_ranges(config: Any) -> None:
    """Refuse the first value that is outside its field's choices or range."""
    for name, details in options_of(config).items():
        check_range(name, details, getattr(config, name))


def check_range(name: str, details: Option, value: Any) -> None:
    for item in value if isinstance(value, tuple | list) else [value]:
        if problem := _problem(item, details):
            raise ConfigError(f"{flag_of(name, details)} is {item!r}, but it must be {problem}.")


def _problem(value: Any, details: Option) -> str | None:
    if value is None:
        return None
    if details.choices and value not in details.choices:
        return "one of " + ", ".join(details.choices)
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if details.minimum is not None and value < details.minimum:
        return f"at least {details.minimum:g}"
    if details.below is not None and value >= details.below:
        return f"less than {details.below:g}"
    return None
