"""A `Group` between threads that refuses whatever NCCL might get wrong.

Each rank has one queue for all its groups, like a GPU that runs one communication kernel at a time.
A call makes progress only at the head of its queue, and nothing is buffered.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_lite.comm import Call, Group, Work
from megatron_lite.layout.partition import own_group

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class CommunicationError(AssertionError):
    """Ranks disagree about a call, wait for each other, or touch a buffer in flight."""


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.data.reshape(-1).view(torch.uint8)


def _poison(tensor: Tensor) -> None:
    if tensor.is_floating_point():
        tensor.data.fill_(float("nan"))
    else:
        _bytes(tensor).fill_(1 if tensor.dtype == torch.bool else 0xA5)


@dataclass(eq=False)
class Posted:
    """A call in flight: its inputs as they were at launch, and its results as they arrive."""

    group: StrictGroup
    call: Call
    sent: list[Tensor]
    launched_bytes: list[Tensor]
    results: dict[int, Tensor] = field(default_factory=dict)
    delivered: set[int] = field(default_factory=set)
    done: bool = False

    def __str__(self) -> str:
        return f"{self.signature(with_splits=True)} on the group '{self.group.name}' {list(self.group.ranks)}"

    def signature(self, with_splits: bool = False) -> str:
        """What every member's call must agree in."""
        call = self.call
        ranks = self.group.ranks
        if call.op == "exchange":
            sends = zip(call.inputs, call.targets, strict=True)
            receives = zip(call.outputs, call.sources, strict=True)
            messages = [f"send {_describe(tensor)} to rank {ranks[peer]}" for tensor, peer in sends]
            messages += [f"receive {_describe(tensor)} from rank {ranks[peer]}" for tensor, peer in receives]
            return " and ".join(messages)
        if call.op == "all_to_all":
            splits = f", in {list(call.input_splits)}, out {list(call.output_splits)}" if with_splits else ""
            return f"all_to_all(rows of {call.inputs[0].dtype}{list(call.inputs[0].shape[1:])}{splits})"
        detail = {"all_reduce": f", {call.reduction}", "broadcast": f", from {call.sources}"}
        return f"{call.op}({_describe(call.inputs[0])}{detail.get(call.op, '')})"


class Network:
    """The queues of all ranks. `block(rank, ready)` must return once `ready()` is true."""

    def __init__(self, size: int, block: Callable[[int, Callable[[], bool]], None]) -> None:
        self.queues: list[deque[Posted]] = [deque() for _ in range(size)]
        self.unwaited: list[list[Posted]] = [[] for _ in range(size)]
        self._block = block

    def post(self, group: StrictGroup, call: Call) -> Work:
        rank = group.ranks[group.rank()]
        buffers = call.inputs + call.outputs
        if any(tensor.device != group.device for tensor in buffers):
            raise CommunicationError(f"Rank {rank} passes {call.op} a tensor that is not on {group.device}.")
        sent = [tensor.detach().clone() for tensor in call.inputs]
        for tensor in call.outputs:
            _poison(tensor)
        posted = Posted(group, call, sent, [_bytes(tensor).clone() for tensor in buffers])
        self.queues[rank].append(posted)
        self.unwaited[rank].append(posted)
        self._advance(rank)
        return Work(lambda: self._wait(rank, posted))

    def _wait(self, rank: int, posted: Posted) -> None:
        self._block(rank, lambda: posted.done)
        call = posted.call
        for tensor, before in zip(call.inputs + call.outputs, posted.launched_bytes, strict=True):
            if not torch.equal(_bytes(tensor), before):
                raise CommunicationError(f"Rank {rank} wrote to a buffer of {posted} before its wait().")
        for index, result in posted.results.items():
            call.outputs[index].data.copy_(result.reshape(call.outputs[index].shape))
        self.unwaited[rank].remove(posted)

    def _head(self, rank: int, group: StrictGroup) -> Posted | None:
        queue = self.queues[rank]
        return queue[0] if queue and queue[0].group.identity == group.identity else None

    def _advance(self, first: int) -> None:
        """Complete every call that can be, starting from the head of one rank's queue."""
        ranks = [first]
        while ranks:
            queue = self.queues[ranks.pop()]
            if not queue:
                continue
            heads = [self._head(member, queue[0].group) for member in queue[0].group.ranks]
            if queue[0].call.op == "exchange":
                _match_messages([head for head in heads if head and head.call.op == "exchange"], queue[0])
            elif all(heads) and not any(head and head.call.op == "exchange" for head in heads):
                _run_collective([head for head in heads if head])
            for head in heads:
                if head and head.done:
                    ranks.append(head.group.ranks[head.group.rank()])
                    self.queues[ranks[-1]].popleft()


