"""Makes every kind of call on real process groups, blocking and not, and checks the values.

Training makes no call in a group of one rank, so on one GPU it never reaches NCCL. This goes straight to
`TorchGroup.launch`, which does.

example:
  torchrun --nproc-per-node 1 -m benchmarks.nccl_calls
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.comm import Call, Group, TorchGroup, init_world, shutdown_world
from megatron_lite.comm.activity import ACTIVITY
from megatron_lite.comm.distributed import nccl_options
from megatron_lite.engine.hardware import synchronize, tune_process
from megatron_lite.layout.communicators import CommunicatorSettings

_LENGTH = 1 << 16
_TIMEOUT = timedelta(minutes=1)


def make_calls(group: Group, blocking: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each call's name, its result, and what that should be."""
    rank, size = group.rank(), group.size()

    def rows(*values: float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=group.device).unsqueeze(1).repeat(1, _LENGTH)

    def run(call: Call, expected: Tensor) -> tuple[str, Tensor, Tensor]:
        group.launch(call).wait()
        return call.op, call.outputs[0], expected

    numbers = range(1, size + 1)
    mine = rows(rank + 1)
    yield run(Call("all_reduce", (mine,), (mine,), blocking=blocking), rows(sum(numbers)))
    mine = rows(rank + 1)
    yield run(Call("broadcast", (mine,), (mine,), sources=(size - 1,), blocking=blocking), rows(size))
    mine = rows(rank + 1)
    yield run(Call("all_gather", (mine,), (rows(*[0] * size),), blocking=blocking), rows(*numbers))
    yield run(Call("reduce_scatter", (rows(*numbers),), (rows(0),), blocking=blocking), size * mine)
    ones = (1,) * size
    buffers = (rows(*[rank + 1] * size),), (rows(*[0] * size),)
    yield run(Call("all_to_all", *buffers, input_splits=ones, output_splits=ones, blocking=blocking), rows(*numbers))
    before, after = (rank - 1) % size, (rank + 1) % size
    ring = Call("exchange", (mine,), (rows(0),), sources=(before,), targets=(after,), blocking=blocking)
    yield run(ring, rows(before + 1))

    # The first of these is on NCCL's stream, and a blocking one on the current stream. They must keep their order.
    first, second = rows(1), rows(2)
    in_flight = group.launch(Call("all_reduce", (first,), (first,)))
    yield run(Call("all_reduce", (second,), (second,), blocking=blocking), rows(2 * size))
    in_flight.wait()
    yield "all_reduce", first, rows(size)


def groups_of_all_ranks() -> list[Group]:
    """The world, and under NCCL also a group with the pipeline's priority and cap."""
    world = init_world(timeout=_TIMEOUT)
    if not isinstance(world, TorchGroup):
        sys.exit("Start this with torchrun.")
    if world.device.type != "cuda":
        if world.size() == 1:
            sys.exit("A rank cannot send to itself on a CPU. Start two.")
        return [world]
    options = nccl_options(CommunicatorSettings().options_for(("pp",), "pipeline"), _TIMEOUT)
    return [world, TorchGroup(dist.new_group(timeout=_TIMEOUT, pg_options=options), _TIMEOUT, "tuned")]


def main() -> int:
    tune_process(deterministic=False)
    groups = groups_of_all_ranks()
    ACTIVITY.watched = True
    results = [result for group in groups for blocking in (True, False) for result in make_calls(group, blocking)]
    problems = [f"{name} gave wrong values" for name, got, expected in results if not torch.equal(got, expected)]
    synchronize(groups[0].device)
    if wait := ACTIVITY.oldest_unfinished():
        problems.append(f"the watchdog takes the {wait} to be unfinished")
    print(f"Rank {groups[0].rank()} made {len(results)} calls: {'; '.join(problems) or 'all are right'}.", flush=True)
    shutdown_world()
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
