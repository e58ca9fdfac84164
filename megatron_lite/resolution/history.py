"""A run's list of phases as a checkpoint holds it, and how one is made for a checkpoint that has none."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from megatron_lite.config import JobConfig, TrainingConfig
from megatron_lite.config.blend import parse_blend
from megatron_lite.config.timeline import RunTimeline, Stride, plan_steps
from megatron_lite.data.blended import whole_weights
from megatron_lite.data.build import OpenFiles
from megatron_lite.data.digests import Digest
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.order import DataOrder, Member, Mix
from megatron_lite.data.windows import count_windows
from megatron_lite.errors import CheckpointError, DataError
from megatron_lite.paths import is_url
from megatron_lite.resolution.changes import PHASES
from megatron_lite.resolution.weight_source import WeightSource

_VERSION = 1
_CHECKED_TOKENS = 1024
# Datasets often share a file name, and differ in a folder not far above it.
_NAME_STEPS = 4


class FirstPhase(NamedTuple):
    """What fixes the samples of --multiple-validation-sets for the whole run."""

    batch: int
    seq_length: int
    seed: int


@dataclass(frozen=True)
class History:
    """All that a run has read, and all that it plans to. A resume keeps the past, and plans the rest anew.

    `planned` has the iterations after which this start's later phases begin.
    """

    timeline: RunTimeline
    order: DataOrder
    first: FirstPhase
    planned: tuple[int, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Positions follow from the rest. Long lists are strings, since a save checks each value of a manifest."""
        return {
            "version": _VERSION,
            "first": list(self.first),
            "planned": list(self.planned),
            "strides": [list(stride) for stride in self.timeline.strides],
            "datasets": [
                [name, prefix, checksum, _words([tokens.start, tokens.stop, held_out.start, held_out.stop])]
                for name, prefix, checksum, tokens, held_out in self.order.members
            ],
            "mixes": [
                {
                    "first_sample": mix.first_sample,
                    "seq_length": mix.seq_length,
                    "seed": mix.seed,
                    "datasets": _words(list(mix.weights)),
                    "weights": _words(list(mix.weights.values())),
                    "restarts": _words(sorted(mix.restarts)),
                }
                for mix in self.order.mixes
            ],
        }


def _words(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))


def _numbers(words: str) -> list[int]:
    return _counts([int(word) for word in words.split()])


def _counts(values: Sequence[Any]) -> list[int]:
    if not all(isinstance(value, int) and value >= 0 for value in values):
        raise ValueError("a count is no whole number")
    return list(values)


@contextmanager
def _reading(source: WeightSource) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise CheckpointError(
            f"{source.path} has a record of its phases that this release cannot read ({error}). If a later release "
            "wrote it, use that one. --finetune takes the weights without it."
        ) from None


def stored_timeline(source: WeightSource) -> RunTimeline | None:
    """None if no training run wrote the checkpoint."""
    settings = source.metadata.settings
    with _reading(source):
        if PHASES in settings:
            if settings[PHASES]["version"] != _VERSION:
                raise ValueError("it has another version")
            strides = [Stride._make(_counts(row)) for row in settings[PHASES]["strides"]]
            _check_rising([stride.iteration for stride in strides])
            if strides[0].iteration:
                raise ValueError("its start is missing")
            return RunTimeline(tuple(strides))
        if not (settings.get("--seq-length") and settings.get("--global-batch-size")):
            return None
        batch, length = _counts([settings["--global-batch-size"], settings["--seq-length"]])
        ramp = tuple(_counts(settings.get("--rampup-batch-size") or ()))
        job = JobConfig(training=TrainingConfig(seq_length=length, global_batch_size=batch, rampup_batch_size=ramp))
        timeline, _ = plan_steps(job, 1)
        samples = source.metadata.consumed_samples
        if timeline.samples_after(source.iteration).start != samples:  # The batch has changed on the way.
            timeline, _ = plan_steps(job, 1, iteration=source.iteration, samples=samples)
        return timeline


def phases_to_come(source: WeightSource) -> list[int]:
    """The starts of those that the checkpoint's command had planned, and not yet begun."""
    with _reading(source):
        planned = _counts(source.metadata.settings.get(PHASES, {}).get("planned", ()))
    return [start for start in planned if start >= source.iteration]


def stored_history(
    source: WeightSource, files: OpenFiles, notices: list[str], *, present: Sequence[IndexedDataset] = ()
) -> History | None:
    """None if no training run wrote the checkpoint.

    Args:
        present: The datasets that the flags name now. They stand in for moved ones of an older release's checkpoint.
    """
    timeline = stored_timeline(source)
    if timeline is None:
        return None
    settings = source.metadata.settings
    with _reading(source):
        if PHASES in settings:
            batch, length, seed = settings[PHASES]["first"]
            _counts([batch - 1, length - 1])
            return History(timeline, order_from_json(settings[PHASES]), FirstPhase(batch, length, int(seed)))
        seed = int(settings.get("--seed", TrainingConfig.seed))
        first = FirstPhase(settings["--global-batch-size"], settings["--seq-length"], seed)
        return History(timeline, _order_from_flags(settings, first, files, notices, present), first)


def _check_rising(starts: Sequence[int]) -> None:
    if any(earlier >= later for earlier, later in pairwise(starts)):
        raise ValueError("they are out of order")


