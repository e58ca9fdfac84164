"""Packs whole conversations into samples of one length."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from megatron_lite.data.chat.corpus import Corpus
from megatron_lite.data.records import Place
from megatron_lite.data.sample import Sample, sample_index
from megatron_lite.rng import derive_key
from megatron_lite.rng.permutation import permute


def shuffled(count: int, key: int) -> np.ndarray:
    # numpy fixes the raw stream of a bit generator across releases, but not its shuffles.
    return np.argsort(np.random.PCG64(key).random_raw(count), kind="stable")


def pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The bin of each item, by best-fit decreasing: the largest first, each into the fullest bin with room."""
    bins = np.empty(len(sizes), np.int64)
    with_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # The keys of `with_room` that have a bin, in order.
    count = 0
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        position = bisect.bisect_left(rooms, size)
        if position == len(rooms):
            chosen = count
            room = capacity
            count += 1
        else:
            room = rooms[position]
            chosen = with_room[room].pop()
            if not with_room[room]:
                del rooms[position]
        bins[item] = chosen
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(chosen)
    return bins


class Packing(NamedTuple):
    """Sample n holds `members[first_members[n] : first_members[n + 1]]`. The counts are over all samples."""

    members: np.ndarray
    first_members: np.ndarray
    num_tokens: int
    num_targets: int

    @classmethod
    def of(cls, corpus: Corpus, numbers: np.ndarray, seq_length: int, key: int, *, together: int = 1) -> Packing:
        # Without this, neighbours in the file that are of one length would share a sample.
        numbers = numbers[shuffled(len(numbers), key)]
        numbers = np.add.outer(numbers, np.arange(together))
        sizes = (corpus.lengths[numbers] - 1).sum(1)
        bins = pack(sizes, seq_length)
        first_members = np.concatenate([[0], np.cumsum(np.bincount(bins))])
        members = numbers[np.argsort(bins, kind="stable")]
        return cls(members, first_members, int(sizes.sum()), int(corpus.targets[numbers].sum()))


class PackedDataset:
    """The conversations `numbers` of a corpus, each once an epoch, in an order that the epoch's number sets.

    A conversation of n tokens takes n - 1 positions, since its last token is only a label. The packing
    is the same in every epoch, so all epochs have the same length.

    Args:
        numbers: Or their packing, if that is known.
        together: Each of `numbers` stands for this many conversations in a row, which stay side by side in one sample.
    """

    def __init__(
        self, corpus: Corpus, numbers: np.ndarray | Packing, seq_length: int, pad: int, key: int, *, together: int = 1
    ) -> None:
        self._corpus = corpus
        self._seq_length = seq_length
        self._pad = pad
        self._key = key
        if not isinstance(numbers, Packing):
            numbers = Packing.of(corpus, numbers, seq_length, key, together=together)
        self._members, self._first_members, self.num_tokens, self.num_targets = numbers
        self.samples_per_epoch = len(self._first_members) - 1
        self.num_conversations = self._members.size
        self.checksum = corpus.checksum

    def _members_of(self, index: int) -> np.ndarray:
        epoch, place = divmod(sample_index(index), self.samples_per_epoch)
        chosen = permute(place, self.samples_per_epoch, derive_key(self._key, epoch))
        return self._members[self._first_members[chosen] : self._first_members[chosen + 1]].ravel()

    def places(self, index: int) -> list[Place]:
        """Where each conversation of a sample comes from, in the order of its documents."""
        return [self._corpus.place(number) for number in self._members_of(index)]

    def __getitem__(self, index: int) -> Sample:
        members = self._members_of(index)
        tokens, labels = np.full((2, self._seq_length), self._pad, np.int64)
        loss_mask = np.zeros(self._seq_length, np.float32)
        bounds = [0]
        for number in members:
            ids, weights = self._corpus[number]
            span = slice(bounds[-1], bounds[-1] + len(ids) - 1)
            tokens[span] = ids[:-1]
            labels[span] = ids[1:]
            loss_mask[span] = weights[1:]
            bounds.append(span.stop)
        sizes = np.diff([*bounds, self._seq_length])  # The padding is the last document.
        return {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": loss_mask,
            "position_ids": np.arange(self._seq_length, dtype=np.int64) - np.repeat(bounds, sizes),
            "document_ids": np.repeat(np.arange(len(sizes), dtype=np.int64), sizes),
        }
