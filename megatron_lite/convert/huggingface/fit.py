"""How well each family holds a model. Its keys are written and read back, and what changed has no place there."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.option import flag_of
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import Family, Values
from megatron_lite.errors import ConfigError

# An export fills in zero biases, and `Fit.lost_biases` accounts for those that a family lacks.
_BIASES = ("add_bias_linear", "add_qkv_bias")
# An export changes the weights to suit these, in the kinds of layer whose tensors it knows.
_IN_WEIGHTS = ("layernorm_zero_centered_gamma", "rotary_interleaved")
_KINDS_WITH_KNOWN_TENSORS = ("attention", "gated_delta_net", "mlp", "moe")
# A number may return through a reciprocal and 15 digits of text.
_ROUNDING = 1e-14


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One family's attempt at a model.

    Attributes:
        keys: Of its config.json.
        config: What those say when they are read back.
        wanted: The model, once its weights are in the family's conventions.
        biases, lost_biases: The groups of linear layers whose biases the family would have, and would lose.
    """

    family: Family
    keys: Values
    config: TransformerConfig
    wanted: TransformerConfig
    biases: set[str]
    lost_biases: set[str]

    @property
    def is_exact(self) -> bool:
        return not self.lost_biases and model_spec(self.wanted) == model_spec(self.config)

    @property
    def distance(self) -> tuple[int, int]:
        """Of two families that lack one thing each, the nearer also has the settings that build on that."""
        theirs = self.config.architecture()
        return len(self.homeless), sum(value != theirs.get(name) for name, value in self.wanted.architecture().items())

    @cached_property
    def homeless(self) -> list[str]:
        """What the family has no place for, in the words of the flags."""
        names = differing_settings(self.wanted, self.config)
        homeless = [_as_flag(self.wanted, name) for name in names]
        if self.lost_biases:
            homeless.append(f"its {' and '.join(sorted(self.lost_biases))} biases (see --disable-bias-linear)")
        return homeless


def all_fits(config: TransformerConfig, biases: set[str]) -> Iterator[Fit]:
    """`biases` are the groups of linear layers whose biases must be kept."""
    for family in all_families().values():
        if fit := fit_of(family, config, biases):
            yield fit


def fit_of(family: Family, config: TransformerConfig, biases: set[str]) -> Fit | None:
    """None if the family's own rules exclude this model."""
    try:
        file = ConfigFile(family.write(config, biases), family.model_type)
        read_back = family.read(file)
        model_spec(read_back)
    except ConfigError:
        return None
    groups = family.bias_groups(file)
    return Fit(
        family=family,
        keys=dict(file.values),
        config=read_back,
        wanted=_in_conventions_of(read_back, config),
        biases=groups,
        lost_biases=biases - groups,
    )


def _in_conventions_of(theirs: TransformerConfig, ours: TransformerConfig) -> TransformerConfig:
    adopted = list(_BIASES)
    if all(kind.name in _KINDS_WITH_KNOWN_TENSORS for kind in ours.kinds()):
        adopted += _IN_WEIGHTS
    our_values = ours.architecture()
    for name, value in theirs.architecture().items():
        if _are_close_numbers(value, our_values.get(name)):
            adopted.append(name)
    wanted = copy.copy(ours)
    for name in adopted:
        wanted.set_setting(name, theirs.setting(name))
    return wanted


def _are_close_numbers(one: Any, other: Any) -> bool:
    return isinstance(one, float) and isinstance(other, float) and math.isclose(one, other, rel_tol=_ROUNDING)


def _as_flag(config: TransformerConfig, name: str) -> str:
    details = config.details(name)
    flag = flag_of(name, details)
    value = config.architecture().get(name)
    if isinstance(value, bool) and value != details.inverted:
        return flag
    if isinstance(value, bool) or value in (None, []):
        return f"the lack of {flag}"
    if name in ("mixer", "feed_forward"):
        return f"{flag} {' '.join(dict.fromkeys(config.setting(name)))}"
    return f"{flag} {value}"
