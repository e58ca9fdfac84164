"""Megatron-style distributed training: one run, any layout.

Names are imported on first use, so that reading settings or printing help does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megatron_lite import moved

if TYPE_CHECKING:
    from megatron_lite import parallel_state
    from megatron_lite.config import TransformerConfig
    from megatron_lite.models import GPTModel
    from megatron_lite.transformer import ParallelTransformerBlock, ParallelTransformerLayer

__version__ = "0.1.0"
__all__ = [
    "GPTModel",
    "ParallelTransformerBlock",
    "ParallelTransformerLayer",
    "TransformerConfig",
    "parallel_state",
]

_HOMES = {
    "GPTModel": "models",
    "ParallelTransformerBlock": "transformer",
    "ParallelTransformerLayer": "transformer",
    "TransformerConfig": "config",
}

moved.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "parallel_state":
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
