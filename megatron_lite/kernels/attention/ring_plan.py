"""Which scores a rank computes while each rank's keys pass by it in a ring. No tensors.

The scores within one run of tokens are an ordinary pattern. Between two runs, at most one document of a sample
crosses, so those scores are one rectangle. A window cuts a corner off it, which leaves rectangles and a triangle.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.layout import context_spans


class OwnRun(NamedTuple):
    """One of a rank's runs of tokens, attending to itself."""

    rows: slice  # local
    positions: range  # global
    pattern: Pattern  # as if the run were the sequence


class Tile(NamedTuple):
    """Scores between two runs. Each query sees at least one of the keys, so no logsumexp is undefined.

    Attributes:
        rows, keys: Local to the rank that holds each.
        positions: The keys' global positions, in the order that the kernel takes them.
        is_edge: It is a square on the window's far edge, whose i-th query sees the keys from the i-th on. With its
            queries and keys both reversed, that is a causal square. In any other tile every query sees every key.
    """

    samples: slice
    rows: slice
    keys: slice
    positions: range
    is_edge: bool


class RingPlan(NamedTuple):
    """`tiles[hops]` are those with the keys of the rank that is so many hops behind this one: at 0, its own."""

    runs: tuple[OwnRun, ...]
    tiles: tuple[tuple[Tile, ...], ...]


def plan_ring(pattern: Pattern, rank: int, ranks: int) -> RingPlan:
    """Covers each score that `pattern` shows exactly once. Its spans must be the `context_spans` of `rank`."""
    if pattern.spans != context_spans(pattern.seq_length, ranks, rank):
        raise ValueError(f"rank {rank} of a ring of {ranks} cannot hold the queries {pattern.spans}")
    run_length = pattern.query_length // 2
    groups = [slice(0, None)]
    if pattern.documents and pattern.samples_differ:
        groups = [slice(sample, sample + 1) for sample in range(len(pattern.documents))]

    tiles: list[list[Tile]] = [[] for _ in range(ranks)]
    for samples in groups:
        for row, queries, keys in pattern.segments(samples.start):
            for run in range(keys.start // run_length, keys[-1] // run_length + 1):
                if run == queries.start // run_length:
                    continue
                start = run * run_length
                owner = min(run, 2 * ranks - 1 - run)
                first_key = 0 if run < ranks else run_length
                in_run = range(max(keys.start, start), min(keys.stop, start + run_length))
                for some_queries, some_keys, is_edge in _cut_at_window(queries, in_run, pattern.window):
                    rows = _shifted(some_queries, row - queries.start)
                    positions = some_keys[::-1] if is_edge else some_keys
                    tile = Tile(samples, rows, _shifted(some_keys, first_key - start), positions, is_edge)
                    tiles[(rank - owner) % ranks].append(tile)
    return RingPlan(tuple(_own_runs(pattern)), tuple(map(tuple, tiles)))


def _own_runs(pattern: Pattern) -> Iterator[OwnRun]:
    for index, (start, stop) in enumerate(pattern.runs):
        length = stop - start
        documents = None
        if pattern.documents is not None:
            documents = tuple(
                (0, *(bound - start for bound in bounds if start < bound < stop), length)
                for bounds in pattern.documents
            )
        own = Pattern(length, None, pattern.causal, pattern.window, documents)
        yield OwnRun(slice(index * length, (index + 1) * length), range(start, stop), own)


def _cut_at_window(queries: range, keys: range, window: int | None) -> Iterator[tuple[range, range, bool]]:
    """Queries, their keys, and whether they lie on the window's edge. The first query sees all of `keys`."""
    if window is None or queries[-1] - window <= keys.start:
        yield queries, keys, False
        return
    edge = range(keys.start + window, min(queries.stop, keys.stop + window))
    if queries.start < edge.start:
        yield range(queries.start, edge.start), keys, False
    yield edge, keys[: len(edge)], True
    if len(edge) < len(keys):
        yield edge, keys[len(edge) :], False


def _shifted(positions: range, by: int) -> slice:
    return slice(positions.start + by, positions.stop + by)
