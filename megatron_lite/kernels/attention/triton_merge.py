"""`merge.merge_` as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

_TILE_ELEMENTS = 4096


# The lengths change with the documents, and so do the logsumexps' strides and the first row.
@triton.jit(
    do_not_specialize=["length", "lse_head", "lse_token", "part_lse_head", "part_lse_token"],
    do_not_specialize_on_alignment=["lse"],
)
def _merge_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    part: tl.tensor,
    part_strides: tl.tuple,
    lse: tl.tensor,
    lse_head: tl.int64,
    lse_token: tl.int64,
    part_lse: tl.tensor,
    part_lse_head: tl.int64,
    part_lse_token: tl.int64,
    length: tl.int64,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes some tokens of one head, whose logsumexps lie side by side."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    head = tl.program_id(1).to(tl.int64)
    live = token < length
    lse_at = lse + head * lse_head + token * lse_token
    old = load(lse_at, live)
    new = load(part_lse + head * part_lse_head + token * part_lse_token, live)
    largest = tl.maximum(old, new)
    old_weight = tl.exp(old - largest)
    new_weight = tl.exp(new - largest)
    total = old_weight + new_weight

    channel = tl.arange(0, CHANNELS)[None, :]
    mask = live[:, None] & (channel < HEAD_SIZE)
    out_at = out + token[:, None] * out_strides[0] + head * out_strides[1] + channel
    part_at = part + token[:, None] * part_strides[0] + head * part_strides[1] + channel
    merged = load(out_at, mask) * (old_weight / total)[:, None] + load(part_at, mask) * (new_weight / total)[:, None]
    tl.store(out_at, merged, mask=mask)
    # Several warps may read one logsumexp, and all must have done so before it changes.
    tl.debug_barrier()
    tl.store(lse_at, largest + tl.log(total), mask=live)


def merge_(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    length, heads, head_size = out.shape
    channels = triton.next_power_of_2(head_size)
    tokens = max(_TILE_ELEMENTS // channels, 1)
    launch(
        _merge_kernel,
        (count_tiles(length, tokens), heads),
        *(out, out.stride()[:2], part, part.stride()[:2]),
        *(lse, *lse.stride(), part_lse, *part_lse.stride()),
        *(length, head_size, tokens, channels),
        num_warps=4,
    )
