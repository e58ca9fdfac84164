"""One module for each family, which defines `FAMILY`. A new file here is a new family."""

import pkgutil
from functools import cache
from importlib import import_module

from megatron_lite.architecture.plugins import load_installed_plugins
from megatron_lite.convert.huggingface.family import Family
from megatron_lite.errors import ConfigError

_registered: dict[str, Family] = {}


def all_families() -> dict[str, Family]:
    """By `model_type`: the built-in ones, then those of plug-ins."""
    load_installed_plugins()
    return _built_in() | _registered


def register_family(family: Family) -> Family:
    """Let import, export and --pretrained-checkpoint handle another Hugging Face `model_type`.

    Args:
        family: Its table. The rows may set `mixer`, `feed_forward` and the settings of those kinds.

    Example:
        register_family(Family("my_llama", "MyLlamaForCausalLM", fixed={...}, settings=(...), weights=(...)))
    """
    if not isinstance(family, Family):
        raise ConfigError(f"register_family takes a Family, but got a {type(family).__name__}.")
    if family.model_type in _built_in():
        raise ConfigError(f"The family {family.model_type} is built in. Give the new one another model_type.")
    earlier = _registered.get(family.model_type, family)
    if earlier.architecture != family.architecture:
        raise ConfigError(
            f"The family {family.model_type} is already registered, for {earlier.architecture}. Load only one of the "
            "plug-ins that define it."
        )
    _registered[family.model_type] = family
    return family


@cache
def _built_in() -> dict[str, Family]:
    found = [import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)]
    return {family.model_type: family for family in found}
