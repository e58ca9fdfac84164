"""What a checkpoint holds, and whether it is whole."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import Checkpoint, DamagedCheckpointError, list_checkpoints, list_incomplete
from megatron_lite.checkpoint.chunks import DTYPE_NAMES
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.config.settings import all_settings
from megatron_lite.convert.progress import progress_bar
from megatron_lite.models import count_parameters, logical_tensors
from megatron_lite.models.stored import Metadata, stored_tokenizer, unexpected_tensors
from megatron_lite.storage import Location, StrLocation, Url, locate

_ITERATION_FOLDER = re.compile(r"iter_([0-9]{7,})")


def describe_checkpoint(path: StrLocation) -> dict[str, Any]:
    """A JSON value, from the manifest and the tokenizer. It reads no tensor."""
    checkpoint = Checkpoint(path)
    metadata = Metadata.of(checkpoint)
    tokenizer = stored_tokenizer(checkpoint)
    config = metadata.model()
    layout_flags = [setting.flag for setting in all_settings() if setting.details.kind == "layout"]
    return {
        "path": str(checkpoint.path),
        "iteration": checkpoint.iteration,
        "iterations": list(list_checkpoints(path)) or [checkpoint.iteration],
        "consumed_samples": metadata.consumed_samples,
        "parameters": count_parameters(config),
        "params_dtype": metadata.params_dtype,
        "architecture": config.architecture(),
        "layout": {flag: metadata.settings[flag] for flag in layout_flags if flag in metadata.settings},
        "optimizer": metadata.optimizer,
        "tokenizer": tokenizer
        and {"type": type(tokenizer).__name__, "vocab_size": tokenizer.vocab_size, "eod": tokenizer.eod},
        "origin": metadata.origin,
        "bytes": checkpoint.nbytes,
        "files": {name: info.size for name, info in checkpoint.files.items()},
        "unexpected_tensors": unexpected_tensors(checkpoint.tensors, {part.name for part in logical_tensors(config)}),
        "tensors": {
            name: {"shape": list(info.shape), "dtype": DTYPE_NAMES[info.dtype], "elements": math.prod(info.shape)}
            for name, info in checkpoint.tensors.items()
        },
    }


def verify_checkpoint(path: StrLocation, *, progress: bool = False) -> Checkpoint:
    """Check every byte of the newest checkpoint. Raises `DamagedCheckpointError` whatever older ones are whole.

    Args:
        path: A --save folder or one iter_* folder, as a path or a URL.
        progress: Show a bar.
    """
    folder = locate(path)
    broken = _newest_in_store(folder) if isinstance(folder, Url) else _newest_without_manifest(folder)
    if broken is not None:
        raise DamagedCheckpointError.at(broken / MANIFEST, "the file is missing")
    checkpoint = Checkpoint(path)
    with progress_bar(checkpoint.nbytes, "Verifying", unit="B", show=progress) as bar:
        checkpoint.verify(bar.update)
    return checkpoint


def _newest_in_store(path: Url) -> Location | None:
    """As `_newest_without_manifest`. But here a save under way has no manifest either, and that is no damage."""
    if _ITERATION_FOLDER.fullmatch(path.name) and path in list_incomplete(path.parent).values():
        return path
    incomplete = list_incomplete(path)
    if incomplete and max(incomplete) > max(list_checkpoints(path), default=-1):
        return incomplete[max(incomplete)]
    return None


def _newest_without_manifest(path: Path) -> Path | None:
    """Loading passes over such a folder. But a save names a folder only once it is whole, so this is damage."""
    committed = list_checkpoints(path)
    matches = filter(None, (_ITERATION_FOLDER.fullmatch(folder.name) for folder in path.glob("iter_*/")))
    iteration, name = max(((int(match[1]), match[0]) for match in matches), default=(-1, ""))
    if committed:
        return path / name if iteration > max(committed) else None
    # With no checkpoint beside it, only its files tell our folder from another program's.
    folder = path / name
    return folder if any(folder.glob("rank_*.safetensors")) and not os.path.lexists(folder / MANIFEST) else None
