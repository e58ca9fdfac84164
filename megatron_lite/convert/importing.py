"""Imports another framework's model as a checkpoint: what every kind of source shares."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from megatron_lite.checkpoint import CheckpointWriter, Shard, list_checkpoints
from megatron_lite.checkpoint.folders import has_manifest
from megatron_lite.config import TransformerConfig, validate_model
from megatron_lite.config.data import DataConfig
from megatron_lite.convert import huggingface, megatron
from megatron_lite.convert.destination import check_destination, new_checkpoint_root
from megatron_lite.convert.progress import progress_bar
from megatron_lite.data import Tokenizer, build_tokenizer
from megatron_lite.data.downloads import local_copy
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.layout import Layout
from megatron_lite.models import logical_tensors
from megatron_lite.models.stored import TOKENIZER_FOLDER, Metadata
from megatron_lite.storage import Location, StrLocation, locate


class ImportSource(Protocol):
    """A model in another format, which has been opened but not yet read."""

    @property
    def config(self) -> TransformerConfig: ...

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Is not asked for when the user names another."""

    @property
    def origin(self) -> dict[str, Any]:
        """JSON that is kept for later exports, as `Metadata.origin`."""

    @property
    def dtype(self) -> str:
        """The name of the dtype that the model computes in."""

    def tensors(self) -> Iterator[Shard]:
        """Pieces that tile every logical tensor once, in any order. Each is written before the next is made."""


def open_any(
    source: StrLocation,
    settings: str | os.PathLike[str] | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    leave_out: Sequence[str] = (),
) -> ImportSource:
    """A Megatron-LM checkpoint, which may need `settings` and `tokenizer`, or a Hugging Face name or folder."""
    folder = locate(source).expanduser()
    if has_manifest(folder) or list_checkpoints(folder):
        raise CheckpointError(
            f"{source} is already a megatron-lite checkpoint. Give it to --load or --pretrained-checkpoint."
        )
    path = local_copy(folder)
    if megatron.is_megatron_checkpoint(path):
        return megatron.open_source(path, settings, tokenizer, leave_out=leave_out)
    if settings is not None:
        raise ConfigError(
            f"--config describes a Megatron-LM checkpoint, and {source} is not one. Leave it out: a Hugging Face "
            "model has its settings in config.json."
        )
    return huggingface.open_source(source, leave_out=leave_out)


def import_checkpoint(
    source: StrLocation,
    dest: StrLocation,
    *,
    tokenizer: str | None = None,
    settings: str | os.PathLike[str] | None = None,
    progress: bool = False,
    leave_out: Sequence[str] = (),
) -> Location:
    """Write another framework's model as `dest/iter_0000000`, and return that path. Weights keep their dtype.

    Args:
        source: A name on the Hugging Face hub, a model's folder, or a folder that Megatron-LM saved.
        dest: A new or empty folder, as a path or a URL.
        tokenizer: What --tokenizer-model takes. It replaces the source's own.
        settings: A YAML file of flags, for what a Megatron-LM checkpoint does not record.
        progress: Show a bar.
        leave_out: Globs. A tensor or a setting of the source that the model has no place for must match one.

    Example:
        import_checkpoint("HuggingFaceTB/SmolLM2-135M", "checkpoints/smol")
    """
    check_destination(dest)
    given = None if tokenizer is None else build_tokenizer(DataConfig(tokenizer_model=tokenizer), None)
    opened = open_any(source, settings, given, leave_out=leave_out)
    config = opened.config
    validate_model(config, Layout())
    chosen = given or opened.tokenizer
    if given and given.vocab_size > config.vocab_size:
        raise DataError(
            f"--tokenizer-model {tokenizer} has {given.vocab_size:,} ids, but the model has only "
            f"{config.vocab_size:,}. Give the tokenizer that the model was trained with."
        )
    shapes = {part.name: tuple(part.shape) for part in logical_tensors(config)}
    metadata = Metadata(config.architecture(), params_dtype=opened.dtype, origin=opened.origin)
    with (
        new_checkpoint_root(dest) as root,
        CheckpointWriter(root, 0) as writer,
        progress_bar(sum(map(math.prod, shapes.values())), "Importing", show=progress) as bar,
    ):
        writer.write_file(0, _checked(opened.tensors(), shapes, str(source), bar.update))
        extras = (lambda folder: chosen.save(folder / TOKENIZER_FOLDER)) if chosen else None
        written = writer.commit(metadata.to_json(), extras=extras)
    return locate(dest) / written.name


def _checked(
    shards: Iterator[Shard], shapes: dict[str, tuple[int, ...]], source: str, advance: Callable[[int], object]
) -> Iterator[Shard]:
    advice = "Check that its weights and its settings belong to the same model."
    missing = dict.fromkeys(shapes)
    for shard in shards:
        if shard.name not in shapes:
            raise CheckpointError(f"{source} has a tensor {shard.name}, which its model has no place for. {advice}")
        if tuple(shard.shape) != shapes[shard.name]:
            raise CheckpointError(
                f"{source} has {shard.name} of shape {list(shard.shape)}, but its settings call for "
                f"{list(shapes[shard.name])}. {advice}"
            )
        missing.pop(shard.name, None)
        yield shard
        advance(shard.box.numel)
        # Otherwise this tensor would stay alive while the next is read.
        del shard
    if missing:
        raise CheckpointError(f"{source} lacks the tensor {next(iter(missing))}. {advice}")
