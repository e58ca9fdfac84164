"""Which tokens sample i of a run holds, through all its changes of blend and sequence length. It reads no file.

An epoch of a dataset is its windows, shuffled and laid end to end, and a sample is the next `seq_length` places of
that stream. The windows are cut at the length that the run has when the epoch begins. So after a change of length a
sample is a part of a window, or joins several, and no token is read again. The epoch ends when it has less than a
sample left, and the next one is cut at the new length.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_lite.data.blended import Shares
from megatron_lite.data.sample import sample_index
from megatron_lite.data.windows import count_windows, window_start
from megatron_lite.rng import derive_key


class Member(NamedTuple):
    """A dataset that a run has known. Its number in the run's list seeds its shuffles, and never changes.

    Attributes:
        name: What the logs call it.
        prefix: Where it was last seen.
        checksum: Tells it after a move. It is empty if the files were gone when this record was made.
        tokens, held_out: What its file gives to training, and by --split to validation.
    """

    name: str
    prefix: str
    checksum: str
    tokens: range
    held_out: range


@dataclass(frozen=True, kw_only=True)
class Mix:
    """The data of one phase.

    Attributes:
        weights: By the datasets' numbers. It is empty where the run read something other than indexed files.
        restarts: The datasets that give up the rest of their epoch here.
    """

    first_sample: int
    seq_length: int
    seed: int
    weights: Mapping[int, int]
    restarts: frozenset[int] = frozenset()

    @cached_property
    def numbers(self) -> list[int]:
        """The datasets that give samples."""
        return [number for number, weight in self.weights.items() if weight]

    @cached_property
    def shares(self) -> Shares:
        return Shares([self.weights[number] for number in self.numbers])


class Position(NamedTuple):
    """A dataset has given `offset` tokens of an epoch whose windows are `cut` long. At 0 they are not cut yet."""

    epoch: int = 0
    cut: int = 0
    offset: int = 0

    def gives_whole_samples(self, length: int) -> bool:
        """Whether each later sample of this length is one stretch of text."""
        return self.cut % length == 0 and self.offset % length == 0

    def seek(self, samples: int, length: int, size: int) -> Position:
        """Where the sample starts that follows so many others, in a dataset of `size` tokens."""
        epoch = self.epoch
        if self.offset:
            left = (count_windows(size, self.cut) * self.cut - self.offset) // length
            if samples < left:
                return Position(epoch, self.cut, self.offset + samples * length)
            epoch += 1
            samples -= left
        epochs, place = divmod(samples, count_windows(size, length))
        return Position(epoch + epochs, length, place * length)

    def advance(self, samples: int, length: int, size: int) -> Position:
        """Just past those samples. Too little for one more is kept, for a later phase with shorter ones."""
        if not samples:
            return self
        epoch, cut, offset = self.seek(samples - 1, length, size)
        if offset + length == count_windows(size, cut) * cut:
            return Position(epoch + 1)
        return Position(epoch, cut, offset + length)


class Draw(NamedTuple):
    """A sample's dataset, and the places of its input tokens in that file. Each one's label is the token after it."""

    number: int
    epoch: int
    pieces: list[range]


class Consumed(NamedTuple):
    tokens: int
    epochs: float


class DataOrder:
    """A run's datasets and its list of mixes, from which each dataset's position at the start of each mix follows."""

    def __init__(self, members: Sequence[Member] = (), mixes: Sequence[Mix] = ()) -> None:
        self.members = list(members)
        self.mixes: list[Mix] = []
        self._positions: list[dict[int, Position]] = []
        self._tokens: list[dict[int, int]] = []
        for mix in mixes:
            self.append(mix)

    def append(self, mix: Mix) -> None:
        positions, tokens = self._progress(mix.first_sample)
        for number in mix.restarts:
            positions[number] = Position(positions[number].epoch + 1)
        self.mixes.append(mix)
        self._positions.append(positions)
        self._tokens.append(tokens)

    def before(self, sample: int) -> DataOrder:
        """Without the mixes from that sample on, and the datasets that only they have."""
        kept = self._place_of(sample - 1) + 1
        known = max((max(mix.weights, default=-1) for mix in self.mixes[:kept]), default=-1) + 1
        order = DataOrder(self.members[:known])
        order.mixes = self.mixes[:kept]
        order._positions = self._positions[:kept]
        order._tokens = self._tokens[:kept]
        return order

    def mix_of(self, sample: int) -> Mix | None:
        """None if that sample is not from indexed files."""
        place = self._place_of(sample)
        return self.mixes[place] if place >= 0 and self.mixes[place].weights else None

    def locate(self, sample: int) -> Draw:
        sample = sample_index(sample)
        mix = self.mix_of(sample)
        if mix is None:
            raise IndexError(f"sample {sample} was not read from indexed files")
        which, earlier = mix.shares.locate(sample - mix.first_sample)
        number = mix.numbers[which]
        tokens = self.members[number].tokens
        start = self._positions[self._place_of(sample)].get(number, Position())
        epoch, cut, offset = start.seek(earlier, mix.seq_length, len(tokens))
        key = derive_key(derive_key(mix.seed, "data", "train"), number)
        stop = offset + mix.seq_length
        pieces = []
        for place in range(offset // cut, -(-stop // cut)):
            first = window_start(tokens, cut, key, epoch=epoch, place=place)
            pieces.append(range(first + max(offset - place * cut, 0), first + min(stop - place * cut, cut)))
        return Draw(number, epoch, pieces)

    def positions(self, samples: int) -> dict[int, Position]:
        """After the run's first `samples`, of each dataset that a mix has had."""
        return self._progress(samples)[0]

    def consumed(self, samples: int) -> dict[int, Consumed]:
        """What those samples took of each."""
        positions, tokens = self._progress(samples)
        found = {}
        for number, (epoch, cut, offset) in positions.items():
            share = offset / (count_windows(len(self.members[number].tokens), cut) * cut) if offset else 0.0
            found[number] = Consumed(tokens[number], epoch + share)
        return found

    def _place_of(self, sample: int) -> int:
        return bisect_right(self.mixes, sample, key=lambda mix: mix.first_sample) - 1

    def _progress(self, samples: int) -> tuple[dict[int, Position], dict[int, int]]:
        place = self._place_of(samples - 1)
        if place < 0:
            return {}, {}
        mix = self.mixes[place]
        positions = dict(self._positions[place])
        tokens = dict(self._tokens[place])
        counts = mix.shares.counts(samples - mix.first_sample) if mix.weights else []
        for number, count in zip(mix.numbers, counts, strict=True):
            size = len(self.members[number].tokens)
            positions[number] = positions.get(number, Position()).advance(count, mix.seq_length, size)
            tokens[number] = tokens.get(number, 0) + count * mix.seq_length
        return positions, tokens
