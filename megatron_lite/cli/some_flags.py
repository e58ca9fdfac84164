"""Lets a command take some of the training flags, spelled and read as in training, and refuse the rest."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any

from megatron_lite.architecture.option import check_ranges
from megatron_lite.config import JobConfig, parse_job
from megatron_lite.config.flags import Parser, describe
from megatron_lite.config.megatron_flags import foreign_flag
from megatron_lite.config.settings import Setting, spellings
from megatron_lite.errors import ConfigError

CHECKPOINT_HELP = "A --save folder (its newest checkpoint), or one iter_* folder inside it. It may be a URL."


class _Keep(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.job_flags += [option_string, *(values if isinstance(values, list) else [values])]


def parse_some_flags(
    parser: Parser, argv: Sequence[str], wanted: Callable[[Setting], bool], refusal: str
) -> tuple[argparse.Namespace, JobConfig]:
    """The parser's own arguments, and a job with the `wanted` settings. `refusal` follows any other's name."""
    parser.set_defaults(job_flags=[])
    group = parser.add_argument_group("as in training")
    for name, (setting, _) in spellings().items():
        if wanted(setting):
            group.add_argument(
                f"--{name}",
                action=_Keep,
                nargs=0 if setting.is_switch else "+" if setting.many else None,
                metavar="|".join(setting.details.choices) or {int: "N", float: "X"}.get(setting.item_type, "VALUE"),
                help=describe(setting).replace("%", "%%") if f"--{name}" == setting.flag else argparse.SUPPRESS,
                default=argparse.SUPPRESS,
            )
    arguments, unknown = parser.parse_known_args(argv)
    if flags := [word.removeprefix("--").partition("=")[0] for word in unknown if word.startswith("--")]:
        if flags[0] in spellings() or foreign_flag(flags[0]):
            raise ConfigError(f"--{flags[0]} {refusal}")
        close = difflib.get_close_matches(f"--{flags[0]}", re.findall(r"--[a-z0-9-]+", parser.format_help()), n=1)
        hint = f"Did you mean {close[0]}?" if close else f"See {parser.prog} --help."
        raise ConfigError(f"There is no flag --{flags[0]}. {hint}")
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r}")
    job = parse_job(arguments.job_flags).job
    job.model.layout()  # Refuses sizes below 1.
    check_ranges(job.training)
    return arguments, job
