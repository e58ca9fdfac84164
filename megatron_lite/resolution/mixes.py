"""Adds each phase's blend to a run's order of data, and tells which of its datasets the run already knows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from megatron_lite.config import JobConfig
from megatron_lite.data.blended import whole_weights
from megatron_lite.data.build import Part
from megatron_lite.data.order import DataOrder, Member, Mix
from megatron_lite.data.windows import count_windows
from megatron_lite.errors import ConfigError
from megatron_lite.resolution.history import checksum_of, new_name, place_of

_NAMES_SHOWN = 4

# A dataset is the same if it is as it was, or has moved, or has other tokens at the same place and size.
_LIKENESSES: tuple[Callable[[Member], Hashable], ...] = (
    lambda member: (member.prefix, member.checksum, member.tokens),
    lambda member: (member.checksum, member.tokens),
    lambda member: (member.prefix, member.tokens),
)


class MixPlanner:
    """Changes `order`, one phase after another."""

    def __init__(self, order: DataOrder) -> None:
        self._order = order
        self._checksums: dict[str, str] = {}
        self._names = {member.name for member in order.members}
        self._used_globs: dict[str, bool] = {}

    def add(self, job: JobConfig, parts: list[list[Part]], first_sample: int) -> list[str]:
        """Make the training `parts` the blend from that sample on, unless they are already. Returns notices."""
        order = self._order
        length = job.training.seq_length or 0
        known = len(order.members)
        numbers = self._numbers_of(parts, is_split=bool(job.data.data_path or job.data.data_args_path))
        windows = [count_windows(len(part.tokens), length) for part in parts[0]]
        weights = whole_weights([part.weight or count for part, count in zip(parts[0], windows, strict=True)])
        mix = Mix(
            first_sample=first_sample,
            seq_length=length,
            seed=job.training.seed,
            weights=dict(zip(numbers, weights, strict=True)),
        )
        positions = order.positions(first_sample)
        joined = {n for n in mix.numbers if n in positions and not positions[n].gives_whole_samples(length)}
        restarts = joined & self._matching(job.data.whole_windows, numbers, parts[0])
        last = order.mixes[-1] if order.mixes else None
        if last and not restarts and (last.seq_length, last.seed, last.weights) == (length, mix.seed, mix.weights):
            return []
        order.append(replace(mix, restarts=frozenset(restarts)))
        return self._describe(last, mix, known, joined - restarts, restarts) if last else []

    def check_globs(self) -> None:
        """Call this after the last phase."""
        for glob, is_used in self._used_globs.items():
            if not is_used:
                raise ConfigError(
                    f"--whole-windows {glob} matches no dataset. Give a glob of a dataset's prefix or name, such as "
                    f"'*{self._order.members[-1].name}'."
                )

    def _matching(self, globs: Sequence[str], numbers: list[int], parts: list[Part]) -> set[int]:
        found = set()
        for glob in globs:
            matches = {
                number
                for number, part in zip(numbers, parts, strict=True)
                if fnmatchcase(self._order.members[number].name, glob) or fnmatchcase(part.source.prefix, glob)
            }
            self._used_globs[glob] = self._used_globs.get(glob, False) or bool(matches)
            found |= matches
        return found

    def _numbers_of(self, parts: list[list[Part]], *, is_split: bool) -> list[int]:
        members = self._order.members
        named = []
        for place, (source, tokens, _) in enumerate(parts[0]):
            if source.prefix not in self._checksums:
                self._checksums[source.prefix] = checksum_of(source)
            held_out = parts[1][place].tokens if is_split else range(0)
            named.append(Member("", place_of(source.prefix), self._checksums[source.prefix], tokens, held_out))

        numbers: dict[int, int] = {}
        for likeness in _LIKENESSES:
            if len(numbers) == len(named):
                break
            claimed = set(numbers.values())
            free = defaultdict(list)
            for number, member in enumerate(members):
                if number not in claimed:
                    free[likeness(member)].append(number)
            for place, member in enumerate(named):
                if place not in numbers and free[likeness(member)]:
                    numbers[place] = free[likeness(member)].pop(0)
        for place, member in enumerate(named):
            if place in numbers:
                members[numbers[place]] = member._replace(name=members[numbers[place]].name)
            else:
                numbers[place] = len(members)
                members.append(member._replace(name=new_name(member.prefix, self._names)))
        return [numbers[place] for place in range(len(named))]

    def _describe(self, last: Mix, mix: Mix, known: int, joined: set[int], restarts: set[int]) -> list[str]:
        members = self._order.members
        new = {number for number in mix.numbers if number >= known}
        groups = {
            "going on where they were": set(mix.numbers) - new - restarts,
            "beginning a new epoch, for --whole-windows": restarts,
            "new": new,
            "left out": set(last.numbers) - set(mix.numbers),
        }
        listed = "; ".join(f"{what}: {self._listed(numbers)}" for what, numbers in groups.items() if numbers)
        notices = [f"The data changes after sample {mix.first_sample:,}. Datasets {listed}."]
        if joined:
            notices.append(
                f"So that no token is read twice, samples of {mix.seq_length:,} tokens join up the unread windows of "
                f"{self._listed(joined)}, until the epoch ends. For long stretches of text in their place, at the "
                "price of repeats, give --whole-windows GLOB."
            )
        gone = {members[number].prefix for number in range(known) if number not in mix.weights}
        if resized := {number for number in new if members[number].prefix in gone}:
            notices.append(
                f"WARNING: the training share of {self._listed(resized)} has another size than it had, so its order "
                "cannot go on. It counts as a new dataset, and may repeat what the run has read. Keep --split, and "
                "add text as a dataset of its own."
            )
        if mix.seed != last.seed:
            notices.append(
                "WARNING: another --seed reshuffles the epochs that are under way, so some samples repeat and others "
                "are missed. To get past bad steps, keep the seed and give --iterations-to-skip."
            )
        return notices

    def _listed(self, numbers: set[int]) -> str:
        names = ", ".join(self._order.members[number].name for number in sorted(numbers)[:_NAMES_SHOWN])
        return names if len(numbers) <= _NAMES_SHOWN else f"{names} and {len(numbers) - _NAMES_SHOWN:,} more"
