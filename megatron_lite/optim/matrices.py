"""Runs a rule that needs whole logical matrices, whatever the layout has cut them into.

Each matrix has one owner among the ranks that hold any of it. The owner keeps the rule's state, receives the
gradient's pieces, and sends back those of the direction, which take the gradient's place. That happens in rounds, in
each of which a rank has one stack of equal shapes. So no work is done twice, and no rank holds more than a stack.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.comm import Group
from megatron_lite.layout import Box, Part, place
from megatron_lite.optim.buckets import Bucket, Member
from megatron_lite.optim.groups import ParamGroups
from megatron_lite.optim.offload import Offload
from megatron_lite.optim.rules.rule import UpdateRule, UpdateStep, guarded_direction
from megatron_lite.optim.segments import member_regions
from megatron_lite.torch_private import foreach_copy_

# Elements. A stack is at least one matrix.
STACK_SIZE = 1 << 26

# The ranks that hold the same logical matrices, by whether those are experts'.
HOLDER_AXES = {False: ("tp", "cp", "dp"), True: ("etp", "edp")}


class _Place(NamedTuple):
    """Where a matrix is whole: its owner within the group, the round, and its index in that round's stack."""

    owner: int
    round: int
    position: int


@dataclass
class _Round:
    """One rank's part in a round.

    Attributes:
        parts: The matrices of its stack.
        state: The rule's, stacked likewise.
        held: By owner, the flat views of this rank's gradients that belong to that owner's stack.
        needed: By holder, the regions of the stack that come from there, in the order of its `held`.
    """

    parts: list[Part] = field(default_factory=list)
    state: dict[str, Tensor] = field(default_factory=dict)
    held: dict[int, list[Tensor]] = field(default_factory=dict)
    needed: dict[int, list[tuple[int, Box]]] = field(default_factory=dict)


def deal(parts: Sequence[Part], ranks: int) -> list[list[list[Part]]]:
    """Each rank's stacks. Matrices go round from the largest down, so ranks differ by one matrix at most."""
    stacks: list[list[list[Part]]] = [[] for _ in range(ranks)]
    ordered = sorted(parts, key=lambda part: (-math.prod(part.shape), part.shape, part.name))
    for index, part in enumerate(ordered):
        own = stacks[index % ranks]
        fits = own and own[-1][0].shape == part.shape and (len(own[-1]) + 1) * math.prod(part.shape) <= STACK_SIZE
        if not fits:
            own.append([])
        own[-1].append(part)
    return stacks


