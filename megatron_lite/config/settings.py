"""The table of settings that flags, YAML files and the reference page share."""

from __future__ import annotations

import os
import types
import typing
from collections.abc import Sequence
from dataclasses import KW_ONLY, Field, dataclass, fields, replace
from functools import cache, lru_cache
from typing import Any

from megatron_lite.architecture.option import Option, flag_of, option
from megatron_lite.architecture.plugins import PLUGIN_HELP
from megatron_lite.architecture.registry import Kind, all_kinds
from megatron_lite.config.job import JobConfig
from megatron_lite.config.megatron_flags import FOREIGN_FLAGS, OTHER_NAMES, foreign_flag
from megatron_lite.config.misspelling import likely_meant
from megatron_lite.config.pipeline_layout import PipelineLayout, parse_pipeline_layout
from megatron_lite.errors import ConfigError


@dataclass
class Shorthands:
    """Flags that stand for other settings."""

    config: str | None = option(None, "A YAML file of settings. Flags override it.")
    preset: str | None = option(None, "A named model, such as gpt2 or llama3-8b. The file and flags override it.")
    plugin: tuple[str, ...] = option((), PLUGIN_HELP)
    swiglu: bool = option(False, "A gated MLP with SiLU.")
    squared_relu: bool = option(False, "The squared ReLU activation.")
    openai_gelu: bool = option(False, "GELU in GPT-2's tanh form.")
    quick_geglu: bool = option(False, "A gated MLP with x sigmoid(1.702 x), as in gpt-oss.")
    group_query_attention: bool = option(False, "Use --num-query-groups key-value heads (default 1).")
    use_rotary_position_embeddings: bool = option(False, "The same as --position-embedding-type rope.")
    use_rope_scaling: bool = option(False, "The same as --rope-scaling-type llama3.")
    position_embedding: bool = option(True, "--no-position-embedding turns the learned position table off.")
    recompute_activations: bool = option(False, "The same as --recompute-granularity selective.")
    _: KW_ONLY
    pipeline_model_parallel_layout: PipelineLayout | None = option(  # noqa: RUF009
        None, "--pipeline-split in Megatron-LM's notation, such as 'Et*3|(tt|)*6mL'.", parse=parse_pipeline_layout
    )
    rotary_seq_len_interpolation_factor: float | None = option(
        None, "The same as --rope-scaling-type linear --rope-scaling-factor X."
    )
    yarn_original_max_position_embeddings: int | None = option(
        None,
        "The length before stretching (default 4096) for --position-embedding-type yarn, which is RoPE with YaRN by "
        "--rotary-scaling-factor, --mscale and --mscale-all-dim.",
    )
    moe_layer_recompute: bool = option(False, "Add moe to what selective recompute covers, and turn that on.")
    null_tokenizer_eod_id: int | None = option(
        None, "Give --vocab-size minus 1, and NullTokenizer has --vocab-size ids in all, the last of which is the eod."
    )


# Megatron-LM's flags that change no result here. Each maps to whether it takes a value.
WITHOUT_EFFECT = {name: row.nargs != 0 for name, row in FOREIGN_FLAGS.items() if not row.missing}

# Megatron-LM's flags that ask for something we do not do, with the way out.
UNSUPPORTED = {name: row.why for name, row in FOREIGN_FLAGS.items() if row.missing}

# Megatron-LM's flags that take a list there, and one value here.
ONE_VALUE_ONLY = dict.fromkeys(
    ("moe-router-load-balancing-type", "moe-aux-loss-coeff"),
    "a run has one balancing loss here. Keep one type and its coefficient",
)

# Values of Megatron-LM's flags that ask for something we do not do, with the way out.
UNSUPPORTED_VALUES = {
    ("cp-comm-type", "a2a+p2p"): "a2a+p2p is not supported: CP has one level here. Use a2a within a node, or else p2p",
    ("moe-router-load-balancing-type", "sinkhorn"): "sinkhorn routing is not supported. Use seq_aux_loss or aux_loss",
    ("tokenizer-type", "tiktokenizer"): "it is not supported. Give a Hugging Face --tokenizer-model, or --vocab-size",
    ("optimizer", "dist_muon"): "it is --optimizer muon --use-distributed-optimizer here",
}

# Values that only the command line has. `settle_shorthands` replaces them.
_SHORTHAND_VALUES = {"position_embedding_type": ("yarn",)}

