"""The kinds of mixer and feed-forward that flags and checkpoints can name."""

from __future__ import annotations

import inspect
import re
from dataclasses import Field, dataclass, fields, replace
from functools import cached_property
from typing import Any

from megatron_lite.architecture.plugins import load_installed_plugins
from megatron_lite.errors import ConfigError

MIXER = "mixer"
FEED_FORWARD = "feed-forward"


@dataclass(frozen=True, kw_only=True, eq=False)
class Kind:
    """One way to fill a layer's mixer or its feed-forward.

    Attributes:
        role: `MIXER` or `FEED_FORWARD`.
        spec: A subclass of `SublayerSpec`. Its fields that `option` made are the kind's settings.
        module: A subclass of `Sublayer`. A built-in kind has none until torch is needed, so that reading flags is fast.
        built_in: Its spec has formulas for its costs. Those of any other kind are measured from its module.
    """

    role: str
    name: str
    spec: Any
    module: Any = None
    built_in: bool = False

    @cached_property
    def settings(self) -> dict[str, Field[Any]]:
        return {entry.name: entry for entry in fields(self.spec) if "option" in entry.metadata}


_KINDS: dict[tuple[str, str], Kind] = {}


def all_kinds() -> tuple[Kind, ...]:
    """In the order of registration. What is derived from the registry can be cached under this value."""
    return tuple(_KINDS.values())


def register(kind: Kind) -> None:
    """A built-in kind is registered twice: with its spec, and then with its module too."""
    if not is_plain_name(kind.name):
        raise ConfigError(f"A {kind.role} cannot be named {kind.name!r}. Use lower-case letters, digits and '_'.")
    earlier = _KINDS.get((kind.role, kind.name))
    if earlier and earlier.module is None and earlier.spec is kind.spec:
        kind = replace(kind, built_in=True)
    elif earlier and not is_same_class(earlier.module, kind.module):
        owner = "megatron_lite" if earlier.built_in else _file_of(earlier.module)
        raise ConfigError(f"{owner} has a {kind.role} named {kind.name} already. Give yours another name.")
    _check_shared_settings(kind, [other for other in _KINDS.values() if other is not earlier])
    _KINDS[kind.role, kind.name] = kind


def find_kind(role: str, name: str) -> Kind:
    if (role, name) not in _KINDS:
        load_installed_plugins()
    if (role, name) not in _KINDS:
        known = ", ".join(kind.name for kind in _KINDS.values() if kind.role == role)
        raise UnknownKindError(
            f"The model has a {role} of the kind {str(name)[:100]!r}, which is not registered. Pass --plugin with the "
            f"file or module that registers it (in Python, import that first). The registered kinds are {known}."
        )
    return _KINDS[role, name]


class UnknownKindError(ConfigError):
    """The model is well formed, but its code has not been loaded."""


def _file_of(module: type) -> str:
    return getattr(inspect.getmodule(module), "__file__", None) or module.__module__


def is_plain_name(name: object) -> bool:
    """Whether it can stand in a flag's value and in a tensor's name."""
    return isinstance(name, str) and bool(re.fullmatch(r"[a-z][a-z0-9_]*", name))


def is_same_class(earlier: type | None, later: type) -> bool:
    """A file may be imported under two names, and a notebook may run a cell again."""
    return earlier is not None and (earlier.__qualname__, _file_of(earlier)) == (later.__qualname__, _file_of(later))


def _check_shared_settings(kind: Kind, others: list[Kind]) -> None:
    for other in others:
        for name in kind.settings.keys() & other.settings.keys():
            ours = kind.settings[name]
            theirs = other.settings[name]
            if (ours.default, ours.metadata) != (theirs.default, theirs.metadata):
                raise ConfigError(
                    f"The kinds {kind.name} and {other.name} each declare a setting {name}, in different ways. "
                    "Rename yours, or inherit it from the other's spec."
                )
