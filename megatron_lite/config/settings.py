"""The table of settings that flags, YAML files and the reference page share."""

from __future__ import annotations

import difflib
import os
import types
import typing
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields, replace
from functools import cache, lru_cache
from typing import Any

from megatron_lite.architecture.option import Option, flag_of, option
from megatron_lite.architecture.plugins import PLUGIN_HELP
from megatron_lite.architecture.registry import Kind, all_kinds
from megatron_lite.config.job import JobConfig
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


# Megatron-LM's flags that change no result here. Each maps to whether it takes a value.
WITHOUT_EFFECT = {
    **dict.fromkeys(
        [
            "accumulate-allreduce-grads-in-fp32",
            "apply-query-key-layer-scaling",
            "attention-softmax-in-fp32",
            "bias-dropout-fusion",
            "bias-gelu-fusion",
            "bias-swiglu-fusion",
            "calculate-per-token-loss",
            "create-attention-mask-in-dataloader",
            "cross-entropy-loss-fusion",
            "exit-signal-handler",
            "fp8-param-gather",
            "gradient-accumulation-fusion",
            "load-rng",
            "log-memory-to-tensorboard",
            "log-num-zeros-in-grad",
            "log-timers-to-tensorboard",
            "log-validation-ppl-to-tensorboard",
            "log-world-size-to-tensorboard",
            "manual-gc",
            "masked-softmax-fusion",
            "mmap-bin-files",
            "moe-grouped-gemm",
            "moe-permute-fusion",
            "moe-shared-expert-overlap",
            "overlap-cpu-optimizer-d2h-h2d",
            "override-opt-param-scheduler",
            "persist-layer-norm",
            "rope-fusion",
            "save-rng",
            "use-flash-attn",
            "use-mcore-models",
            "use-precision-aware-optimizer",
        ],
        False,
    ),
    **dict.fromkeys(
        [
            "ckpt-format",
            "cross-entropy-fusion-impl",
            "dataloader-type",
            "empty-unused-memory-level",
            "fp8-amax-compute-algo",
            "fp8-amax-history-len",
            "fp8-margin",
            "local-rank",
            "manual-gc-interval",
            "moe-token-dispatcher-type",
            "num-workers",
            "tensorboard-queue-size",
            "tiktoken-pattern",
            "timing-log-level",
        ],
        True,
    ),
}

# Megatron-LM's flags that ask for something we do not do, with the way out.
UNSUPPORTED = {
    "hierarchical-context-parallel-sizes": "CP has one level here. Remove it, and use --cp-comm-type a2a or p2p",
    "moe-expert-capacity-factor": "experts never drop tokens here. Remove it",
    "moe-pad-expert-input-to-capacity": "experts never drop or pad tokens here. Remove it",
    "mup-embedding-mult": "it is --embedding-multiplier here",
    "mup-output-mult": "the logits are divided by the ratio of widths. For a further factor, use --logit-multiplier",
    "mup-attn-scale-power": "give the scale of attention's scores itself, as --softmax-scale",
    "muon-no-split-qkv": "Muon takes each logical matrix alone, and queries, keys and values are three. Remove it",
    **dict.fromkeys(
        ("qk-clip", "qk-clip-alpha", "qk-clip-threshold"),
        "it needs each head's largest attention logit, which the fused attention kernels do not return. Bound the "
        "logits with --qk-layernorm instead",
    ),
    **dict.fromkeys(
        ("fine-grained-activation-offloading", "offload-modules", "min-offloaded-tensor-size"),
        "activations are offloaded by whole layers here. Use --cpu-offloading-num-layers",
    ),
    **dict.fromkeys(
        ("use-torch-optimizer-for-cpu-offload", "no-pin-cpu-grads", "no-pin-cpu-params"),
        "--optimizer-cpu-offload updates on the device here, from pinned memory. Remove it",
    ),
    "use-checkpoint-opt-param-scheduler": "on resume, the command line's schedule applies. Repeat its flags",
}

# Megatron-LM's flags that take a list there, and one value here.
ONE_VALUE_ONLY = dict.fromkeys(
    ("moe-router-load-balancing-type", "moe-aux-loss-coeff"),
    "a run has one balancing loss here. Keep one type and its coefficient",
)

# Values of Megatron-LM's flags that ask for something we do not do, with the way out.
UNSUPPORTED_VALUES = {
    ("cp-comm-type", "a2a+p2p"): "a2a+p2p is not supported: CP has one level here. Use a2a within a node, or else p2p",
}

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
            matches = [choice for choice in self.details.choices if choice.lower() == word.lower()]
            if self.details.choices and not matches:
                raise ValueError(f"the supported values are {', '.join(self.details.choices)}")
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
    """Refuse a kind whose settings cannot be flags."""
    taken = {*_spellings_of(_job_settings()), *WITHOUT_EFFECT, *UNSUPPORTED, "help"}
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
    if name in UNSUPPORTED:
        return f"{prefix}{name} is not supported: {UNSUPPORTED[name]}."
    close = difflib.get_close_matches(name[:100], [*spellings(), *WITHOUT_EFFECT], n=1, cutoff=0.7)
    hint = f"Did you mean {prefix}{close[0]}?" if close else "Remove it; --help lists the settings."
    return f"{prefix}{name[:100]} is unknown or not supported. {hint}"
