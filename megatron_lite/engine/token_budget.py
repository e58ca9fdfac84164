"""Packs samples of any length into rows of about equal work, each within a budget of tokens."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.config import JobConfig, validate_sequence
from megatron_lite.engine.batch import ROUTED_EXPERTS, to_numpy
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.layout import Layout
from megatron_lite.tensor_parallel.cross_entropy import IGNORE_INDEX

_PADDING = {"labels": IGNORE_INDEX, ROUTED_EXPERTS: -1}
# Kernels keep a plan for each shape that they see, so rows come in few lengths.
_LENGTH_UNIT = 16


class _Span(NamedTuple):
    row: int
    start: int
    stop: int


class PackedBatch(dict[str, Any]):
    """A batch of `[rows, s]` arrays, in which each sample is a document. More keys can be added."""

    def __init__(self, arrays: Mapping[str, Any], spans: Sequence[_Span]) -> None:
        super().__init__(arrays)
        self._spans = spans

    def unpack(self, values: Any) -> list[Any]:
        """From `[rows, s, ...]`, such as the result of `log_probs`, each sample's part, in the given order."""
        return [values[row][start:stop] for row, start, stop in self._spans]


def pack_for(
    job: JobConfig, layout: Layout, samples: Sequence[Mapping[str, Any]], max_tokens: int, *, together: int
) -> PackedBatch:
    """Every rank gets the same number of rows."""
    try:
        validate_sequence(job.model, layout, max_tokens)
    except ConfigError as error:
        raise ConfigError(f"max_tokens is a row's length, as --seq-length is: {error}") from None
    if _rows_shape_the_result(job):
        return pack_samples(samples, max_tokens, rows_unit=job.training.global_batch_size or 1, together=together)
    # Sequence parallelism cuts each of a CP rank's two runs.
    length_unit = math.lcm(_LENGTH_UNIT, 2 * layout.cp * layout.tp)
    rows_unit = job.training.micro_batch_size * layout.dp
    return pack_samples(samples, max_tokens, rows_unit=rows_unit, length_unit=length_unit, together=together)


def _rows_shape_the_result(job: JobConfig) -> bool:
    """Then the rows must not follow the layout. Masks go by a token's place, and routers' statistics by its row."""
    model = job.model
    balances = model.moe_aux_loss_coeff or model.moe_z_loss_coeff or model.moe_router_enable_expert_bias
    drops = model.hidden_dropout or model.attention_dropout or model.moe_router_force_load_balancing
    return bool(drops or (model.num_moe_experts and balances) or model.rope_scaling_type == "longrope")


def pack_samples(
    samples: Sequence[Mapping[str, Any]],
    max_tokens: int,
    *,
    rows_unit: int,
    length_unit: int | None = None,
    together: int = 1,
) -> PackedBatch:
    """A value that a sample has just one of, such as an advantage, is repeated for each of its tokens.

    Args:
        rows_unit: The number of rows is a multiple of this.
        length_unit: Rows are only as long as the fullest needs, in multiples of this. Default: `max_tokens`.
        together: So many consecutive samples stay side by side in one row.
    """
    arrays = _per_token_arrays(samples)
    if together < 1 or len(arrays) % together:
        raise DataError(f"{len(arrays)} samples do not make groups of {together}. Give whole groups.")
    lengths = np.array([len(sample["tokens"]) for sample in arrays]).reshape(-1, together)
    sizes = lengths.sum(1)
    if sizes.max() > max_tokens:
        what = "Sample" if together == 1 else "Group"
        raise DataError(f"{what} {sizes.argmax()} has {sizes.max()} tokens, but max_tokens is {max_tokens}. Raise it.")
    rows = _balanced_rows(sizes.tolist(), max_tokens, rows_unit)
    # Neighbouring rows run at the same time on different ranks, so they should cost attention alike.
    rows.sort(key=lambda groups: -int(np.square(lengths[groups]).sum()))
    length = max_tokens
    if length_unit:
        fullest = max(int(sizes[groups].sum()) for groups in rows)
        length = min(-(-fullest // length_unit) * length_unit, max_tokens)

    packed = {}
    for key, first in arrays[0].items():
        dtype = np.result_type(*{sample[key].dtype for sample in arrays}, np.int8)
        packed[key] = np.full((len(rows), length, *first.shape[1:]), _PADDING.get(key, 0), dtype)
    # What no sample takes is one last document.
    packed["document_ids"] = np.full((len(rows), length), len(arrays))
    spans = {}
    for row, groups in enumerate(rows):
        start = 0
        numbers = [group * together + member for group in sorted(groups) for member in range(together)]
        for number in numbers:
            stop = start + len(arrays[number]["tokens"])
            for key, values in arrays[number].items():
                packed[key][row, start:stop] = values
            packed["document_ids"][row, start:stop] = number
            spans[number] = _Span(row, start, stop)
            start = stop
    return PackedBatch(packed, [spans[number] for number in range(len(arrays))])


def _balanced_rows(sizes: list[int], capacity: int, unit: int) -> list[list[int]]:
    """The largest item first, each into the emptiest row, with more rows until none is over `capacity`."""
    order = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    count = -(-sum(sizes) // (capacity * unit)) * unit
    while True:
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, row) for row in range(count)]
        for item in order:
            load, row = loads[0]
            rows[row].append(item)
            heapq.heapreplace(loads, (load + sizes[item], row))
        if max(loads)[0] <= capacity:
            return rows
        count += max(count // (50 * unit), 1) * unit  # Steps of 2% bound the number of attempts.


def _per_token_arrays(samples: Sequence[Mapping[str, Any]]) -> list[dict[str, np.ndarray]]:
    if isinstance(samples, Mapping) or not len(samples) or not all(isinstance(one, Mapping) for one in samples):
        raise DataError("Packing takes a list of samples, each a mapping with 'tokens' and 'labels'. Give one.")
    keys = set(samples[0])
    if not {"tokens", "labels"} <= keys or "document_ids" in keys:
        raise DataError(f"A sample to pack has 'tokens' and 'labels' and is one document, but this has {sorted(keys)}.")
    found: list[dict[str, np.ndarray]] = []
    for number, sample in enumerate(samples):
        if set(sample) != keys:
            raise DataError(f"Sample {number} has {sorted(sample)}, but the first has {sorted(keys)}. Make them agree.")
        arrays = {key: to_numpy(values) for key, values in sample.items()}
        if arrays["tokens"].ndim != 1 or not arrays["tokens"].size:
            raise DataError(f"The tokens of sample {number} are empty or not flat. Give it a list of ids.")
        length = len(arrays["tokens"])
        arrays.setdefault("position_ids", np.arange(length))
        for key, values in arrays.items():
            if values.ndim == 0:
                arrays[key] = values = np.broadcast_to(values, length)
            shape = (length, *(found[0][key] if found else values).shape[1:])
            if values.shape != shape:
                raise DataError(
                    f"Sample {number}'s {key!r} has the shape {list(values.shape)}. Give one number, or {list(shape)}: "
                    "a value for each token."
                )
        found.append(arrays)
    return found
