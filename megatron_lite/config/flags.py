"""Turns a command line into a `JobConfig`. Precedence: defaults, preset, YAML file, flags."""

from __future__ import annotations

import argparse
import contextlib
import copy
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.plugins import take_plugins
from megatron_lite.config.counts import parse_count
from megatron_lite.config.job import JobConfig, Phase
from megatron_lite.config.megatron_flags import OTHER_NAMES, foreign_flag, is_on
from megatron_lite.config.phases import check_phases
from megatron_lite.config.python_values import describe_stray_attributes, settle_values
from megatron_lite.config.settings import (
    KINDS_SECTION,
    ONE_VALUE_ONLY,
    Setting,
    all_settings,
    explain_unknown,
    spellings,
)
from megatron_lite.config.shorthands import settle_rope, settle_shorthands
from megatron_lite.config.yaml_file import Entry, read_entries
from megatron_lite.errors import ConfigError
from megatron_lite.paths import local_path

_PRESETS = Path(__file__).parent / "presets"

# What each shorthand sets when it is on, and when it is off.
_EXPANSIONS: dict[str, dict[str, tuple[Any, Any]]] = {
    "swiglu": {"activation_func": ("silu", "gelu"), "gated_linear_unit": (True, False)},
    "quick_geglu": {"activation_func": ("quick_gelu", "gelu"), "gated_linear_unit": (True, False)},
    "squared_relu": {"activation_func": ("squared_relu", "gelu")},
    "openai_gelu": {"activation_func": ("gelu_tanh", "gelu")},
    "use_rotary_position_embeddings": {"position_embedding_type": ("rope", "learned_absolute")},
    "use_rope_scaling": {"rope_scaling_type": ("llama3", "none")},
    "recompute_activations": {"recompute_granularity": ("selective", None)},
}

# Beside the lists. Megatron-LM's GPT-3 example lets the shell split its schedule of batches.
_TAKE_SEVERAL_WORDS = {*ONE_VALUE_ONLY, "step-batch-size-schedule"}

_PHASE_STARTS = ("after-iteration", "after-tokens")

_RIVALS = (
    ("train_iters", "train_samples", "train_epochs"),
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
    ("lr_decay_iters", "lr_decay_samples"),
    ("fp16", "bf16"),
    ("global_batch_size", "step_batch_size_schedule"),
    ("data_path", "data_args_path"),
    ("pipeline_split", "pipeline_model_parallel_layout"),
)


@dataclass
class ParsedJob:
    """`given` names the fields that the user set, as opposed to those left at their defaults.

    `from_preset` are those of them that only a preset sets.
    """

    job: JobConfig
    given: frozenset[str] = frozenset()
    notices: list[str] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    from_preset: frozenset[str] = field(default=frozenset(), kw_only=True)

    @classmethod
    def of(cls, job: JobConfig) -> ParsedJob:
        """For a job made in Python: what differs from its default counts as given."""
        sections = job.sections()
        for section, config in sections.items():
            settle_values(config, section)
        settings = [setting for setting in all_settings() if setting.section in sections]
        given = frozenset(s.name for s in settings if vars(sections[s.section])[s.name] != s.default)
        return cls(job, given | frozenset(job.model.kind_settings), describe_stray_attributes(job))


JobLike = JobConfig | TransformerConfig | ParsedJob | Sequence[str]


def as_parsed(config: JobLike) -> ParsedJob:
    """A job of our own, to change freely, from a config or from flags."""
    if isinstance(config, TransformerConfig):
        config = JobConfig(model=config)
    if isinstance(config, JobConfig):
        config = ParsedJob.of(config)
    if isinstance(config, ParsedJob):
        return copy.deepcopy(config)
    if isinstance(config, str):
        try:
            config = shlex.split(config)
        except ValueError as error:
            raise ConfigError(f"The flags cannot be split into words: {error}. Correct them, or give a list.") from None
    if config is None:  # As argparse takes it: the script's own command line.
        config = sys.argv[1:]
    if isinstance(config, Mapping) or not isinstance(config, Iterable):
        raise ConfigError(
            f"The config is a {type(config).__name__}. Give a JobConfig, a TransformerConfig, or flags, such as "
            '["--config", "job.yaml"].'
        )
    return parse_job([str(word) for word in config])


