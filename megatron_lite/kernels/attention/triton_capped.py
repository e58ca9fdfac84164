"""FlashAttention-2 (arXiv 2307.08691) with a soft cap on its scores, in Triton. None of torch's kernels has a cap.

Tensors are packed as `[tokens, heads, d]`, and a logsumexp is `[heads, tokens]`. A sequence's last query is its last
key. Backward is two kernels, one for the queries and one for the keys and values, so it needs no atomics and repeats.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.attention.dense import Gradients
from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.varlen import Packing, pack, packing_of, unpack, unpack_logsumexp
from megatron_lite.kernels.triton_backend.cross_entropy import soft_cap
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles

_VARYING = ["tokens", "tiles", "before", "after"]


@triton.jit
def _find_tile(
    query_bounds: tl.tensor, key_bounds: tl.tensor, tiles: int, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row in its sequence; then that sequence's first query, queries, first key and keys."""
    sequence = tl.program_id(0) // tiles
    first_query = tl.load(query_bounds + sequence)
    first_key = tl.load(key_bounds + sequence)
    queries = tl.load(query_bounds + sequence + 1) - first_query
    keys = tl.load(key_bounds + sequence + 1) - first_key
    return tl.program_id(0) % tiles * ROWS, first_query.to(tl.int64), queries, first_key.to(tl.int64), keys


@triton.jit
def _locate(
    strides: tl.tuple, first: tl.tensor, row: tl.tensor, rows: tl.tensor, head: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of some of a sequence's `rows` in one head, and which of them exist."""
    channel = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :]
    offsets = (first + row[:, None]) * strides[0] + head.to(tl.int64) * strides[1] + channel
    return offsets, (row[:, None] < rows) & (channel < SIZE)


