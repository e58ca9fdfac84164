"""The two passes of `sinks` in Triton, which make no fp32 copy of the output.

A program takes some tokens of one head of one sample, whose logsumexps lie side by side.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

_TILE_ELEMENTS = 4096
_VARYING = ["lse_token", "lse_sample", "lse_head", "length"]


@triton.jit
def _locate(TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, sample and head, and their rows in a contiguous `[s, b, heads]`."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    sample = tl.program_id(1).to(tl.int64)
    head = tl.program_id(2).to(tl.int64)
    return token, sample, head, (token * tl.num_programs(1) + sample) * tl.num_programs(2) + head


@triton.jit(do_not_specialize=_VARYING)
def _add_sinks_kernel(
    out: tl.tensor,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_token: tl.int64,
    lse_sample: tl.int64,
    lse_head: tl.int64,
    length: tl.int64,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token, sample, head, row = _locate(TOKENS)
    live = token < length
    lse_at = lse + token * lse_token + sample * lse_sample + head * lse_head
    of_keys = load(lse_at, live)
    sink = tl.load(sinks + head).to(tl.float32)
    largest = tl.maximum(of_keys, sink)
    keys_weight = tl.exp(of_keys - largest)
    total = keys_weight + tl.exp(sink - largest)

    channel = tl.arange(0, CHANNELS)[None, :]
    mask = live[:, None] & (channel < HEAD_SIZE)
    out_at = out + row[:, None] * HEAD_SIZE + channel
    tl.store(out_at, load(out_at, mask) * (keys_weight / total)[:, None], mask=mask)
    # Several warps may read one logsumexp, and all must have done so before it changes.
    tl.debug_barrier()
    tl.store(lse_at, largest + tl.log(total), mask=live)


@triton.jit(do_not_specialize=_VARYING)
def _sinks_gradient_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    terms: tl.tensor,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_token: tl.int64,
    lse_sample: tl.int64,
    lse_head: tl.int64,
    length: tl.int64,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token, sample, head, row = _locate(TOKENS)
    live = token < length
    with_sink = load(lse + token * lse_token + sample * lse_sample + head * lse_head, live)
    probability = tl.exp(tl.load(sinks + head).to(tl.float32) - with_sink)

    channel = tl.arange(0, CHANNELS)[None, :]
    mask = live[:, None] & (channel < HEAD_SIZE)
    at = row[:, None] * HEAD_SIZE + channel
    tl.store(terms + row, -probability * tl.sum(load(grad + at, mask) * load(out + at, mask), axis=1), mask=live)


def add_sinks_(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    _launch(_add_sinks_kernel, out, sinks.contiguous(), lse=lse)


def gradient_terms(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor, terms: Tensor) -> None:
    """Fill `terms`, a contiguous `[s, b, heads]`, with each query's share of its sink's gradient."""
    _launch(_sinks_gradient_kernel, out, grad, terms, sinks.contiguous(), lse=lse)


def _launch(kernel: Any, out: Tensor, *others: Tensor, lse: Tensor) -> None:
    length, batch, heads, head_size = out.shape
    channels = triton.next_power_of_2(head_size)
    tokens = max(_TILE_ELEMENTS // channels, 1)
    grid = count_tiles(length, tokens), batch, heads
    launch(kernel, grid, out, *others, lse, *lse.stride(), length, head_size, tokens, channels, num_warps=4)