class Parser(argparse.ArgumentParser):
    """Raises a ConfigError where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


@dataclass
class _Remarks:
    """What the reading of all sources has to say, so that the user hears it at once."""

    ignored: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def raise_refusals(self) -> None:
        refusals = list(dict.fromkeys(self.refusals))
        if len(refusals) > 1:
            raise ConfigError("\n  ".join([f"{len(refusals)} settings are refused:", *refusals]))
        if refusals:
            raise ConfigError(refusals[0])


class _Record(argparse.Action):
    """Keeps every flag in order, as the words that a YAML entry would have."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = values if isinstance(values, list) else [values]
        if self.nargs == 0:
            words = ["true"]
        namespace.entries.append(Entry(str(option_string).removeprefix("--"), words, ""))


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def describe(setting: Setting) -> str:
    """The help text, with the default where the text does not give it."""
    default = setting.default != setting.details.inverted if setting.is_switch else setting.default
    required = setting.details.kind == "architecture" and default == 0
    if setting.default is None or default is False or default == () or required:
        return setting.details.help
    if default is True:
        default = "on"
    elif isinstance(default, float):
        default = f"{default:g}"
    elif isinstance(default, tuple):
        default = " ".join(map(str, default))
    return f"{setting.details.help} Default: {default}."


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FLAGS"
    parser.set_defaults(entries=[])
    groups = {
        section: parser.add_argument_group(section) for section in dict.fromkeys(s.section for s in all_settings())
    }
    for name, (setting, _) in spellings().items():
        listed = f"--{name}" == setting.flag
        choices = setting.details.choices
        nargs = "+" if setting.many or name in _TAKE_SEVERAL_WORDS else None
        groups[setting.section].add_argument(
            f"--{name}",
            action=_Record,
            nargs=0 if setting.is_switch else nargs,
            metavar="|".join(choices) or {int: "N", float: "X"}.get(setting.item_type, "VALUE"),
            help=describe(setting).replace("%", "%%") if listed else argparse.SUPPRESS,
            default=argparse.SUPPRESS,
        )


def _add_megatron_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Only those in `argv`, since adding all of the table's 800 would take longer than the rest of parsing."""
    for name in {_flag_name(word) for word in argv if word.startswith("--")}:
        nargs: Any
        if name in OTHER_NAMES:
            target, *implied = OTHER_NAMES[name]
            nargs = 0 if implied or spellings()[target][0].is_switch else None
        elif row := foreign_flag(name):
            nargs = row.nargs
        else:
            continue
        with contextlib.suppress(argparse.ArgumentError):  # A setting has that name, or the caller's own flag.
            parser.add_argument(
                f"--{name}", action=_Record, nargs=nargs, help=argparse.SUPPRESS, default=argparse.SUPPRESS
            )


def _flag_name(word: str) -> str:
    return word.removeprefix("--").partition("=")[0]


def parse_job(argv: Sequence[str], parser: Parser | None = None) -> ParsedJob:
    """Read flags, with any preset and settings file that they name.

        job = parse_job(["--preset", "gpt2", "--lr", "3e-4"]).job

    Args:
        argv: The words of a command line, without the program's name.
        parser: May have flags of its own. Their values are in the result's `extras`.
    """
    parser = parser or Parser(prog="megatron-lite train")
    argv = take_plugins(argv)
    _add_job_flags(parser)
    _add_megatron_flags(parser, argv)
    arguments, unknown = parser.parse_known_args(argv)
    remarks = _Remarks()
    # Any later word may be the value of an unknown flag.
    if unknown and not unknown[0].startswith("--"):
        remarks.refusals.append(
            f"{unknown[0]!r} belongs to no flag. A switch takes no value: turn it off with --no-NAME."
        )
    remarks.refusals += [explain_unknown(_flag_name(word)) for word in unknown if word.startswith("--")]
    parsed = _merge_sources(vars(arguments).pop("entries"), remarks)
    parsed.extras = vars(arguments)
    return parsed


def _merge_sources(flags: Sequence[Entry], remarks: _Remarks) -> ParsedJob:
    values = _read(flags, remarks)
    if values.get("config"):
        in_file = _read_file(local_path(values["config"], "--config").expanduser(), remarks)
        if in_file.get("config"):
            raise ConfigError(f"{values['config']} names another settings file. Merge the two into one.")
        values = _overlay(in_file, values)
    own = frozenset(values)
    if values.get("preset") in preset_names():
        values = _overlay(_read(read_entries(_PRESETS / f"{values['preset']}.yaml"), remarks), values)
    elif values.get("preset"):
        remarks.refusals.append(f"There is no --preset {values['preset']}. Choose from {', '.join(preset_names())}.")
    from_preset = values.keys() - own
    remarks.refusals += _contradictions(values, remarks.ignored)
    remarks.raise_refusals()
    notices = remarks.notices
    if ignored := " ".join(dict.fromkeys(remarks.ignored)):
        notices.insert(0, f"These flags are accepted but have no effect here: {ignored}.")
    before = dict(values)
    parsed = _build(values, notices)
    # What a shorthand has changed is no longer the preset's.
    parsed.from_preset = frozenset(name for name in from_preset & parsed.given if values[name] == before[name])
    parsed.job.training.phases = values.get("phases", ())
    check_phases(parsed.job)
    return parsed


