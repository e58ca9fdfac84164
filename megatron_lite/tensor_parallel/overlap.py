"""`--tp-comm-overlap`: a gather or a reduce-scatter in pieces, each behind the GEMM of another piece.

Piece j is the j-th run of every rank's tokens, so that it is an ordinary collective at the links' full speed. In the
whole sequence those runs lie apart. A batched GEMM, with one block for each rank, reads or writes them where they are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from megatron_lite.comm import Group
from megatron_lite.kernels import OWN, Library
from megatron_lite.kernels.precision import is_emulated

# All but one piece are hidden. Each further piece hides less, and costs the host a collective and a GEMM.
PIECES = 4


def count_pieces(shard_tokens: int) -> int:
    """The pieces are equal, so an awkward number of tokens on a rank gives fewer."""
    return math.gcd(shard_tokens, PIECES)


def in_piece_order(x: Tensor, group: Group) -> Tensor:
    """The whole sequence `[s, b, width]`, as `[pieces, ranks, tokens, width]`."""
    return _by_rank_and_piece(x, group.size()).transpose(0, 1)


def _by_rank_and_piece(x: Tensor, ranks: int) -> Tensor:
    width = x.shape[-1]
    return x.reshape(ranks, count_pieces(x.numel() // (ranks * width)), -1, width)


class BlockProduct:
    """`blocks @ weight.T + bias`, or with `backward` `blocks @ weight`, for blocks `[ranks, tokens, width]`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, library: Library, group: Group, *, backward: bool) -> None:
        self._weight, self._bias, self._library, self._backward = weight, bias, library, backward
        right = weight if backward else weight.t()
        self._right = right.expand(group.size(), -1, -1)
        self.width = right.shape[1]

    def __call__(self, blocks: Tensor, out: Tensor | None = None) -> Tensor:
        if self._library.linear is not OWN.linear or is_emulated(blocks):
            return self._as_one_matrix(blocks, out)
        if out is None:
            out = blocks.new_empty(*blocks.shape[:-1], self.width)
        if self._bias is None:
            return torch.bmm(blocks, self._right, out=out)
        return torch.baddbmm(self._bias, blocks, self._right, out=out)

    def _as_one_matrix(self, blocks: Tensor, out: Tensor | None) -> Tensor:
        """A vendor's GEMM, or one that is widened, takes and gives whole matrices, which costs a copy."""
        if self._backward:
            product = self._library.linear_input_grad(blocks, self._weight)
        else:
            product = self._library.linear(blocks, self._weight, self._bias)
        return product if out is None else out.copy_(product)


def gather_and_multiply(shard: Tensor, product: BlockProduct, group: Group) -> tuple[Tensor, Tensor]:
    """From `[s/tp, b, in]`: the gathered tensor, in piece order, and its product `[s, b, out]`."""
    ranks, (length, *batch, width) = group.size(), shard.shape
    tokens = length * math.prod(batch)
    count = count_pieces(tokens)
    runs = shard.contiguous().view(count, -1, width)
    gathered = shard.new_empty((count, ranks, tokens // count, width))
    pieces = gathered.unbind()
    works = [group.all_gather(piece, run, async_op=True) for piece, run in zip(pieces, runs.unbind(), strict=True)]

    output = shard.new_empty((ranks * length, *batch, product.width))
    for work, piece, blocks in zip(works, pieces, _by_rank_and_piece(output, ranks).unbind(1), strict=True):
        work.wait()
        product(piece, blocks)
    return gathered, output


def multiply_and_scatter(x: Tensor, product: BlockProduct, group: Group) -> Tensor:
    """From `[s, b, in]`: this rank's tokens of the product, summed over the group, `[s/tp, b, out]`."""
    ranks, (length, *batch, _) = group.size(), x.shape
    if length % ranks:
        raise ValueError(f"{ranks} ranks cannot split a dimension of length {length} evenly.")
    pieces = _by_rank_and_piece(x, ranks).unbind(1)
    shard = x.new_empty((length // ranks, *batch, product.width))
    runs = shard.view(len(pieces), -1, product.width).unbind()
    works = [group.reduce_scatter(run, product(piece), async_op=True) for run, piece in zip(runs, pieces, strict=True)]
    for work in works:
        work.wait()
    return shard
