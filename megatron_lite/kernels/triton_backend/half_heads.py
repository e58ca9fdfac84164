"""Reads heads as the two halves that RoPE pairs, for the kernels that fuse a norm with it."""

import triton
import triton.language as tl

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.triton_backend.tiles import load


@triton.jit
def load_halves(start: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return load(start, mask), load(start + HALF, mask)


@triton.jit
def load_scales(
    weight: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, ZERO_CENTERED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, second = load_halves(weight, mask, HALF)
    if ZERO_CENTERED:
        first += 1
        second += 1
    return first, second


@triton.jit
def head_start(x: tl.tensor, strides: tl.tuple, token: tl.tensor, batch: int, head: tl.tensor) -> tl.tensor:
    return x + token // batch * strides[0] + token % batch * strides[1] + head * strides[2]


def tokens_per_angle(rotary: Rotary, batch: int) -> int:
    return batch if rotary.cos.shape[1] == 1 else 1
