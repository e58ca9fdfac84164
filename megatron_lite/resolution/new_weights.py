"""`--add-weights`: how a model may go beyond the one that it starts from."""

from __future__ import annotations

import copy
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.models.inventory import logical_tensors
from megatron_lite.models.mtp import is_mtp_tensor
from megatron_lite.models.omissions import describe_names


def _turned_on(old: Any, new: Any) -> bool:
    return bool(new) and not old


# The settings that only add tensors, so that the stored ones keep their meaning, if they go from `old` to `new` so.
_ADDITIONS: dict[str, Callable[[Any, Any], bool]] = {
    "add_bias_linear": _turned_on,
    "add_qkv_bias": _turned_on,
    "add_router_bias": _turned_on,
    "attention_output_gate": _turned_on,
    "moe_router_enable_expert_bias": _turned_on,
    "moe_shared_expert_gate": _turned_on,
    "moe_shared_expert_intermediate_size": _turned_on,
    "mtp_num_layers": lambda old, new: (new or 0) > (old or 0),
    "norm_placement": lambda old, new: new == "sandwich",
    "num_layers": lambda old, new: new > old,
    "qk_layernorm": _turned_on,
    "share_embeddings_and_output_weights": lambda old, new: not new,
    "softmax_type": lambda old, new: new == "learnable",
}
_GLOBS_SUGGESTED = 8


def extended(stored: TransformerConfig, model: TransformerConfig) -> TransformerConfig:
    """`stored`, with each of `model`'s settings that only adds weights or swaps a kind of layer."""
    before = stored.architecture()
    wanted = {name: value for name, value in model.architecture().items() if before.get(name) != value}
    # First come those that only the new parts will read, such as the width of experts that are not there yet.
    for allows in (_changes_nothing, _adds_or_swaps, _adds_or_swaps):  # One addition may rest on a later one.
        for name, value in list(wanted.items()):
            changed = _with_setting(stored, name, value)
            try:
                allowed = allows(stored, changed, name)
            except (ConfigError, IndexError):  # The value does not fit the other settings.
                allowed = False
            if allowed:
                stored = changed
                del wanted[name]
    return stored


def _with_setting(model: TransformerConfig, name: str, value: Any) -> TransformerConfig:
    changed = copy.copy(model)
    changed.adopt_architecture({name: value})
    return changed


def _changes_nothing(before: TransformerConfig, after: TransformerConfig, name: str) -> bool:
    return model_spec(before) == model_spec(after)


def _adds_or_swaps(before: TransformerConfig, after: TransformerConfig, name: str) -> bool:
    if any(old != new for old, new in zip(_kinds(before), _kinds(after), strict=False)):
        return True  # What becomes of the old kind's tensors is settled name by name, when they are loaded.
    if name in _ADDITIONS:
        return _ADDITIONS[name](before.setting(name), after.setting(name))
    if name not in before.core_architecture():  # A kind's own setting, of which only its module can tell.
        return set(tensor_shapes(before).items()) < set(tensor_shapes(after).items())
    return False


def _kinds(model: TransformerConfig) -> list[list[str]]:
    return [[branch.sublayer.kind for branch in layer.branches] for layer in model_spec(model).layers]


def tensor_shapes(model: TransformerConfig) -> dict[str, tuple[int, ...]]:
    return {part.name: part.shape for part in logical_tensors(model)}


def matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def flag_for(names: Collection[str]) -> str:
    """The flag that would add these tensors."""
    globs = without_numbers("mtp.*" if is_mtp_tensor(name) else escape(name) for name in names)
    if not 0 < len(globs) <= _GLOBS_SUGGESTED:
        globs = ["*"]
    return f"--add-weights {shlex.join(globs)}"


def list_new_weights(names: Collection[str], globs: Sequence[str]) -> list[str]:
    """Notices that name each of the tensors that `globs` have added, and each glob that added none."""
    notices = []
    if names:
        listed = names if len(names) <= _GLOBS_SUGGESTED else without_numbers(names)
        notices.append(
            f"{len(names):,} new tensor(s) start from their initial values, as --add-weights asks: {', '.join(listed)}."
        )
    if idle := [glob for glob in globs if not matching(names, [glob])]:
        notices.append(
            f"--add-weights {describe_names(idle)} changes nothing: it applies only to tensors that the model has and "
            "its source lacks, and matches none of those."
        )
    return notices


def without_numbers(names: Iterable[str]) -> list[str]:
    """One entry stands for all layers and experts."""
    return list(dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", name) for name in names))