KINDS_SECTION = "kinds of layer"

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Setting:
    """One field of one section of a `JobConfig`, of `Shorthands`, or in `KINDS_SECTION` of a kind's spec."""

    section: str
    name: str
    details: Option
    default: Any
    item_type: type
    many: bool

    @property
    def flag(self) -> str:
        return flag_of(self.name, self.details)

    @property
    def is_switch(self) -> bool:
        return self.item_type is bool

    def read(self, words: Sequence[str]) -> Any:
        """The value that these words spell. Raises a ValueError that says what was expected."""
        if self.details.parse:
            return self.details.parse(",".join(words))
        if self.many:
            return tuple(map(self._read_item, words))
        if len(words) > 1 and (reason := ONE_VALUE_ONLY.get(self.flag.removeprefix("--"))):
            raise ValueError(reason)
        if len(words) != 1:
            raise ValueError("expected one value")
        return self._read_item(words[0])

    def _read_item(self, word: str) -> Any:
        if self.item_type is bool:
            if word.lower() not in _TRUTH:
                raise ValueError("expected true or false")
            return _TRUTH[word.lower()]
        if self.item_type is str:
            if reason := UNSUPPORTED_VALUES.get((self.flag.removeprefix("--"), word.lower())):
                raise ValueError(reason)
            choices = (*self.details.choices, *_SHORTHAND_VALUES.get(self.name, ()))
            matches = [choice for choice in choices if choice.lower() == word.lower()]
            if choices and not matches:
                raise ValueError(f"the supported values are {', '.join(choices)}")
            return matches[0] if matches else os.path.expanduser(word)
        try:
            number = float(word)
            if self.item_type is float:
                return number
            if number.is_integer():  # So that 1e6 samples can be written that way.
                return int(word) if word.lstrip("+-").isdecimal() else int(number)
        except ValueError:
            pass
        raise ValueError("expected a whole number" if self.item_type is int else "expected a number")


def all_settings() -> tuple[Setting, ...]:
    return _job_settings() + _kind_settings(all_kinds())


def spellings() -> dict[str, tuple[Setting, bool]]:
    """Every name of a setting, without leading dashes, and whether that name negates it."""
    return _all_spellings(all_kinds())


def check_new_settings(kind: Kind) -> None:
    """Refuse a kind whose settings cannot be flags. It may take over one of Megatron-LM's that is no setting here."""
    taken = {*_spellings_of(_job_settings()), "help"}
    for name, (setting, _) in _spellings_of(_kind_settings((kind,))).items():
        where = f"{kind.spec.__name__}.{setting.name}"
        if name in taken or hasattr(JobConfig().model, setting.name):
            raise ConfigError(
                f"{where} would be the flag --{name}, which is taken. Rename it. To read the model's own setting of "
                "that name, declare the field without option(...)."
            )
        if setting.item_type not in (bool, int, float, str) and not setting.details.parse:
            raise ConfigError(f"{where} cannot be a flag. Make it a bool, int, float or str, or a tuple of one.")


@cache
def _job_settings() -> tuple[Setting, ...]:
    found = []
    for section, config in {"shorthands": Shorthands(), **JobConfig().sections()}.items():
        hints = typing.get_type_hints(type(config))
        entries = [entry for entry in fields(typing.cast(Any, config)) if "option" in entry.metadata]
        found += [_setting(section, entry, hints[entry.name]) for entry in entries]
    return tuple(found)


@lru_cache(maxsize=4)
def _kind_settings(kinds: tuple[Kind, ...]) -> tuple[Setting, ...]:
    found = {}
    for kind in kinds:
        for name, entry in kind.settings.items():
            setting = _setting(KINDS_SECTION, entry, typing.get_type_hints(kind.spec)[name])
            found[name] = replace(setting, details=replace(setting.details, kind="architecture"))
    return tuple(found.values())


def _setting(section: str, entry: Field[Any], hint: Any) -> Setting:
    details = entry.metadata["option"]
    if isinstance(hint, types.UnionType) or typing.get_origin(hint) is typing.Union:
        hint = typing.get_args(hint)[0]
    many = typing.get_origin(hint) is tuple and not details.parse
    item_type = typing.get_args(hint)[0] if many else hint
    return Setting(section, entry.name, details, entry.default, item_type, many)


@lru_cache(maxsize=4)
def _all_spellings(kinds: tuple[Kind, ...]) -> dict[str, tuple[Setting, bool]]:
    return _spellings_of(_job_settings() + _kind_settings(kinds))


def _spellings_of(settings: Sequence[Setting]) -> dict[str, tuple[Setting, bool]]:
    table = {}
    for setting in settings:
        for name, negated in (
            (setting.name.replace("_", "-"), False),
            (setting.flag.removeprefix("--"), setting.details.inverted),
        ):
            table[name] = (setting, negated)
            if setting.is_switch:
                table[f"no-{name}"] = (setting, not negated)
    return table


def explain_unknown(name: str, prefix: str = "--") -> str:
    """Why `name` is refused, and what to write instead."""
    if row := foreign_flag(name):
        if not row.missing:
            return f"{prefix}{name} has no effect here."
        neutral = f" Only {prefix}{name} {row.neutral} is accepted." if row.neutral else ""
        return f"{prefix}{name} is not supported: {row.why}.{neutral}"
    meant = likely_meant(name, [*spellings(), *OTHER_NAMES, *WITHOUT_EFFECT])
    hint = f"Did you mean {prefix}{meant}?" if meant else "Remove it; --help lists the settings."
    return f"{prefix}{name[:100]} is unknown or not supported. {hint}"
