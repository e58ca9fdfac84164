"""Checks the globs of `--freeze` and `--param-group` against the whole model, whatever this rank holds of it."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Sequence
from itertools import groupby

from megatron_lite.config import JobConfig
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.errors import ConfigError
from megatron_lite.models.freezing import is_frozen
from megatron_lite.models.inventory import parameter_sizes
from megatron_lite.resolution.new_weights import matching, without_numbers

_NUMBERS = r"\d{1,4}(?:-\d{1,4})?"
_NUMBERS_IN_BRACKETS = re.compile(rf"\[({_NUMBERS}(?:, ?{_NUMBERS})*)\]")
_GLOBS_SUGGESTED = 12


def check_globs(job: JobConfig, head: Sequence[str] | None = None) -> list[str]:
    """Refuse a glob that matches no parameter, and a job that trains none. Returns notices.

    Args:
        head: The names of a custom head's parameters. None where it is not yet known whether there is one.
    """
    settings = job.optimizer
    groups = parse_param_groups(settings.param_group)
    globs = [("--freeze", glob) for glob in settings.freeze] + [("--param-group", group.glob) for group in groups]
    if not globs:
        return []
    names = [*parameter_sizes(job.model), *(head or ())]
    for flag, glob in globs:
        _refuse_long_numbers(flag, glob)
        if not matching(names, [glob]) and not (head is None and glob.startswith("head.")):
            raise ConfigError(f"{flag} {glob[:100]!r} matches no parameter of the model. {_hint(job, glob, names)}")

    trainable = list(parameter_sizes(job.model, trainable_only=True))
    if head:
        trainable = [name for name in trainable if not name.startswith("output_layer.")] + list(head)
    trained = [name for name in trainable if not is_frozen(name, settings.freeze)]
    if not trained and head is not None:
        raise ConfigError("--freeze leaves no parameter to train. Narrow its globs.")
    idle = [group.glob for group in groups if matching(names, [group.glob]) and not matching(trained, [group.glob])]
    return [f"--param-group {glob!r} changes nothing, since all that it matches is frozen." for glob in idle]


def _refuse_long_numbers(flag: str, glob: str) -> None:
    """`[0-15]` looks like sixteen layers, but it is one character: it would match layers 0, 1 and 5, and no more."""
    for found in _NUMBERS_IN_BRACKETS.finditer(glob):
        if found[1].isdigit():  # Such as [013], which is meant as a choice of digits.
            continue
        spans = [[int(end) for end in item.split("-")] for item in found[1].split(",")]
        meant = sorted({number for span in spans for number in range(span[0], span[-1] + 1)})
        if not meant or meant[-1] < 10:
            continue
        globs = [glob[: found.start()] + digits + glob[found.end() :] for digits in _digit_patterns(meant)]
        shown = shlex.join(one[:100] for one in globs[:_GLOBS_SUGGESTED])
        more = " and so on" if len(globs) > _GLOBS_SUGGESTED else ""
        raise ConfigError(
            f"{flag} {glob[:100]!r} would match other numbers than it seems to, since {found[0][:100]} stands for a "
            f"single digit. Write a glob for each ten: {shown}{more}."
        )


def _digit_patterns(numbers: Sequence[int]) -> list[str]:
    """From sorted numbers: 8, 9, 10 and 11 give `[89]` and `1[01]`."""
    patterns = []
    for tens, group in groupby(numbers, key=lambda number: number // 10):
        units = "".join(str(number % 10) for number in group)
        if len(units) > 2 and units in "0123456789":
            units = f"{units[0]}-{units[-1]}"
        patterns.append(f"{tens or ''}[{units}]")
    return patterns


def _hint(job: JobConfig, glob: str, names: Sequence[str]) -> str:
    if job.model.share_embeddings_and_output_weights and matching(["output_layer.weight"], [glob]):
        return "Its head is tied to the embedding, and both are embedding.word_embeddings.weight."
    close = difflib.get_close_matches(glob[:100], without_numbers(names), n=3, cutoff=0)
    return f"A glob must match a whole name, such as {', '.join(close)}."