class MatrixExchange:
    """The matrices in some `buckets`, which have one gradient dtype and are all experts' or all not.

    Every rank of `group` has such buckets, with the same members at the same offsets. So each can work out what its
    peers will send, and building this needs no collective.
    """

    def __init__(
        self, rule: UpdateRule, name: str, buckets: Sequence[Bucket], groups: ParamGroups, offload: Offload
    ) -> None:
        self._rule = rule
        self._offload = offload
        self._context = context = buckets[0].context
        self._dtype = buckets[0].gradient_dtype
        axes = HOLDER_AXES["edp" in buckets[0].kind.reduce_axes]
        self.group: Group = context.group(*axes, channel="gradients")
        self._peers = context.layout.peers(axes, context.rank)

        members: list[tuple[Bucket, Member, list[Part]]] = []
        for bucket in buckets:
            for member in bucket.members:
                parts = [piece.part for piece in place(member.spec, context.layout, context.rank)]
                if parts := [part for part in parts if groups.treatment(member.spec, part).rule == name]:
                    members.append((bucket, member, parts))
        self._buckets = list(dict.fromkeys(bucket for bucket, _, _ in members))

        stacks = deal([part for _, _, parts in members for part in parts], self.group.size())
        self.rounds = [_Round() for _ in range(max(map(len, stacks)))]
        own_stacks = stacks[self.group.rank()]
        on_host = offload.choose([len(stack) * math.prod(stack[0].shape) for stack in own_stacks])
        for entry, stack, host in zip(self.rounds, own_stacks, on_host, strict=False):
            entry.parts = stack
            for state, shape in rule.state_shapes(stack[0].shape).items():
                entry.state[state] = offload.zeros((len(stack), *shape), self._dtype, on_host=host)
        places = {
            part.name: _Place(owner, number, position)
            for owner, own in enumerate(stacks)
            for number, stack in enumerate(own)
            for position, part in enumerate(stack)
        }
        self._holders: dict[tuple[object, ...], list[tuple[int, int]]] = {}
        for bucket, member, parts in members:
            self._route(bucket, member, {part.name: places[part.name] for part in parts})

    def _route(self, bucket: Bucket, member: Member, places: dict[str, _Place]) -> None:
        """Note the pieces of one parameter that this rank will send, and those that it will receive."""
        if bucket.primary:
            for part, box, offset in member_regions(bucket, member, self._context.rank, bucket.share):
                if (where := places.get(part.name)) is not None:
                    first = offset - bucket.owned.start
                    piece = bucket.owned_gradients[first : first + box.numel]
                    self.rounds[where.round].held.setdefault(where.owner, []).append(piece)
        mine = {name: where for name, where in places.items() if where.owner == self.group.rank()}
        if not mine:
            return
        length = bucket.length // bucket.group.size()
        for holder, share in self._primary_holders(bucket):
            span = slice(share * length, (share + 1) * length)
            for part, box, _ in member_regions(bucket, member, self._peers[holder], span):
                if (where := mine.get(part.name)) is not None:
                    self.rounds[where.round].needed.setdefault(holder, []).append((where.position, box))

    def _primary_holders(self, bucket: Bucket) -> list[tuple[int, int]]:
        """The ranks of the group on which this bucket is `primary`, each with the number of its share."""
        kind = bucket.kind
        layout = self._context.layout
        key = (kind.reduce_axes, kind.duplicate_axes, bucket.group.size())
        if key not in self._holders:
            shares: dict[int, int] = {}
            for peer in self._peers:
                if peer not in shares:
                    shares |= {rank: share for share, rank in enumerate(layout.peers(kind.reduce_axes, peer))}
            self._holders[key] = [
                (holder, shares[rank])
                for holder, rank in enumerate(self._peers)
                if shares[rank] < bucket.group.size()
                and not any(getattr(layout.coordinates(rank), axis) for axis in kind.duplicate_axes)
            ]
        return self._holders[key]

    def state_regions(self) -> Iterator[tuple[str, Part, Box, Tensor]]:
        """Each state's name and whole tensor, for the matrices that this rank owns."""
        for entry in self.rounds:
            for name, stack in entry.state.items():
                for part, tensor in zip(entry.parts, stack, strict=True):
                    yield name, Part(part.name, tuple(tensor.shape)), Box.whole(tensor.shape), tensor

    def replace_gradients(self, step: UpdateStep) -> None:
        """Afterwards the matrices' owned gradients are their directions. All ranks of the group call this together."""
        states = self._offload.stream([entry.state for entry in self.rounds])
        for entry, state in zip(self.rounds, states, strict=True):
            self._run_round(entry, state, step)
        for bucket in self._buckets:
            self._fill_copies(bucket)

    def _run_round(self, entry: _Round, state: dict[str, Tensor], step: UpdateStep) -> None:
        shape = entry.parts[0].shape if entry.parts else ()
        stack = torch.empty(len(entry.parts), *shape, dtype=self._dtype, device=self._context.device)
        regions = {holder: [stack[n][box.slices] for n, box in boxes] for holder, boxes in entry.needed.items()}
        self._move(entry.held, regions)
        if entry.parts:
            stack.copy_(guarded_direction(self._rule, stack, state, step))
        self._move(regions, entry.held)

    def _move(self, sources: dict[int, list[Tensor]], targets: dict[int, list[Tensor]]) -> None:
        """Copy `sources[r]` to what rank r has in its `targets` under this rank, in one all-to-all."""
        group = self.group
        _copy(targets.get(group.rank(), []), sources.get(group.rank(), []))
        if group.size() == 1:
            return
        sent, sent_splits, outgoing = self._message(sources)
        received, received_splits, incoming = self._message(targets)
        _copy(sent.split([tensor.numel() for tensor in outgoing]), outgoing)
        group.all_to_all(received, sent, received_splits, sent_splits)
        _copy(incoming, received.split([tensor.numel() for tensor in incoming]))

    def _message(self, by_peer: dict[int, list[Tensor]]) -> tuple[Tensor, list[int], list[Tensor]]:
        """An empty buffer for the other ranks' tensors, its elements by rank, and those tensors in order."""
        splits = [0] * self.group.size()
        tensors = []
        for peer in sorted(by_peer.keys() - {self.group.rank()}):
            splits[peer] = sum(tensor.numel() for tensor in by_peer[peer])
            tensors += by_peer[peer]
        return torch.empty(sum(splits), dtype=self._dtype, device=self._context.device), splits, tensors

    def _fill_copies(self, bucket: Bucket) -> None:
        """Only the primary shares have their directions so far. Pass them to every rank that updates a copy."""
        share = bucket.owned_gradients if bucket.sharded else bucket.owned_gradients[bucket.share]
        for axis in bucket.kind.duplicate_axes:
            self._context.group(axis).broadcast(share)
        bucket.replicas.broadcast(share)
        if not bucket.sharded:
            bucket.group.all_gather(bucket.owned_gradients, share)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Of each pair, one is flat and the other is a region of a matrix. On a GPU this is one launch where it can be."""
    pairs = [
        (target.view(source.shape), source) if target.dim() == 1 else (target, source.view(target.shape))
        for target, source in zip(targets, sources, strict=True)
    ]
    if pairs:
        foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def matrix_exchanges(
    rule: UpdateRule, name: str, buckets: Sequence[Bucket], groups: ParamGroups, offload: Offload
) -> list[MatrixExchange]:
    """For the tensors that `groups` gives to the rule called `name`, in an order on which all ranks agree."""
    alike: dict[tuple[bool, torch.dtype], list[Bucket]] = {}
    for bucket in buckets:
        alike.setdefault(("edp" in bucket.kind.reduce_axes, bucket.gradient_dtype), []).append(bucket)
    exchanges = [MatrixExchange(rule, name, some, groups, offload) for some in alike.values()]
    return [exchange for exchange in exchanges if exchange.rounds]
