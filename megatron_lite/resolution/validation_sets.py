"""The sets of `--multiple-validation-sets`: one for each dataset, with the same samples in every phase."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from megatron_lite.config import validate_sequence
from megatron_lite.data import Dataset, IndexedDataset, WindowDataset
from megatron_lite.data.windows import count_windows
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.resolution.course import Course
from megatron_lite.resolution.history import checksum_of, new_name, place_of
from megatron_lite.rng import derive_key


class ValidationSet(NamedTuple):
    """Its first `samples` are scored. `is_original` says that the run has had it from its start."""

    name: str
    dataset: Dataset
    samples: int
    is_original: bool


class _HeldOut(NamedTuple):
    name: str
    source: IndexedDataset
    tokens: range
    is_original: bool


def validation_sets(course: Course, number: int, say: Callable[[str], None]) -> list[ValidationSet]:
    """Those of `course.phases[number]`. Their length, count and seed are the first phase's."""
    job = course.phases[number].job
    if not job.training.multiple_validation_sets or course.form is None:
        return []
    batch, length, seed = course.history.first
    try:
        validate_sequence(job.model, job.model.layout(job.training.world_size), length)
    except ConfigError:
        say(f"This layout cannot split the validation sets' {length:,} tokens, so they are cut anew, and losses jump.")
        length = job.training.seq_length or 0
    form = replace(course.form, seq_length=length)
    is_split = job.data.data_path or job.data.data_args_path
    sets = []
    short = []
    for name, source, tokens, is_original in _shares(course, number, say) if is_split else _listed(course, number):
        if windows := count_windows(len(tokens), length):
            dataset = WindowDataset(source, tokens, form, derive_key(seed, "data", "valid", checksum_of(source)))
            sets.append(ValidationSet(name, dataset, min(job.training.eval_iters * batch, windows), is_original))
        else:
            short.append(name)
    if short:
        say(f"{len(short):,} dataset(s), such as {short[0]}, have no validation sample of {length:,} tokens to score.")
    return sets


def _listed(course: Course, number: int) -> list[_HeldOut]:
    names: set[str] = set()
    return [
        _HeldOut(new_name(place_of(source.prefix), names), source, tokens, is_original=True)
        for source, tokens, _ in course.parts[number][1]
    ]


def _shares(course: Course, number: int, say: Callable[[str], None]) -> list[_HeldOut]:
    """Of every dataset so far. One that has left the blend shows what the model forgets."""
    history = course.history
    first_sample = history.timeline.samples_after(course.phases[number].iteration).start
    found = []
    gone = []
    for place, member in enumerate(history.order.before(first_sample + 1).members):
        try:
            source = course.files.open(member.prefix)
        except DataError:
            source = None
        if source is None or checksum_of(source) != member.checksum or member.held_out.stop > source.num_tokens:
            gone.append(member.name)
        else:
            found.append(_HeldOut(member.name, source, member.held_out, place in history.order.mixes[0].weights))
    if gone:
        say(f"{len(gone):,} earlier dataset(s), such as {gone[0]}, are gone or changed, and so no longer validated.")
    return found
