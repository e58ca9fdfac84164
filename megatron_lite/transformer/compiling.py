"""`--compile`: the stretches of a layer that hold no collective, each as one graph that all layers share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.rng import Dropout

Output = TypeVar("Output")


def compiles(config: TransformerConfig, context: ParallelContext) -> bool:
    return config.compile and context.device.type != "meta"


def maybe_compile(enabled: bool, function: Callable[..., Output], *inputs: Any) -> Output:
    """Call `function`: as a graph if enabled, or as a part of the graph that is being traced."""
    if not enabled or is_dynamo_compiling():
        return function(*inputs)
    return _compiled(function)(*inputs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def with_tensor_key(dropout: Dropout | None) -> Dropout | None:
    """A mask as a graph must take it. A number would be a constant of the graph, and each step has other keys."""
    if dropout is None:
        return None
    key: Any = torch.full((), dropout.key, dtype=torch.int64, device=dropout.rows.device)
    return replace(dropout, key=key)
