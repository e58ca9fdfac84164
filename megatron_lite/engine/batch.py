"""From a step's global batch to the micro-batches of one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig, validate_sequence
from megatron_lite.data import Dataset
from megatron_lite.data.fetching import read_samples
from megatron_lite.engine.lookahead import look_ahead
from megatron_lite.engine.objective import SAMPLE_KEYS, Objective
from megatron_lite.errors import DataError
from megatron_lite.layout import context_spans
from megatron_lite.tensor_parallel.cross_entropy import IGNORE_INDEX

_ID_KEYS = ("tokens", "labels", "position_ids")
ROUTED_EXPERTS = "routed_experts"


class SampleSequence(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Samples:
    """A run of a dataset's samples, as a global batch. Each rank reads only its own.

        engine.train_step(Samples(dataset, range(engine.consumed_samples, engine.consumed_samples + 8)))

    Attributes:
        dataset: `dataset[i]` is a mapping with "tokens" and "labels".
        indices: Of the batch's samples in it.
    """

    dataset: Dataset | SampleSequence
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int, /) -> Mapping[str, Any]:
        return self.dataset[self.indices[index]]


GlobalBatch = SampleSequence | Mapping[str, Any]
"""A sequence of samples, or a mapping of `[batch, s]` arrays. See `data.Dataset` for the keys."""


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of a step. Each tensor is `[micro-batches, b, s/cp]`.

    Attributes:
        size: Samples in the global batch.
        first_samples: Each micro-batch's offset in the global batch.
        documents: By micro-batch and sample, the boundaries that attention never crosses.
        lengths: `[micro-batches, b]`: where each sample's padding starts. Only an MoE's routers need it.
        lookahead: The tokens, labels and loss mask of multi-token prediction, each `[micro-batches, depths, b, s/cp]`.
        whole: What an `Objective` sees, which CP does not split: `[micro-batches, b, s]`, or per sample no s.
    """

    size: int
    seq_length: int
    first_samples: range
    tensors: dict[str, Tensor]
    documents: list[tuple[tuple[int, ...], ...]] | None
    lengths: Tensor | None = field(default=None, kw_only=True)
    lookahead: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    whole: dict[str, Tensor] = field(default_factory=dict, kw_only=True)

    def to(self, device: torch.device) -> LocalBatch:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> LocalBatch:
        """With `change` applied to each of its tensors."""

        def each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {key: change(tensor) for key, tensor in tensors.items()}

        return replace(
            self,
            tensors=each(self.tensors),
            lengths=None if self.lengths is None else change(self.lengths),
            lookahead=each(self.lookahead),
            whole=each(self.whole),
        )

    def without_routed_experts(self) -> LocalBatch:
        """For another model, whose routers make their own choices."""
        return replace(self, tensors={key: tensor for key, tensor in self.tensors.items() if key != ROUTED_EXPERTS})

    def only(self, index: int) -> LocalBatch:
        """One of the micro-batches, at its place in the step, for a forward pass of its own."""
        part = slice(index, index + 1)
        documents = None if self.documents is None else self.documents[part]
        one = replace(self, lookahead={}, whole={}).map(lambda tensor: tensor[part])
        return replace(one, first_samples=self.first_samples[part], documents=documents)

    def real_samples(self, index: int) -> int:
        """How many of a micro-batch's samples, from the first, are not there only to fill it up."""
        return min(max(self.size - self.first_samples[index], 0), self.tensors["tokens"].shape[1])

    def check_all_used(self) -> None:
        """Without a custom loss to read it, another key is a mistake that would go unnoticed."""
        if unused := sorted(self.tensors.keys() - {*_ID_KEYS, "loss_mask", ROUTED_EXPERTS}):
            raise DataError(
                f"Nothing reads the batch's {unused[0]!r}. Remove it: mark padding with labels of {IGNORE_INDEX} or a "
                "'loss_mask', and limit attention with 'document_ids'. Or name it in an Objective's token_fields."
            )

    def microbatch(self, index: int) -> dict[str, Tensor]:
        return {key: tensor[index] for key, tensor in self.tensors.items()}


