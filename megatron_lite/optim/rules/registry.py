"""From the name in `--optimizer` to its rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from megatron_lite.architecture.registry import is_plain_name, is_same_class
from megatron_lite.config import OptimizerConfig
from megatron_lite.config.update_rules import PLUGIN_RULES
from megatron_lite.errors import ConfigError
from megatron_lite.optim.rules.fused import SGD, AdamW
from megatron_lite.optim.rules.muon import Muon
from megatron_lite.optim.rules.rule import UpdateRule

Rule = TypeVar("Rule", bound=type[UpdateRule])

_BUILT_IN: dict[str, type[UpdateRule]] = {"adam": AdamW, "sgd": SGD, "muon": Muon}


def find_rule(name: str) -> type[UpdateRule]:
    return _BUILT_IN.get(name) or PLUGIN_RULES[name]


def register_update_rule(name: str) -> Callable[[Rule], Rule]:
    """A decorator for a subclass of `UpdateRule`.

    Args:
        name: What `--optimizer` and checkpoints call it: lower-case letters, digits and '_'.
    """
    if not is_plain_name(name):
        raise ConfigError(f"An update rule cannot be named {name!r}. Use lower-case letters, digits and '_'.")

    def register(rule: Rule) -> Rule:
        _check_rule(rule)
        earlier = _BUILT_IN.get(name) or PLUGIN_RULES.get(name)
        if earlier is not None and not is_same_class(earlier, rule):
            raise ConfigError(f"There is an update rule named {name} already. Give yours another name.")
        PLUGIN_RULES[name] = rule
        return rule

    return register


def _check_rule(rule: type[UpdateRule]) -> None:
    if not (isinstance(rule, type) and issubclass(rule, UpdateRule)) or rule.direction is UpdateRule.direction:
        raise ConfigError(f"{rule!r} is no update rule. Subclass UpdateRule, and define direction().")
    probe = (3, 5)
    for name, shape in rule(OptimizerConfig()).state_shapes(probe).items():
        if not is_plain_name(name):
            raise ConfigError(
                f"{rule.__name__} cannot name its state {name!r}. Use lower-case letters, digits and '_'."
            )
        if tuple(shape) != probe and not rule.whole_matrices:
            raise ConfigError(
                f"{rule.__name__}'s state {name} has another shape than its weight, so it cannot be split as the "
                "weight is. Set whole_matrices = True."
            )
