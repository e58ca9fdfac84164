"""Counts and stable sorts in Triton: a counting sort in two launches.

The keys are cut into spans. One kernel counts each span's keys into a row of a table. From the table, the other
knows where each span's first key of each value goes. A program holds a tile of keys one-hot, as `[KEYS, COLUMNS]`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles

_TILE_ELEMENTS = 4096
_SHORTEST_SPAN = 256
# Every program reads the whole table, so there are no more spans than a large GPU has SMs.
_MOST_SPANS = 128
_REGROUP_ROWS = 512


@triton.jit(do_not_specialize=["length", "span", "samples"])
def _count_kernel(
    keys: tl.tensor,
    table: tl.tensor,
    length: tl.int64,
    span: tl.int64,
    samples: tl.int32,
    RUN: tl.constexpr,
    BINS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`table` is `[spans, samples, BINS]`. A sample has `length` keys, and samples take turns every `RUN` keys."""
    program = tl.program_id(0).to(tl.int64)
    first = program // samples * span
    column = tl.arange(0, COLUMNS)
    hits = tl.zeros((KEYS, COLUMNS), tl.int32)
    for start in range(first, tl.minimum(first + span, length), KEYS):
        entry = start + tl.arange(0, KEYS)
        at = (entry // RUN * samples + program % samples) * RUN + entry % RUN
        key = tl.load(keys + at, mask=entry < length, other=-1).to(tl.int32)
        hits += (key[:, None] == column[None, :]).to(tl.int32)
    tl.store(table + program * BINS + column, tl.sum(hits, axis=0), mask=column < BINS)


@triton.jit(do_not_specialize=["length", "span"])
def _place_kernel(
    keys: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    length: tl.int64,
    span: tl.int64,
    BINS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    in_all_spans = tl.zeros((COLUMNS,), tl.int32)
    in_earlier_spans = tl.zeros((COLUMNS,), tl.int32)
    for first_row in range(0, tl.num_programs(0), KEYS):
        row = first_row + tl.arange(0, KEYS)[:, None]
        real = (row < tl.num_programs(0)) & (column[None, :] < BINS)
        counted = tl.load(table + row * BINS + column[None, :], mask=real, other=0).to(tl.int32)
        in_all_spans += tl.sum(counted, axis=0)
        in_earlier_spans += tl.sum(tl.where(row < program, counted, 0), axis=0)
    if program == 0:
        tl.store(counts + column, in_all_spans, mask=column < BINS)

    # A key follows all smaller keys, and its equals that came earlier.
    next_place = tl.cumsum(in_all_spans, axis=0) - in_all_spans + in_earlier_spans
    first = program.to(tl.int64) * span
    for start in range(first, tl.minimum(first + span, length), KEYS):
        entry = start + tl.arange(0, KEYS)
        key = tl.load(keys + entry, mask=entry < length, other=-1).to(tl.int32)
        hits = (key[:, None] == column[None, :]).to(tl.int32)
        place = tl.sum(hits * (next_place[None, :] + tl.cumsum(hits, axis=0) - 1), axis=1)
        tl.store(places + entry, place, mask=entry < length)
        next_place += tl.sum(hits, axis=0)


@triton.jit
def _regroup_kernel(
    received: tl.tensor,
    places: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    SOURCES: tl.constexpr,
    EXPERTS: tl.constexpr,
    SOURCE_BLOCK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program places the rows that one source sent to one expert. They stay together, so no sort is needed."""
    program = tl.program_id(0)
    source = tl.arange(0, SOURCE_BLOCK)[:, None]
    expert = tl.arange(0, EXPERT_BLOCK)
    by_source = source * EXPERTS + expert[None, :]
    sizes = tl.load(received + by_source, mask=(source < SOURCES) & (expert[None, :] < EXPERTS), other=0)
    if program == 0:
        total = tl.sum(sizes, axis=0)
        tl.store(totals + expert, total, mask=expert < EXPERTS)
        tl.store(ends + expert, tl.cumsum(total, axis=0), mask=expert < EXPERTS)
    if places is not None:
        by_expert = expert[None, :] * SOURCES + source
        mine_by_expert = program % EXPERTS * SOURCES + program // EXPERTS
        old_start = tl.sum(tl.sum(tl.where(by_source < program, sizes, 0), axis=1))
        new_start = tl.sum(tl.sum(tl.where(by_expert < mine_by_expert, sizes, 0), axis=1))
        size = tl.load(received + program)
        for start in range(0, size, ROWS):
            row = start + tl.arange(0, ROWS)
            tl.store(places + old_start + row, new_start + row, mask=row < size)


@cache
def _blocks(bins: int) -> dict[str, int]:
    columns = triton.next_power_of_2(bins)
    return {"BINS": bins, "KEYS": min(max(_TILE_ELEMENTS // columns, 1), _SHORTEST_SPAN), "COLUMNS": columns}


def _count_spans(keys: Tensor, bins: int, samples: int, run: int) -> tuple[Tensor, int]:
    """The table of counts, and the keys in a span: a whole number of tiles. With no keys, there is one empty span."""
    length = keys.numel() // samples if samples else 0
    span = max(count_tiles(length, _MOST_SPANS * _SHORTEST_SPAN), 1) * _SHORTEST_SPAN
    spans = max(count_tiles(length, span), 1)
    table = keys.new_empty(spans, samples, bins)
    launch(_count_kernel, (spans * samples,), keys, table, length, span, samples, RUN=run, **_blocks(bins))
    return table, span


def count_by_sample(keys: Tensor, bins: int) -> Tensor:
    _, samples, run = keys.shape
    table, _ = _count_spans(keys.contiguous(), bins, samples, run)
    return table.sum(0)


def sorted_places(keys: Tensor, counts: Tensor) -> Tensor:
    keys = keys.contiguous()
    bins = counts.numel()
    table, span = _count_spans(keys, bins, samples=1, run=1)
    places = torch.empty_like(keys)
    launch(_place_kernel, (table.shape[0],), keys, table, places, counts, keys.numel(), span, **_blocks(bins))
    return places


def regroup(received: Tensor, rows: int) -> tuple[Tensor | None, Tensor, Tensor]:
    sources, experts = received.shape
    places = received.new_empty(rows, 1) if sources > 1 and experts > 1 else None
    totals = received.new_empty(experts)
    ends = received.new_empty(experts, dtype=torch.int32)
    launch(
        _regroup_kernel,
        (1 if places is None else sources * experts,),
        received.contiguous(),
        places,
        totals,
        ends,
        SOURCES=sources,
        EXPERTS=experts,
        SOURCE_BLOCK=1 << (sources - 1).bit_length(),
        EXPERT_BLOCK=1 << (experts - 1).bit_length(),
        ROWS=_REGROUP_ROWS,
    )
    return places, totals, ends
