"""The arguments of kernels that are more than a tensor. Both a kernel's front and its back ends need them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """The rotation of each position: `cos` and `sin` are `[s, b or 1, rotary_dim / 2]`, in at least fp32.

    The first `rotary_dim` channels of a head turn, and the rest pass through. Channel i pairs with
    i + rotary_dim / 2, or, if `interleaved`, channel 2i pairs with 2i + 1.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


class JointNorm(NamedTuple):
    """An RMSNorm over all query heads, and one over all key heads. Each of `ranks` holds so many of them."""

    heads: int
    kv_heads: int
    ranks: int
    eps: float
    zero_centered: bool


class Scoring(NamedTuple):
    """How logits become weights.

    A token's *shares* of some experts sum to one: they are the softmax of those logits, or their sigmoids over
    the sigmoids' sum. Its weights are its shares of the chosen experts, with two exceptions.

    Attributes:
        sigmoid: Scores are sigmoids. A single chosen expert keeps its sigmoid, since its share would always be one.
        pre_softmax: Without `sigmoid`, the weights are the chosen experts' part of the shares of all.
        scale: Multiplies the weights.
    """

    sigmoid: bool
    pre_softmax: bool
    scale: float


class GroupLimit(NamedTuple):
    """The experts form `groups` equal runs, and a token chooses only within the `kept` best.

    Attributes:
        scored_by: A group's score is the sum of this many of its best experts'.
        by_logit: Those are logits, and not sigmoids or a softmax. With a bias they never are.
    """

    groups: int
    kept: int
    scored_by: int
    by_logit: bool


class RouterLosses(NamedTuple):
    """Two sums over tokens, and how much each adds to the objective. One whose weight is zero is not computed.

        balancing = balancing_factor x sum of (the token's shares of all experts) . (its sample's counts)
        z         = z_factor x sum of logsumexp(the token's logits)^2

    Attributes:
        counts: `[b, E]`, or `[1, E]` if all samples have the same: the tokens sent to each expert.
        loss_scale: Multiplies both gradients, as it does the main loss's under fp16.
        token_weights: Contiguous `[s, b]`. They multiply each token's term of both sums.
    """

    counts: Tensor
    balancing_factor: float
    balancing_weight: float
    z_factor: float
    z_weight: float
    loss_scale: Tensor | None
    token_weights: Tensor | None = None


@dataclass(frozen=True, eq=False)
class RowGroups:
    """How many consecutive rows each expert has: `sizes` on the host, and `counts` (int64) on the device.

    `known_ends` is the value of `ends`, from a caller that has it already.
    """

    sizes: list[int]
    counts: Tensor
    known_ends: Tensor | None = field(default=None, kw_only=True)

    @cached_property
    def ends(self) -> Tensor:
        """Where each group ends, in the int32 that `grouped_mm` takes."""
        if self.known_ends is not None:
            return self.known_ends
        return self.counts.cumsum(0, dtype=torch.int32)

    def occupied(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, and those rows."""
        start = 0
        for expert, size in enumerate(self.sizes):
            if size:
                yield expert, slice(start, start + size)
            start += size


FP8_TILE = 128
# cuBLAS reads rows in groups, and each row of a weight's scales from a boundary of 16 bytes.
FP8_ROWS = 16
_FP8_SCALES_IN_A_ROW = 4


class Fp8Scaling(Enum):
    """What one scale covers: everything, 128 values of a row, or 128 values of each of 128 rows."""

    TENSOR = auto()
    ROW_TILES = auto()
    SQUARE_TILES = auto()


class Fp8Matrix(NamedTuple):
    """It stands for `values` times the scale of each one's tile. Both are laid out as cuBLAS reads them.

    Attributes:
        values: With rows of zeros, up to a multiple of 16.
        scales: Powers of two in fp32, `[tiles down, tiles across]`. Those of square tiles have unused columns.
    """

    values: Tensor
    scales: Tensor
    scaling: Fp8Scaling

    @classmethod
    def empty(cls, like: Tensor, dtype: torch.dtype, scaling: Fp8Scaling) -> "Fp8Matrix":
        rows, width = like.shape
        rows += -rows % FP8_ROWS
        across = math.ceil(width / FP8_TILE)
        if scaling is Fp8Scaling.TENSOR:
            scales = like.new_empty((1, 1), dtype=torch.float32)
        elif scaling is Fp8Scaling.ROW_TILES:
            scales = like.new_empty_strided((rows, across), (1, rows), dtype=torch.float32)
        else:
            shape = math.ceil(rows / FP8_TILE), across + -across % _FP8_SCALES_IN_A_ROW
            scales = like.new_empty(shape, dtype=torch.float32)
        return cls(like.new_empty((rows, width), dtype=dtype), scales, scaling)