def _mismatch(calls: Sequence[Posted]) -> CommunicationError:
    lines = [f"  rank {posted.group.ranks[posted.group.rank()]}: {posted}" for posted in calls]
    return CommunicationError("\n".join(["The ranks' calls do not match:", *lines]))


def _match_messages(exchanges: list[Posted], newest: Posted) -> None:
    for other in exchanges:
        for sender, receiver in ((newest, other), (other, newest)):
            to = receiver.group.rank()
            origin = sender.group.rank()
            sends = [i for i, peer in enumerate(sender.call.targets) if peer == to]
            slots = [i for i, peer in enumerate(receiver.call.sources) if peer == origin]
            open_sends = [i for i in sends if i not in sender.delivered]
            for send, slot in zip(open_sends, [i for i in slots if i not in receiver.results], strict=False):
                if _describe(sender.sent[send]) != _describe(receiver.call.outputs[slot]):
                    raise _mismatch([sender, receiver])
                sender.delivered.add(send)
                receiver.results[slot] = sender.sent[send]
    for posted in exchanges:
        posted.done = (len(posted.delivered), len(posted.results)) == (len(posted.sent), len(posted.call.outputs))


def _run_collective(members: list[Posted]) -> None:
    if len({posted.signature() for posted in members}) > 1:
        raise _mismatch(members)
    call = members[0].call
    inputs = [posted.sent[0] for posted in members]
    results: Sequence[Tensor]
    if call.op == "all_to_all":
        offered = [posted.call.input_splits for posted in members]
        if list(zip(*offered, strict=True)) != [posted.call.output_splits for posted in members]:
            raise _mismatch(members)
        parcels = [tensor.split(list(splits)) for tensor, splits in zip(inputs, offered, strict=True)]
        results = [torch.cat(arrivals) for arrivals in zip(*parcels, strict=True)]
    elif call.op == "broadcast":
        results = [inputs[call.sources[0]]] * len(members)
    elif call.op == "all_gather":
        results = [torch.stack(inputs)] * len(members)
    else:
        total = functools.reduce(_REDUCTIONS[call.reduction], inputs)
        scattered = call.op == "reduce_scatter"
        results = total.view(len(members), -1).unbind() if scattered else [total] * len(members)
    for posted, result in zip(members, results, strict=True):
        posted.results[0] = result
        posted.done = True


class StrictGroup(Group):
    """One rank's handle on a group of threads. `ranks` are the members' ranks in the world."""

    def __init__(
        self, network: Network, ranks: Sequence[int], index: int, device: torch.device, name: str = "world"
    ) -> None:
        self.ranks = tuple(ranks)
        self.name = name
        self.device = device
        self.identity: tuple[object, ...] = ()
        self._network = network
        self._index = index
        self._splits = 0

    def rank(self) -> int:
        return self._index

    def size(self) -> int:
        return len(self.ranks)

    def launch(self, call: Call) -> Work:
        return self._network.post(self, call)

    def split(self, partition: Sequence[Sequence[int]], name: str) -> Group:
        mine = own_group(partition, self._index)
        ranks = [self.ranks[member] for member in mine]
        group = StrictGroup(self._network, ranks, mine.index(self._index), self.device, name)
        # As in torch.distributed, groups are told apart by the order in which they were made.
        self._splits += 1
        group.identity = (*self.identity, self._splits, group.ranks)
        return group
