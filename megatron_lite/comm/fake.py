"""A process group with no processes behind it."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_lite.comm.group import Call, Group, Work
from megatron_lite.layout.partition import own_group


class FakeProcessGroup(Group):
    """Plays one rank of a group of any size, to test shapes and placement in one process.

    Calls give results of the right shape from this rank's data alone: a gather repeats the shard,
    a reduction adds nothing, and whatever would come from a peer is zero. To test numbers across
    ranks, use `megatron_lite.testing.run_ranks`.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"Rank {rank} is outside a group of size {size}.")
        self._rank = rank
        self._size = size

    def __repr__(self) -> str:
        return f"FakeProcessGroup(rank={self._rank}, size={self._size})"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def set_rank(self, rank: int) -> None:
        self._rank = rank

    def set_size(self, size: int) -> None:
        self._size = size

    def split(self, partition: Sequence[Sequence[int]], name: str) -> Group:
        ranks = own_group(partition, self._rank)
        return FakeProcessGroup(ranks.index(self._rank), len(ranks))

    def launch(self, call: Call) -> Work:
        inputs = [tensor.data.view(-1) for tensor in call.inputs]
        outputs = [tensor.data.view(-1) for tensor in call.outputs]
        if call.op == "all_gather":
            outputs[0].copy_(inputs[0].repeat(self._size))
        elif call.op == "reduce_scatter":
            outputs[0].copy_(inputs[0].chunk(self._size)[self._rank])
        elif call.op == "all_to_all" and call.input_splits == call.output_splits:
            outputs[0].copy_(inputs[0])
        elif call.op in ("all_to_all", "exchange"):
            for output in outputs:
                output.zero_()
        return Work()