def _contradictions(values: Mapping[str, Any], ignored: Sequence[str]) -> Iterator[str]:
    """Of flags that have no effect alone, but would have one beside a setting."""
    if "--use-legacy-models" in ignored and values.get("num_moe_experts"):
        yield "--use-legacy-models is not supported with experts, which it routes in another way. Remove it."
    overrides = any(name.startswith("--override-opt") for name in ignored)
    if overrides and values.get("use_checkpoint_opt_param_scheduler"):
        yield "--override-opt-param-scheduler and --use-checkpoint-opt-param-scheduler contradict each other. Keep one."


def _read_file(path: Path, remarks: _Remarks) -> dict[str, Any]:
    entries = []
    phases: dict[str, list[Entry]] = {}
    for entry in read_entries(path):
        if found := re.fullmatch(r"phases\.(\d+)\.(.*)", entry.name):
            phases.setdefault(found[1], []).append(entry._replace(name=found[2]))
        elif entry.name in _PHASE_STARTS:
            remarks.refusals.append(
                f"{entry.where}: {entry.name} starts a phase. List it under 'phases:', after a '-'."
            )
        else:
            entries.append(entry)
    return _read(entries, remarks) | {"phases": tuple(_read_phase(phase, remarks) for phase in phases.values())}


def _read_phase(entries: Sequence[Entry], remarks: _Remarks) -> Phase:
    starts = {}
    settings = []
    for entry in entries:
        if entry.name not in _PHASE_STARTS:
            settings.append(entry)
            continue
        try:
            starts[entry.name.replace("-", "_")] = parse_count(" ".join(entry.words or []))
        except ValueError as error:
            raise ConfigError(f"{entry.where}: {entry.name}: {error}.") from None
    if len(starts) != 1:
        raise ConfigError(f"{entries[0].where}: a phase needs one start: 'after-iteration: N' or 'after-tokens: N'.")
    values = _read(settings, remarks)
    values.pop("use_rope_scaling", None)  # It has set what it stands for.
    settle_rope(values, remarks.notices)
    return Phase(settings=values, **starts)


def _read(entries: Sequence[Entry], remarks: _Remarks) -> dict[str, Any]:
    """Field values by name. Of repeated entries the last wins."""
    values: dict[str, Any] = {}
    refused: dict[str, str] = {}  # By name, since a later value may be neutral.
    for entry in entries:
        name, words, where = _under_our_name(entry)
        origin, dashes = (f"{where}: ", "") if where else ("", "--")
        refused.pop(name, None)
        if name in spellings():
            try:
                _read_setting(name, words, dashes, values)
            except ValueError as error:
                remarks.refusals.append(f"{origin}{error}")
        elif (row := foreign_flag(name)) and not row.is_refused(words):
            remarks.ignored.append(f"--{name}")
        else:
            refused[name] = origin + explain_unknown(name, dashes)
    remarks.refusals += refused.values()
    return values


def _under_our_name(entry: Entry) -> Entry:
    if entry.name in spellings() or entry.name not in OTHER_NAMES:
        return entry
    name, *implied = OTHER_NAMES[entry.name]
    if not implied:
        return entry._replace(name=name)
    return entry._replace(name=name, words=implied if is_on(entry.words) else None)


def _read_setting(name: str, words: Sequence[str] | None, dashes: str, values: dict[str, Any]) -> None:
    """Add it to `values`, or raise a ValueError with the whole refusal."""
    if name == "plugin":
        raise ValueError("A settings file never loads code. Give --plugin on the command line.")
    setting, negated = spellings()[name]
    if words is None and setting.is_switch:
        raise ValueError(f"{name} is a switch. Write '{name}: true' or '{name}: false'.")
    try:
        value = setting.default if words is None else setting.read(words)
    except ValueError as error:
        raise ValueError(f"{dashes}{name} cannot be {' '.join(words or [])[:200]!r}: {error}.") from None
    if setting.details.repeatable:
        value = values.get(setting.name, ()) + value
    values[setting.name] = value != negated if setting.is_switch else value
    for target, (on, off) in _EXPANSIONS.get(setting.name, {}).items():
        if values[setting.name] or values.get(target, on) == on:
            values[target] = on if values[setting.name] else off


def _overlay(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """`upper` wins, also over a setting in `lower` that says the same thing in another way."""
    for rivals in _RIVALS:
        if any(upper.get(name) for name in rivals):
            lower = {name: value for name, value in lower.items() if name not in rivals}
    return lower | upper


def _build(values: dict[str, Any], notices: list[str]) -> ParsedJob:
    settle_shorthands(values, notices)
    job = JobConfig()
    sections = job.sections()
    for setting in all_settings():
        if setting.name in values and setting.section in sections:
            setattr(sections[setting.section], setting.name, values[setting.name])
        elif setting.name in values and setting.section == KINDS_SECTION:
            job.model.set_setting(setting.name, values[setting.name])
    if values.get("swiglu") and not values.get("ffn_hidden_size"):
        job.model.ffn_hidden_size = max(8 * job.model.hidden_size // 3 // 64, 1) * 64
    return ParsedJob(job, frozenset(values), notices)
