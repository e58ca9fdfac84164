"""`--freeze`: which parameters need no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from megatron_lite.config import TransformerConfig
from megatron_lite.layout import ParamSpec
from megatron_lite.models.inventory import parameter_sizes
from megatron_lite.tensor_parallel import sharded_tensors


def is_frozen(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def trained_sizes(model: TransformerConfig, globs: Sequence[str]) -> dict[str, int]:
    """The elements of each logical parameter that is left to train, by name."""
    sizes = parameter_sizes(model, trainable_only=True)
    return {name: size for name, size in sizes.items() if not is_frozen(name, globs)}


def logical_names(spec: ParamSpec) -> list[str]:
    """Of all its parts, and of every expert on any rank."""
    if not spec.experts:
        return [part.name for part in spec.parts]
    return [part.name.format(expert=expert) for expert in range(spec.experts) for part in spec.parts]


def freeze(model: nn.Module, globs: Sequence[str]) -> None:
    """Turn off the gradient of each parameter whose logical tensors all match.

    One that is frozen only in part keeps its gradient, and the optimizer passes over that part. Experts on other ranks
    count too: backward has collectives, so every rank must run the same one.
    """
    for spec, tensor in sharded_tensors(model) if globs else ():
        if all(is_frozen(name, globs) for name in logical_names(spec)):
            tensor.requires_grad_(False)
