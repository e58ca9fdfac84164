"""Cut the visible part of the score matrix into blocks that a flash kernel can run. No tensors."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from megatron_lite.kernels.attention.pattern import Pattern


class Shape(Enum):
    FULL = auto()  # every query sees every key
    CAUSAL = auto()  # a square on the diagonal
    BAND = auto()  # the window's far edge crosses it, so it needs a mask


class Block(NamedTuple):
    """Global keys for a strip. Each query sees at least one of them, so no logsumexp is undefined."""

    keys: range
    shape: Shape


class Strip(NamedTuple):
    """Consecutive queries, with disjoint blocks that cover all they see."""

    samples: slice
    rows: slice  # local
    position: int  # global, of the first row
    blocks: tuple[Block, ...]


def plan_strips(pattern: Pattern, tile: int, limit: int | None = None) -> tuple[Strip, ...]:
    """Strips that hold each local query once.

    Only BAND blocks spend work on hidden scores, and they are at most `tile` by `2 * tile`. Other
    blocks are as large as they can be, or at most `limit` a side.
    """
    limit = limit or pattern.seq_length
    groups = [slice(0, None)]
    if pattern.documents and pattern.samples_differ:
        groups = [slice(sample, sample + 1) for sample in range(len(pattern.documents))]

    strips = []
    for samples in groups:
        for row, queries, keys in pattern.segments(samples.start):
            # The first queries of a document see back to its start, as if there were no window.
            reach = queries.stop if pattern.window is None else keys.start + pattern.window + 1
            if reach < queries.stop and reach - queries.start < tile:
                reach = queries.start
            unbound = queries[: reach - queries.start]
            bound = queries[reach - queries.start :]
            for part in (*_cut(unbound, limit), *_cut(bound, tile)):
                blocks = tuple(_blocks(pattern, part, keys, tile, limit))
                strips.append(Strip(samples, slice(row, row + len(part)), part.start, blocks))
                row += len(part)
    return tuple(strips)


def plan_rectangle(queries: int, keys: int, limit: int) -> tuple[Strip, ...]:
    """Strips in which each of so many queries sees each of so many keys, at most `limit` a side."""
    blocks = tuple(Block(part, Shape.FULL) for part in _cut(range(keys), limit))
    return tuple(
        Strip(slice(0, None), slice(rows.start, rows.stop), rows.start, blocks) for rows in _cut(range(queries), limit)
    )


def _blocks(pattern: Pattern, queries: range, keys: range, tile: int, limit: int) -> Iterator[Block]:
    if not pattern.causal:
        yield from (Block(part, Shape.FULL) for part in _cut(keys, limit))
        return
    start = keys.start
    window = pattern.window
    if window is not None and queries[-1] - window > start:
        start = max(start, queries.start - window)
        # A narrow window's two edges share one block.
        stop = queries.stop if window <= tile else queries.stop - window
        yield Block(range(start, stop), Shape.BAND)
        if stop == queries.stop:
            return
        start = stop
    yield from (Block(part, Shape.FULL) for part in _cut(range(start, queries.start), limit))
    yield Block(queries, Shape.CAUSAL)


def _cut(run: range, size: int) -> Iterator[range]:
    return (run[start : start + size] for start in range(0, len(run), size))
