"""Where a run's first weights come from: a checkpoint, or a Hugging Face name or folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megatron_lite import storage
from megatron_lite.checkpoint import Checkpoint, DamagedCheckpointError, Shard, find_checkpoint, list_checkpoints
from megatron_lite.data import Tokenizer
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.models.stored import Metadata, stored_shapes, stored_tokenizer
from megatron_lite.storage import Location, StrLocation, Url, locate

_ROWS_AT_A_TIME = 4096


def _passing_over(path: Location, error: DamagedCheckpointError) -> str:
    cause = error.finding or error
    return f"WARNING: passing over the damaged checkpoint {path}, so the steps since the one before are lost. {cause}."


@dataclass(frozen=True)
class WeightSource:
    """`read(name, box, out=None)` gives a region of a logical tensor. `older` are the run's earlier saves.

    `used_globs` are those of --leave-out that its reader had a use for.
    """

    path: Location
    iteration: int
    metadata: Metadata
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[..., Tensor]
    tokenizer: Callable[[], Tokenizer | None]
    older: tuple[Location, ...] = ()
    used_globs: tuple[str, ...] = field(default=(), kw_only=True)

    @classmethod
    def of_run(cls, path: StrLocation, warn: Callable[[str], None]) -> WeightSource:
        """A --save folder's newest checkpoint that opens. One that is named outright has no stand-in."""
        newest = find_checkpoint(path) or locate(path)
        return cls._first_whole([newest, *(p for p in reversed(list_checkpoints(path).values()) if p != newest)], warn)

    def fall_back(self, error: DamagedCheckpointError, warn: Callable[[str], None]) -> WeightSource:
        """The next older checkpoint that opens, after `error` in reading this one."""
        if not self.older:
            raise error
        warn(_passing_over(self.path, error))
        return self._first_whole(self.older, warn)

    @classmethod
    def _first_whole(cls, paths: Sequence[Location], warn: Callable[[str], None]) -> WeightSource:
        for index, path in enumerate(paths[:-1], 1):
            try:
                return replace(cls.of_checkpoint(path), older=tuple(paths[index:]))
            except DamagedCheckpointError as error:
                warn(_passing_over(path, error))
        return cls.of_checkpoint(paths[-1])

    @classmethod
    def of_checkpoint(cls, path: StrLocation) -> WeightSource:
        checkpoint = Checkpoint(path)
        checkpoint.verify_extras()
        metadata = Metadata.of(checkpoint)
        stored_shapes(checkpoint, metadata.model())
        return cls(
            checkpoint.path,
            checkpoint.iteration,
            metadata,
            checkpoint.shapes,
            checkpoint.read,
            lambda: stored_tokenizer(checkpoint),
        )

    @classmethod
    def of_model(cls, path: StrLocation, *, leave_out: Sequence[str] = ()) -> WeightSource:
        """A Hugging Face model is read with no converted copy: where it lies, or from a URL after a download."""
        if find_checkpoint(path):
            return cls.of_checkpoint(path)
        folder = locate(path)
        is_a_model = storage.exists(folder / "config.json")
        if not is_a_model and storage.exists(folder / "adapter_config.json"):
            raise CheckpointError(
                f"{path} is a PEFT adapter, without its base model. Give the --save folder of its run, or a model "
                "with the adapter merged in."
            )
        if not is_a_model and (isinstance(folder, Url) or folder.is_dir()):
            return cls.of_checkpoint(path)
        from megatron_lite.convert.huggingface.importer import HuggingFaceSource

        # The other globs may be meant for the tensors of a kind of layer that the run swaps out. Loading judges them.
        model = HuggingFaceSource(path, leave_out=leave_out, warn_of_idle_globs=False)
        metadata = Metadata(model.config.architecture(), params_dtype=model.dtype, origin=model.origin)
        source = cls(locate(model.name), 0, metadata, model.shapes, model.read, lambda: model.tokenizer)
        return replace(source, used_globs=model.used_globs)

    def fill(self, shard: Shard) -> None:
        """Rows that the source lacks, those of new tokens, get the mean of its own.

        A new token's logit then starts as the mean of the others, so it upsets no prediction.
        """
        stored = Box.whole(self.shapes[shard.name])
        known = shard.box.intersect(stored)
        if known != shard.box:
            rows = stored.stop[0]
            runs = (stored.along(0, n, min(n + _ROWS_AT_A_TIME, rows)) for n in range(0, rows, _ROWS_AT_A_TIME))
            total = torch.stack([self.read(shard.name, run).sum(0, dtype=torch.float64) for run in runs]).sum(0)
            shard.tensor.copy_((total / rows)[shard.box.slices[1:]])
        if known is not None:
            self.read(shard.name, known, out=shard.tensor[known.relative_to(shard.box).slices])


Source = WeightSource  # Its name in the first release.
