"""Add to a schedule the exchanges that carry its messages.

The schedule is simulated, and each message is stamped with the moment its producer ends. Both of its
ends go into their ranks' programs at that moment: the send right after the producer, and the receive
ahead of whichever pass its rank is then running.

No deadlock: every rank lists its messages in the order of their stamps, so the earliest unfinished one
has nothing ahead of it at either end but passes whose inputs have arrived. That holds with no buffering
and no tags, even if each exchange blocks its rank.

No added bubble: at a message's moment both of its ends are posted, and all earlier messages have left.

Few buffers: a receive is posted at most one pass before its message exists. A rank holds two unused
ones at most, or up to 2 pp when messages wait for their chunk's turn.

Two consecutive stages on one rank need no message: the executor hands the tensor over.

Each message is an exchange of its own. A send batched with the receive after it would be batched
differently at its two ends, and the argument above would then rest on how a back end orders a batch.

On a GPU, a receive that is posted early is a kernel that spins beside that pass. With `late_receives` it goes behind
the pass instead. Messages keep their stamps and their order, and a pass is placed by its start and not by its end. All
that an action needs then still lies before it in time, so the argument against deadlock holds. The price is that a
transfer no longer hides behind compute, and that a send waits for its receiver's pass to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter

from megatron_lite.schedule.actions import Compute, Exchange, Message, Pass, Program, Schedule, ranks_of_stages
from megatron_lite.schedule.kinds import generate
from megatron_lite.schedule.simulator import Costs, timed_passes

# With free messages, neighbours would end their passes at the same moment, and a receive would follow
# the pass that it ought to overlap. One tick for each message breaks those ties the way a real network
# does, and all the ticks of a step add up to less than a pass.
_TICKS_PER_PASS = 2**30
_COSTS = Costs(_TICKS_PER_PASS, _TICKS_PER_PASS, _TICKS_PER_PASS)


def lower(schedule: Schedule, *, late_receives: bool = False) -> Program:
    """Each rank's passes, with exchanges between them."""
    return _lower(schedule, range(len(schedule)), late_receives=late_receives)


def _lower(schedule: Schedule, ranks: Sequence[int], *, late_receives: bool) -> Program:
    """The programs of `ranks`. The other ranks' passes are timed, and nothing of them is kept."""
    rank_of = ranks_of_stages(schedule)
    # Each step has its moment, and its sender: messages of one moment then have the same order on every rank.
    stamped: dict[int, list[tuple[float, int, Compute | Exchange]]] = {rank: [] for rank in ranks}
    for rank, action, start, end in timed_passes(schedule, _COSTS, latency=0 if late_receives else 1):
        if rank in stamped:
            # Three quarters of a tick put a pass behind the messages of the moment at which it starts.
            stamped[rank].append((start + 0.75 if late_receives else end, rank, action))
        kind, stage, microbatch = action
        backward = kind is not Pass.FORWARD
        consumer = stage - 1 if backward else stage + 1
        peer = rank_of.get(consumer, rank)
        if kind is Pass.BACKWARD_WEIGHT or peer == rank:
            continue
        # Half a tick puts a message after every pass that ends at its moment, and before its consumer.
        moment = end + 0.5
        if rank in stamped:
            stamped[rank].append((moment, rank, Exchange((Message(backward, consumer, microbatch, peer),), ())))
        if peer in stamped:
            stamped[peer].append((moment, rank, Exchange((), (Message(backward, consumer, microbatch, rank),))))
    return tuple(tuple(step for _, _, step in sorted(steps, key=itemgetter(0, 1))) for steps in stamped.values())


@lru_cache(maxsize=16)
def build_program(
    name: str, pp: int, microbatches: int, chunks: int = 1, forward_only: bool = False, *, late_receives: bool = False
) -> Program:
    """The named schedule, ready to run, indexed by pipeline rank."""
    return lower(generate(name, pp, microbatches, chunks, forward_only), late_receives=late_receives)


@lru_cache(maxsize=64)
def rank_program(
    name: str, pp: int, microbatches: int, chunks: int, *, rank: int, forward_only: bool, late_receives: bool
) -> tuple[Compute | Exchange, ...]:
    """One pipeline rank's part of `build_program`."""
    (program,) = _lower(generate(name, pp, microbatches, chunks, forward_only), [rank], late_receives=late_receives)
    return program