@triton.jit
def _load_rows(
    x: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _locate(strides, first, row, rows, head, SIZE)
    return tl.load(x + offsets, mask=mask, other=0.0)


@triton.jit
def _sees(query: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor, before: int, after: int) -> tl.tensor:
    """A query sees up to `before` keys before its own, and `after` after it."""
    distance = query + (keys - queries) - key
    return (query < queries) & (key < keys) & (distance <= before) & (distance >= -after)


@triton.jit
def _seen_keys(
    start: tl.tensor, queries: tl.tensor, keys: tl.tensor, before: int, after: int, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that a tile of queries sees. It is empty for a tile past the sequence's end."""
    own_key = start + keys - queries
    return tl.maximum(own_key - before, 0), tl.where(start < queries, tl.minimum(own_key + ROWS + after, keys), 0)


@triton.jit
def _score_gradients(
    capped: tl.tensor, weights: tl.tensor, grad_weights: tl.tensor, mean: tl.tensor, CAP: tl.constexpr
) -> tl.tensor:
    """Back through the softmax and the cap. `mean` is each query's sum of `weights * grad_weights`."""
    tanh = capped * (1.0 / CAP)
    return weights * (grad_weights - mean) * (1 - tanh * tanh)


@triton.jit(do_not_specialize=_VARYING)
def _capped_forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    strides: tl.tuple,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    tokens: tl.int64,
    tiles: int,
    before: int,
    after: int,
    scale: float,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`strides` are those of q, k, v and `out`. A program takes ROWS queries of one head, STEP keys at a time."""
    start, first_query, queries, first_key, keys = _find_tile(query_bounds, key_bounds, tiles, ROWS)
    head = tl.program_id(1)
    query = start + tl.arange(0, ROWS)
    q_rows = _load_rows(q, strides[0], first_query, query, queries, head, SIZE)
    # No capped score is less. Unlike minus infinity, this survives a step in which a query sees nothing.
    greatest = tl.full([ROWS], -CAP, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros(q_rows.shape, tl.float32)
    low, high = _seen_keys(start, queries, keys, before, after, ROWS)
    for step in range(low, high, STEP):
        key = step + tl.arange(0, STEP)
        k_rows = _load_rows(k, strides[1], first_key, key, keys, head // GROUP, SIZE)
        v_rows = _load_rows(v, strides[2], first_key, key, keys, head // GROUP, SIZE)
        capped = soft_cap(tl.dot(q_rows, tl.trans(k_rows)) * scale, CAP)
        capped = tl.where(_sees(query[:, None], key[None, :], queries, keys, before, after), capped, -float("inf"))
        new_greatest = tl.maximum(greatest, tl.max(capped, 1))
        shrink = tl.exp(greatest - new_greatest)
        weights = tl.exp(capped - new_greatest[:, None])
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v_rows.dtype), v_rows, mixed * shrink[:, None])
        greatest = new_greatest
    offsets, mask = _locate(strides[3], first_query, query, queries, head, SIZE)
    tl.store(out + offsets, mixed / total[:, None], mask=mask)
    tl.store(lse + head * tokens + first_query + query, greatest + tl.log(total), mask=query < queries)


@triton.jit(do_not_specialize=_VARYING)
def _capped_query_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    means: tl.tensor,
    grad_q: tl.tensor,
    strides: tl.tuple,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    tokens: tl.int64,
    tiles: int,
    before: int,
    after: int,
    scale: float,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`strides` are those of q, k, v, `grad`, `out` and `grad_q`. It also writes the `means` that the keys need."""
    start, first_query, queries, first_key, keys = _find_tile(query_bounds, key_bounds, tiles, ROWS)
    head = tl.program_id(1)
    query = start + tl.arange(0, ROWS)
    q_rows = _load_rows(q, strides[0], first_query, query, queries, head, SIZE)
    grad_rows = _load_rows(grad, strides[3], first_query, query, queries, head, SIZE)
    out_rows = _load_rows(out, strides[4], first_query, query, queries, head, SIZE)
    by_query = head * tokens + first_query + query
    mean = tl.sum(grad_rows.to(tl.float32) * out_rows.to(tl.float32), 1)
    tl.store(means + by_query, mean, mask=query < queries)
    row_lse = tl.load(lse + by_query, mask=query < queries, other=0.0)
    total = tl.zeros(q_rows.shape, tl.float32)
    low, high = _seen_keys(start, queries, keys, before, after, ROWS)
    for step in range(low, high, STEP):
        key = step + tl.arange(0, STEP)
        k_rows = _load_rows(k, strides[1], first_key, key, keys, head // GROUP, SIZE)
        v_rows = _load_rows(v, strides[2], first_key, key, keys, head // GROUP, SIZE)
        capped = soft_cap(tl.dot(q_rows, tl.trans(k_rows)) * scale, CAP)
        seen = _sees(query[:, None], key[None, :], queries, keys, before, after)
        weights = tl.where(seen, tl.exp(capped - row_lse[:, None]), 0.0)
        grad_scores = _score_gradients(capped, weights, tl.dot(grad_rows, tl.trans(v_rows)), mean[:, None], CAP)
        total = tl.dot(grad_scores.to(k_rows.dtype), k_rows, total)
    offsets, mask = _locate(strides[5], first_query, query, queries, head, SIZE)
    tl.store(grad_q + offsets, total * scale, mask=mask)


@triton.jit(do_not_specialize=_VARYING)
def _capped_key_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    means: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    strides: tl.tuple,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    tokens: tl.int64,
    tiles: int,
    before: int,
    after: int,
    scale: float,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`strides` are those of q, k, v, `grad` and both results. Here a row of scores is a key's."""
    start, first_query, queries, first_key, keys = _find_tile(query_bounds, key_bounds, tiles, ROWS)
    kv_head = tl.program_id(1)
    key = start + tl.arange(0, ROWS)
    k_rows = _load_rows(k, strides[1], first_key, key, keys, kv_head, SIZE)
    v_rows = _load_rows(v, strides[2], first_key, key, keys, kv_head, SIZE)
    k_total = tl.zeros(k_rows.shape, tl.float32)
    v_total = tl.zeros(k_rows.shape, tl.float32)
    own_query = start + queries - keys
    low = tl.maximum(own_query - after, 0)
    high = tl.where(start < keys, tl.minimum(own_query + ROWS + before, queries), 0)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        for step in range(low, high, STEP):
            query = step + tl.arange(0, STEP)
            q_rows = _load_rows(q, strides[0], first_query, query, queries, head, SIZE)
            grad_rows = _load_rows(grad, strides[3], first_query, query, queries, head, SIZE)
            by_query = head * tokens + first_query + query
            row_lse = tl.load(lse + by_query, mask=query < queries, other=0.0)
            mean = tl.load(means + by_query, mask=query < queries, other=0.0)
            capped = soft_cap(tl.dot(k_rows, tl.trans(q_rows)) * scale, CAP)
            seen = _sees(query[None, :], key[:, None], queries, keys, before, after)
            weights = tl.where(seen, tl.exp(capped - row_lse[None, :]), 0.0)
            v_total = tl.dot(weights.to(grad_rows.dtype), grad_rows, v_total)
            grad_scores = _score_gradients(capped, weights, tl.dot(v_rows, tl.trans(grad_rows)), mean[None, :], CAP)
            k_total = tl.dot(grad_scores.to(q_rows.dtype), q_rows, k_total)
    offsets, mask = _locate(strides[4], first_key, key, keys, kv_head, SIZE)
    tl.store(grad_k + offsets, k_total * scale, mask=mask)
    tl.store(grad_v + offsets, v_total, mask=mask)


class _Tile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


def _tile(head_size: int, *, backward: bool) -> _Tile:
    """Each fits in the 99 KiB of shared memory that every GPU has since Ampere. No GPU has tuned them."""
    if head_size > 128:
        return _Tile(rows=32, step=32, warps=8, stages=1) if backward else _Tile(rows=64, step=32, warps=4, stages=2)
    return _Tile(rows=64, step=32, warps=4, stages=2) if backward else _Tile(rows=128, step=64, warps=8, stages=2)


@dataclass(frozen=True)
class CappedFlash:
    """A `Kernel` for any pattern, without dropout. Values are as wide as keys."""

    pattern: Pattern
    scale: float
    cap: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        packing = packing_of(self.pattern, q)
        inputs = pack(q), pack(k, packing.key_rows), pack(v, packing.key_rows)
        tokens, heads, size = inputs[0].shape
        packed = q.new_empty(tokens, heads, size)
        lse = q.new_empty(heads, tokens, dtype=torch.float32)
        tensors = *inputs, packed, lse, _strides(*inputs, packed)
        self._launch(_capped_forward_kernel, tensors, packing, _tile(size, backward=False), by_keys=False)
        out = unpack(packed, q).contiguous()
        return out, (out, lse)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [unpack_logsumexp(saved[1], saved[0])]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        packing = packing_of(self.pattern, q)
        inputs = pack(q), pack(k, packing.key_rows), pack(v, packing.key_rows), pack(grad)
        out = pack(saved[0])
        lse = saved[1].contiguous()
        means = torch.empty_like(lse)
        grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in inputs[:3])
        tile = _tile(out.shape[2], backward=True)
        of_queries = *inputs, out, lse, means, grad_q, _strides(*inputs, out, grad_q)
        self._launch(_capped_query_gradient_kernel, of_queries, packing, tile, by_keys=False)
        of_keys = *inputs, lse, means, grad_k, grad_v, _strides(*inputs, grad_k)
        self._launch(_capped_key_gradient_kernel, of_keys, packing, tile, by_keys=True)
        return unpack(grad_q, q), unpack(grad_k, k, packing.key_rows), unpack(grad_v, v, packing.key_rows)

    def _launch(self, kernel: Any, tensors: tuple[Any, ...], packing: Packing, tile: _Tile, *, by_keys: bool) -> None:
        """`tensors` start with q and k. A program takes a tile of one head's queries, or else of its keys."""
        tokens, heads, size = tensors[0].shape
        kv_heads = tensors[1].shape[1]
        tiles = count_tiles(packing.max_keys if by_keys else packing.max_queries, tile.rows)
        sequences = len(packing.query_bounds) - 1
        pattern = self.pattern
        before = pattern.window if pattern.is_windowed else pattern.seq_length
        after = 0 if pattern.causal else pattern.seq_length
        launch(
            kernel,
            (sequences * tiles, kv_heads if by_keys else heads),
            *tensors,
            *(packing.query_bounds, packing.key_bounds, tokens, tiles, before, after, float(self.scale)),
            *(float(self.cap), heads // kv_heads, size, tile.rows, tile.step),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _strides(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    return tuple(tensor.stride()[:2] for tensor in tensors)