def order_from_json(record: Mapping[str, Any]) -> DataOrder:
    members = []
    for name, prefix, checksum, bounds in record["datasets"]:
        start, stop, held_out_start, held_out_stop = _numbers(bounds)
        held_out = range(held_out_start, held_out_stop)
        members.append(Member(str(name), str(prefix), str(checksum), range(start, stop), held_out))
    mixes = []
    for mix in record["mixes"]:
        first_sample, length = _counts([mix["first_sample"], mix["seq_length"]])
        weights = dict(zip(_numbers(mix["datasets"]), _numbers(mix["weights"]), strict=True))
        sizes = [count_windows(len(members[number].tokens), length) for number, weight in weights.items() if weight]
        if weights and not min(sizes):
            raise ValueError("a blend has nothing to read")
        restarts = frozenset(_numbers(mix["restarts"]))
        mixes.append(
            Mix(first_sample=first_sample, seq_length=length, seed=int(mix["seed"]), weights=weights, restarts=restarts)
        )
    _check_rising([mix.first_sample for mix in mixes])
    return DataOrder(members, mixes)


def _order_from_flags(
    settings: Mapping[str, Any],
    first: FirstPhase,
    files: OpenFiles,
    notices: list[str],
    present: Sequence[IndexedDataset],
) -> DataOrder:
    """Before there were phases, sample i followed from the last command line alone: the run is one phase of that."""
    items = settings.get("--data-path") or settings.get("--train-data-path")
    if not items:
        return DataOrder()
    blend = parse_blend(items)
    shares = [share for share in blend.weights or () if share]
    prefixes = [prefix for place, prefix in enumerate(blend.prefixes) if not blend.weights or blend.weights[place]]
    names: set[str] = set()
    members = []
    for prefix, source in zip(prefixes, _find_files(prefixes, files, present, notices), strict=True):
        if source is None:
            members.append(Member(new_name(place_of(prefix), names), place_of(prefix), "", range(0), range(0)))
            continue
        tokens = range(source.num_tokens)
        held_out = range(0)
        if settings.get("--data-path"):
            tokens, held_out, _ = files.cut(source, settings.get("--split"))
        place = place_of(source.prefix)
        members.append(Member(new_name(place, names), place, checksum_of(source), tokens, held_out))

    length = first.seq_length
    gone = [number for number, member in enumerate(members) if not member.checksum]
    if gone:  # A blend by size needs their sizes, and the checkpoint has only the sum of all.
        total = int(settings.get("the training data", "0").split()[0].replace(",", ""))
        left = total - sum(count_windows(len(member.tokens), length) for member in members)
        for number in gone:
            members[number] = members[number]._replace(tokens=range(max(left // len(gone), 1) * length + 1))
    if not shares and 1 < len(gone) < len(members):
        notices.append(
            f"WARNING: {len(gone):,} datasets of the checkpoint's blend are gone, such as {prefixes[gone[0]]}, and it "
            "is too old to hold their sizes. They count as equal, so the others may repeat or miss a few samples."
        )
    weights = whole_weights(shares or [count_windows(len(member.tokens), length) for member in members])
    usable = {n: weight for n, weight in enumerate(weights) if not weight or len(members[n].tokens) > length}
    if not any(usable.values()):  # The files have been cut short since.
        return DataOrder()
    return DataOrder(members, [Mix(first_sample=0, seq_length=length, seed=first.seed, weights=usable)])


def _find_files(
    prefixes: Sequence[str], files: OpenFiles, present: Sequence[IndexedDataset], notices: list[str]
) -> list[IndexedDataset | None]:
    """One that is gone has moved if a new one has its name or else, in a blend that is as long, its place."""
    sources: list[IndexedDataset | None] = []
    for prefix in prefixes:
        try:
            sources.append(files.open(prefix))
        except DataError:
            sources.append(None)
    found = {place_of(source.prefix) for source in sources if source is not None}
    new = {place: source for place, source in enumerate(present) if place_of(source.prefix) not in found}
    gone = {number: prefixes[number] for number, source in enumerate(sources) if source is None}
    for steps in range(1, _NAME_STEPS + 1):
        old_names = _unique_ends(gone, steps)
        new_names = _unique_ends({place: place_of(source.prefix) for place, source in new.items()}, steps)
        for name in old_names.keys() & new_names.keys():
            sources[old_names[name]] = new.pop(new_names[name])
            del gone[old_names[name]]
    if len(present) == len(sources) and (guessed := sorted(gone.keys() & new.keys())):
        for number in guessed:
            sources[number] = new[number]
        notices.append(
            f"{len(guessed):,} dataset(s) of the checkpoint are gone, and it is too old to tell them by their tokens. "
            f"Each is taken to be the one in its place, as {prefixes[guessed[0]]} to be {new[guessed[0]].prefix}, "
            "which goes on from its position. If that is other text, put the old files back for this one start."
        )
    return sources


def _unique_ends(prefixes: Mapping[int, str], steps: int) -> dict[str, int]:
    """The keys of `prefixes` by the last `steps` of their paths, where no two share those."""
    ends = {key: "/".join(prefix.split("/")[-steps:]) for key, prefix in prefixes.items()}
    counts = Counter(ends.values())
    return {end: key for key, end in ends.items() if counts[end] == 1}


def place_of(prefix: str) -> str:
    """A prefix that holds in any working directory."""
    return prefix if is_url(prefix) else os.path.abspath(prefix)


def checksum_of(source: IndexedDataset) -> str:
    """Of its first and last tokens, which with its size tell it from other datasets."""
    return Digest.of(source, _CHECKED_TOKENS).checksum


def new_name(prefix: str, taken: set[str]) -> str:
    """The shortest end of the path that is not `taken`. It is added to those."""
    steps = prefix.strip("/").split("/")
    ends = ("/".join(steps[-count:]) for count in range(1, len(steps) + 1))
    name = next((end for end in ends if end not in taken), f"{steps[-1]}.{len(taken)}")
    taken.add(name)
    return name