def load_batch(
    batch: GlobalBatch,
    micro_batch_size: int,
    model: TransformerConfig,
    context: ParallelContext,
    *,
    masks_eod: bool = False,
    objective: Objective | None = None,
) -> LocalBatch:
    """Read this rank's samples, on the host. As in Megatron-LM, consecutive micro-batches go round the ranks.

    A batch that does not divide is filled up with copies of its first sample, which take no loss.
    `masks_eod` says that the loss mask hides the ends of documents, and so tells nothing of padding.
    """
    sample_fields = objective.sample_fields if objective else ()
    samples = list(_rows(batch, sample_fields)) if isinstance(batch, Mapping) else batch
    if not hasattr(samples, "__len__"):
        raise _not_a_batch(f"this is a {type(samples).__name__}")
    if not len(samples):
        raise DataError("The batch is empty. Give it at least one sample.")
    stride = micro_batch_size * context.layout.dp
    first = micro_batch_size * context.coordinates.dp
    first_samples = range(first, first + -(-len(samples) // stride) * stride, stride)
    numbers = np.add.outer(first_samples, range(micro_batch_size)).ravel()
    real = numbers < len(samples)
    chosen = (numbers * real).tolist()
    if isinstance(samples, Samples):
        rows = read_samples(samples.dataset, [samples.indices[number] for number in chosen])
    else:
        rows = [samples[number] for number in chosen]
    arrays = stack_samples(rows, sample_fields=sample_fields)
    given = batch if isinstance(batch, Mapping) else rows[0]
    in_bf16 = {key for key, values in given.items() if getattr(values, "dtype", None) is torch.bfloat16} - {"loss_mask"}

    seq_length = arrays["tokens"].shape[1]
    validate_sequence(model, context.layout, seq_length)
    labels = arrays["labels"]
    arrays["loss_mask"] = (arrays.get("loss_mask", 1) * (labels != IGNORE_INDEX) * real[:, None]).astype(np.float32)
    ends = _padding_starts(labels != IGNORE_INDEX if masks_eod else arrays["loss_mask"] != 0)
    lengths = None
    if model.num_moe_experts and (ends < seq_length).any():
        lengths = torch.from_numpy(ends).view(-1, micro_batch_size)
    arrays["labels"] = np.where(labels == IGNORE_INDEX, 0, labels)
    _check_ids(arrays, model)
    if ROUTED_EXPERTS in arrays:
        _check_routed_experts(arrays[ROUTED_EXPERTS], model)
    documents = None
    if (document_ids := arrays.pop("document_ids", None)) is not None:
        bounds = [(0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), seq_length) for row in document_ids]
        documents = [tuple(bounds[n : n + micro_batch_size]) for n in range(0, len(bounds), micro_batch_size)]

    def by_microbatch(key: str, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if key in _ID_KEYS:
            tensor = tensor.long()
        elif key in in_bf16:
            tensor = tensor.bfloat16()
        return tensor.unflatten(0, (-1, micro_batch_size))

    whole = {}
    if objective is not None:
        whole = {key: by_microbatch(key, arrays[key]) for key in SAMPLE_KEYS if key in arrays}
        fields = [key for key in (*objective.token_fields, *sample_fields) if key in arrays]
        whole |= {key: by_microbatch(key, arrays.pop(key)) for key in fields}
    spans = context_spans(seq_length, context.layout.cp, context.coordinates.cp)
    tensors = {
        key: by_microbatch(key, np.concatenate([array[:, start:stop] for start, stop in spans], axis=1))
        for key, array in arrays.items()
    }
    lookahead = {}
    if depths := model.mtp_num_layers:
        for key, array in look_ahead(arrays, depths, padding_starts=ends, document_ids=document_ids).items():
            mine = torch.from_numpy(np.concatenate([array[..., start:stop] for start, stop in spans], axis=-1))
            if key in _ID_KEYS:
                mine = mine.long()
            lookahead[key] = mine.unflatten(0, (-1, micro_batch_size)).transpose(1, 2).contiguous()
    local = LocalBatch(
        len(samples), seq_length, first_samples, tensors, documents, lengths=lengths, lookahead=lookahead, whole=whole
    )
    if context.device.type != "cuda":
        return local
    with torch.cuda.device(context.device):  # This may be a loader's thread.
        return local.map(lambda tensor: tensor.pin_memory())


def without_loss_inputs(batch: GlobalBatch) -> GlobalBatch:
    """For scoring: without the loss mask, or the fields that the batch carries for some engine's objective.

    A key that seems meant for the model stays, to be refused, since the scores would be wrong without it.
    """

    def kept(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: values for key, values in entries.items() if _is_meant_for_the_model(key)}

    if isinstance(batch, Mapping):
        return kept(batch)
    if not hasattr(batch, "__len__"):
        return batch  # `load_batch` says what a batch is.
    samples = [batch[number] for number in range(len(batch))]
    return [kept(sample) if isinstance(sample, Mapping) else sample for sample in samples]


@cache
def _is_meant_for_the_model(key: str) -> bool:
    inputs = (*_ID_KEYS, "document_ids", ROUTED_EXPERTS, "attention_mask")
    return bool(get_close_matches(str(key), inputs, cutoff=0.85))


def _padding_starts(is_target: np.ndarray) -> np.ndarray:
    """Padding is whatever follows a sample's last target: under causal attention, no loss depends on it."""
    return (is_target * np.arange(1, is_target.shape[1] + 1)).max(axis=1)


def _not_a_batch(found: str) -> DataError:
    return DataError(
        f"A batch is a mapping of [batch, sequence] arrays, or a list of one mapping per sample, but {found}. "
        "Give {'tokens': ..., 'labels': ...}."
    )


def to_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        try:
            return np.asarray(values)
        except ValueError:
            raise DataError(
                f"An entry of the batch has rows of different lengths. Pad the samples, with labels of {IGNORE_INDEX}."
            ) from None
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()  # numpy has no bf16.


def _rows(batch: Mapping[str, Any], sample_fields: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    arrays = {key: to_numpy(values) for key, values in batch.items()}
    too_flat = any(array.ndim < (1 if key in sample_fields else 2) for key, array in arrays.items())
    if too_flat or len({array.shape[:1] for array in arrays.values()}) > 1:
        shapes = {key: list(array.shape) for key, array in arrays.items()}
        but_for = f", or for {', '.join(sample_fields)} [batch]" if sample_fields else ""
        raise DataError(f"Every entry of a batch must have the shape [batch, sequence]{but_for}, but got {shapes}.")
    return (dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True))


def stack_samples(samples: list[Mapping[str, Any]], *, sample_fields: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Check the samples' form, and make one `[samples, s]` array of each key. `sample_fields` have no s."""
    for sample in samples:
        if not hasattr(sample, "items"):
            raise _not_a_batch(f"a sample is a {type(sample).__name__}")
    rows = [{key: to_numpy(values) for key, values in sample.items()} for sample in samples]
    if not {"tokens", "labels"} <= rows[0].keys():
        raise DataError(f"A sample needs 'tokens' and 'labels' (the next tokens), but has {sorted(rows[0])}.")
    length = rows[0]["tokens"].shape
    for row in rows:
        per_token = [array for key, array in row.items() if key not in sample_fields]
        if row.keys() != rows[0].keys() or len(length) != 1 or any(a.shape[:1] != length for a in per_token):
            shapes = {key: list(array.shape) for key, array in row.items()}
            raise DataError(
                f"Every sample must have the keys {sorted(rows[0])}, each with one value per token, but one "
                f"has {shapes} beside tokens of {list(length)}. Pad the samples, with labels of {IGNORE_INDEX}."
            )
    for key in rows[0]:
        if len(shapes_of_key := {row[key].shape for row in rows}) > 1:
            raise DataError(f"Every sample's {key!r} must have one shape, but they have {sorted(shapes_of_key)}.")
    arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    _check_values(arrays)
    return arrays


def _check_values(arrays: dict[str, np.ndarray]) -> None:
    if not arrays["tokens"].size:
        raise DataError("The batch's samples have no tokens. Give each at least one.")
    for key, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise DataError(f"A batch's {key!r} must be numbers, but are {array.dtype}. Convert or remove them.")
        if array.ndim > 2 and key in (*_ID_KEYS, "loss_mask", "document_ids"):
            raise DataError(f"A batch's {key!r} must be [batch, sequence], but has {array.ndim} dimensions.")


def expert_layers(model: TransformerConfig) -> list[int]:
    """The layers that a batch's routed experts are for. Those of multi-token prediction always choose their own."""
    return [layer for layer in model_spec(model).moe_layers if layer < model.num_layers]


def _check_routed_experts(experts: np.ndarray, model: TransformerConfig) -> None:
    if not model.moe_enable_routing_replay:
        raise DataError(f"The batch has {ROUTED_EXPERTS!r}. Add --moe-enable-routing-replay, or remove them.")
    shape = (len(expert_layers(model)), model.moe_router_topk)
    if experts.shape[2:] != shape or experts.dtype.kind not in "iu":
        raise DataError(
            f"A batch's {ROUTED_EXPERTS!r} must be integers of the shape [batch, sequence, {shape[0]} MoE layers, "
            f"{shape[1]} experts], but are {experts.dtype} of {list(experts.shape)}."
        )
    given = np.sort(experts[(experts != -1).any(-1)], axis=-1)
    if (given < 0).any() or (given >= model.num_moe_experts).any() or (given[:, 1:] == given[:, :-1]).any():
        raise DataError(
            f"A token's {ROUTED_EXPERTS!r} must be distinct, and from 0 to {(model.num_moe_experts or 0) - 1}. "
            "To let the router choose, make them all -1."
        )


def _check_ids(arrays: dict[str, np.ndarray], model: TransformerConfig) -> None:
    limits = {"tokens": (model.vocab_size, "--vocab-size"), "labels": (model.vocab_size, "--vocab-size")}
    if "position_ids" in arrays and model.position_embedding_type == "learned_absolute":
        limits["position_ids"] = (model.max_position_embeddings or 0, "--max-position-embeddings")
    for key, (limit, flag) in limits.items():
        ids = arrays[key]
        if ids.dtype.kind not in "iu":
            raise DataError(f"A batch's {key} must be integers, but are {ids.dtype}.")
        if (outside := ids[(ids < 0) | (ids >= limit)]).size:
            raise DataError(f"A batch's {key} hold {outside[0]}, but {flag} is {limit}. Mend the data, or raise it.")
