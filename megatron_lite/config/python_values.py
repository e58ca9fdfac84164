"""Reads the values of a config made in Python as the command line would read them."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.config.job import JobConfig
from megatron_lite.config.settings import KINDS_SECTION, Setting, all_settings, explain_unknown
from megatron_lite.errors import ConfigError

_USABLE: dict[type, tuple[type, ...]] = {bool: (int,), int: (int, Integral), float: (float, int, Real)}


@cache
def _settings_of(section: str) -> tuple[Setting, ...]:
    return tuple(setting for setting in all_settings() if setting.section == section)


def settle_values(config: object, section: str) -> None:
    """Give each value its setting's type, in place: 1e3 steps are 1000, and "false" is False. Or refuse it."""
    _settle(vars(config), _settings_of(section))
    if isinstance(config, TransformerConfig) and config.kind_settings:
        config.kinds()  # The lack of a plug-in is the better explanation of an unknown setting.
        declared = {setting.name: setting for setting in all_settings() if setting.section == KINDS_SECTION}
        if unknown := sorted(config.kind_settings.keys() - declared.keys()):
            raise ConfigError(
                f"kind_settings has {unknown[0]!r}, which no kind of layer declares. They have {', '.join(declared)}."
            )
        _settle(config.kind_settings, [declared[name] for name in config.kind_settings])
        for name, value in config.kind_settings.items():
            if isinstance(value, list):  # A spec is hashed, and compared with a checkpoint's.
                config.kind_settings[name] = tuple(value)


def _settle(values: dict[str, Any], settings: Iterable[Setting]) -> None:
    for setting in settings:
        value = values[setting.name]
        if value is None or value is setting.default:
            continue
        try:
            values[setting.name] = _settled(setting, value)
        except ValueError as error:
            raise ConfigError(f"{setting.flag} is {reprlib.repr(value)}: {error}.") from None


def _settled(setting: Setting, value: Any) -> Any:
    if setting.details.parse:
        return setting.read([value]) if isinstance(value, str) else value
    if setting.many:
        return setting.read([str(value)]) if isinstance(value, str | os.PathLike | int) else value
    if setting.item_type in _USABLE and not isinstance(value, _USABLE[setting.item_type]):
        return setting.read([str(value)])
    return value


def describe_stray_attributes(job: JobConfig) -> list[str]:
    """A misspelled name only adds an attribute. It is no error, since a script may keep its own there."""
    notices = []
    for section, config in job.sections().items():
        known = {entry.name for entry in fields(config)}  # type: ignore[arg-type]
        for name in vars(config):
            if name not in known and not name.startswith("_"):
                why = explain_unknown(name.replace("_", "-"))
                notices.append(f"The engine does not read the config's {section}.{name}: {why}")
    return notices
