"""Formulas for the commonest kinds of layer, which spare the search its measurements. No kind needs one.

A formula is used only for a spec whose every field it knows. Anything else is measured, and the tests hold each formula
to the measurement.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from megatron_lite.architecture.model import BranchSpec
from megatron_lite.planner.costs import PartCosts
from megatron_lite.planner.formulas import attention, mlp, moe
from megatron_lite.planner.timing import Timing

Formula = Callable[[Any, Timing, int], PartCosts]
"""(spec, timing, the bytes that it takes to keep the input for backward) -> costs."""

_FORMULAS: dict[str, Formula] = {"attention": attention.costs, "mlp": mlp.costs, "moe": moe.costs}
_OF_EVERY_SPEC = {"kind", "hidden_size", "norm"}


def formula_for(branch: BranchSpec) -> Formula | None:
    if branch.kind.built_in and _is_known(branch.sublayer):
        return _FORMULAS.get(branch.sublayer.kind)
    return None


def _is_known(spec: Any) -> bool:
    """A field that no formula lists must be switched off: None, False, 0, or its default."""
    any_value = attention.ANY_VALUE | mlp.ANY_VALUE | moe.ANY_VALUE
    if type(spec) not in any_value:
        return False
    for entry in fields(spec):
        value = getattr(spec, entry.name)
        if entry.name in any_value[type(spec)] | _OF_EVERY_SPEC:
            known = type(value) not in any_value or _is_known(value)
        else:
            known = not value or value in (entry.default, *attention.SOME_VALUES.get(entry.name, ()))
        if not known:
            return False
    return True
