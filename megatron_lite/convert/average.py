"""The mean of several checkpoints' weights, as a checkpoint of its own."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.architecture.option import flag_of
from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard
from megatron_lite.checkpoint.chunks import cut_box
from megatron_lite.convert.destination import check_destination, new_checkpoint_root
from megatron_lite.convert.progress import progress_bar
from megatron_lite.convert.reshard import copy_extras
from megatron_lite.data.tokenizer import NullTokenizer
from megatron_lite.data.tokenizer.agreement import tokenizers_agree
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Box
from megatron_lite.models.omissions import describe_names
from megatron_lite.models.stored import Metadata, stored_shapes, stored_tokenizer, unexpected_tensors
from megatron_lite.storage import Location, StrLocation, locate

# Elements. A stored chunk that straddles two reads is read twice, so a read spans several.
_READ_SIZE = 1 << 23


def average_checkpoints(
    sources: Sequence[StrLocation],
    dest: StrLocation,
    *,
    weights: Sequence[float] | None = None,
    progress: bool = False,
) -> Location:
    """Write `dest/iter_NNNNNNN` and return that path. It has no optimizer state; all else is the latest source's.

    Args:
        sources: Two or more checkpoints of one model, saved under any layouts.
        dest: A new or empty folder.
        weights: One for each source, in any scale. Default: equal ones.
        progress: Show a bar.
    """
    shares = _shares(weights, len(sources))
    check_destination(dest)
    checkpoints = [Checkpoint(source) for source in sources]
    latest = max(reversed(checkpoints), key=lambda checkpoint: checkpoint.iteration)
    shapes = _weight_shapes(latest)
    metadata = Metadata.of(latest)
    if metadata.model().lora_rank:
        raise ConfigError(
            f"{latest.path} has LoRA adapters, and the mean of their factors is not the mean of their products. Merge "
            "each checkpoint first, with `export --format hf` and `import`, and average those."
        )
    _check_distinct(checkpoints)
    for checkpoint in checkpoints:
        if checkpoint is not latest:
            _check_same_model(checkpoint, latest, shapes)
    latest.verify_extras()
    if counters := [name for name in shapes if not latest.tensors[name].dtype.is_floating_point]:
        warnings.warn(f"Taken from {latest.path}, since they are not floats: {describe_names(counters)}.", stacklevel=2)

    def shards(advance: Callable[[int], object]) -> Iterator[Shard]:
        for name, shape in shapes.items():
            for box in cut_box(Box.whole(shape), _READ_SIZE):
                tensor = latest.read(name, box) if name in counters else _mean(checkpoints, shares, name, box)
                yield Shard(name, shape, box, tensor)
                advance(box.numel)

    parts = [
        {"path": str(checkpoint.path), "iteration": checkpoint.iteration, "share": share}
        for checkpoint, share in zip(checkpoints, shares, strict=True)
    ]
    with (
        new_checkpoint_root(dest) as root,
        CheckpointWriter(root, latest.iteration) as writer,
        progress_bar(sum(map(math.prod, shapes.values())), "Averaging", show=progress) as bar,
    ):
        writer.write_file(0, shards(bar.update))
        metadata = replace(metadata, optimizer=None, run={"average_of": parts})
        written = writer.commit(metadata.to_json(), extras=partial(copy_extras, latest))
    return locate(dest) / written.name


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    if count < 2:
        raise ConfigError(
            "Give two or more checkpoints to average, and then the destination. A --save folder stands for its newest "
            "checkpoint; for all of them, write FOLDER/iter_*."
        )
    if weights is None:
        return [1 / count] * count
    if len(weights) != count:
        raise ConfigError(f"--weights has {len(weights)} number(s) for {count} checkpoints. Give one for each.")
    total = sum(weights)
    if not (all(weight > 0 for weight in weights) and math.isfinite(total)):
        raise ConfigError(f"--weights is {list(weights)}, but each must be a positive, finite number.")
    return [weight / total for weight in weights]


def _weight_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of all but the optimizer's state, so of a custom head too."""
    shapes = stored_shapes(checkpoint, Metadata.of(checkpoint).model())
    return shapes | {name: checkpoint.tensors[name].shape for name in unexpected_tensors(checkpoint.tensors, shapes)}


def _check_distinct(checkpoints: Sequence[Checkpoint]) -> None:
    paths = [checkpoint.path.resolve() for checkpoint in checkpoints]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise ConfigError(f"{twice} is given twice. Name each checkpoint once; --weights makes one count for more.")


def _check_same_model(checkpoint: Checkpoint, latest: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> None:
    def refusal(cause: str) -> ConfigError:
        return ConfigError(
            f"{checkpoint.path} is not the same model as {latest.path}: {cause}. Average checkpoints of one model."
        )

    model = Metadata.of(checkpoint).model()
    if settings := differing_settings(model, Metadata.of(latest).model()):
        raise refusal(f"they differ in {', '.join(flag_of(name, model.details(name)) for name in settings)}")
    if odd := sorted({name for name, _ in _weight_shapes(checkpoint).items() ^ shapes.items()}):
        raise refusal(f"they differ in the tensors {describe_names(odd)}")
    if checkpoint.extras != latest.extras:  # One tokenizer can be written in several ways.
        stored = [stored_tokenizer(checkpoint), stored_tokenizer(latest)]
        # A NullTokenizer says nothing of what the ids mean.
        known = [tokenizer for tokenizer in stored if tokenizer and not isinstance(tokenizer, NullTokenizer)]
        if len(known) == 2 and not tokenizers_agree(*known):
            raise refusal("their tokenizers make other ids")


def _mean(checkpoints: Sequence[Checkpoint], shares: Sequence[float], name: str, box: Box) -> torch.Tensor:
    """Summed in float64, and stored in at least float32: 16 bits would round away what the averaging gains."""
    total = torch.zeros(box.shape, dtype=torch.float64, device="cpu")
    one = torch.empty_like(total)
    for checkpoint, share in zip(checkpoints, shares, strict=True):
        total.add_(checkpoint.read(name, box, out=one), alpha=share)
    dtypes = (checkpoint.tensors[name].dtype for checkpoint in checkpoints)
    return total.to(reduce(torch.promote_types, dtypes, torch.float32))
