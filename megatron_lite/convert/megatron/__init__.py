"""Megatron-LM's checkpoints, read and written without Megatron."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.convert.megatron.folders import is_megatron_checkpoint

if TYPE_CHECKING:
    from megatron_lite.convert.megatron.importer import MegatronSource
    from megatron_lite.data import Tokenizer

__all__ = ["is_megatron_checkpoint", "open_source"]


def open_source(
    path: str | os.PathLike[str],
    settings: str | os.PathLike[str] | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    leave_out: Sequence[str] = (),
) -> MegatronSource:
    """A --save folder or one iteration of it.

    `settings` is a YAML file of our flags, for what `args` lack. `tokenizer` tells where the padding begins.
    `leave_out` has globs of the tensors and `args` that may be dropped.
    """
    from megatron_lite.convert.megatron.importer import MegatronSource

    return MegatronSource(Path(path), Path(settings) if settings else None, tokenizer, leave_out=leave_out)
