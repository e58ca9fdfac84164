"""The rows that a family's table is made of. Import reads each row one way, and export the other."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Protocol

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.classifier import classifier_keys, is_classifier, require_one_label
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.mtp import MTPTable
from megatron_lite.models.mtp import is_mtp_tensor
from megatron_lite.models.reward_head import SCORE_WEIGHT

Values = dict[str, Any]

# Hugging Face models switch the biases of these groups of linear layers on and off separately.
BIAS_GROUPS = {"qkv": ".linear_qkv", "projection": ".linear_proj.", "mlp": ".linear_fc"}


def bias_group(name: str) -> str | None:
    """The group of one of our tensors, or None if it is not a linear layer's bias."""
    return next((group for group, mark in BIAS_GROUPS.items() if mark in name and name.endswith(".bias")), None)


class Setting(Protocol):
    """Some keys of config.json. `write` need not be able to say everything: export reads its result back.

    Export tries every family, so `write` also gets models that have other kinds of layers.
    A row that reads keys which it does not write names them in an attribute, `also_reads`.
    """

    def read(self, file: ConfigFile, ours: Values) -> Values:
        """Settings as `TransformerConfig.architecture` names them, given those that earlier rows set."""

    def write(self, config: TransformerConfig) -> Values:
        """Keys of config.json."""


@dataclass(frozen=True)
class Same:
    """One value under two names. `default` is `transformers`' own; None leaves it to `TransformerConfig`."""

    theirs: str
    ours: str
    kind: type
    default: Any = None
    alias: str | None = None
    nullable: bool = False

    @property
    def also_reads(self) -> tuple[str, ...]:
        return (self.alias,) if self.alias else ()

    def read(self, file: ConfigFile, ours: Values) -> Values:
        key = self.alias if self.alias and self.alias in file.values else self.theirs
        value = file.get(key, self.kind, self.default, nullable=self.nullable)
        if self.kind is int and value == 0:
            file.refuse(key, "It must be at least 1.")
        return {self.ours: value}

    def write(self, config: TransformerConfig) -> Values:
        value = config.architecture().get(self.ours)
        if self.kind is float and value is not None:  # `transformers` refuses 30 for 30.0.
            value = float(value)
        return {self.theirs: self.default if value is None and not self.nullable else value}


@dataclass(frozen=True)
class Only:
    """A key of which we can honour just one value."""

    theirs: str
    value: Any
    advice: str = ""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        if file.values.get(self.theirs) not in (None, self.value):
            file.refuse(self.theirs, self.advice or f"Only a model trained with {json.dumps(self.value)} can be used.")
        return {}

    def write(self, config: TransformerConfig) -> Values:
        return {}


@dataclass(frozen=True)
class Activation:
    theirs: str
    default: str

    def read(self, file: ConfigFile, ours: Values) -> Values:
        name = file.get(self.theirs, str, self.default)
        if name not in _ACTIVATIONS:
            file.refuse(self.theirs, f"The activations are {', '.join(_ACTIVATIONS)}.")
        return {"activation_func": _ACTIVATIONS[name]}

    def write(self, config: TransformerConfig) -> Values:
        names = (name for name, ours in _ACTIVATIONS.items() if ours == config.activation)
        return {self.theirs: next(names, self.default)}


_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu", "relu2": "squared_relu"}
_ACTIVATIONS |= {"quick_gelu": "quick_gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


@dataclass(frozen=True)
class Weight:
    """One tensor under two names, in which `{}` stands for the layer, and a second `{}` for the expert.

    Attributes:
        part: Ours is part i of the n that theirs joins along its outputs. The parts may differ in size.
        transposed: Theirs is `[in, out]`.
        stacked: Theirs holds every expert, along a first dimension.
        groups: Theirs is this many groups, such as heads, and each group joins its share of every part.
        alternating: The parts take turns, one output each.
        unit_dim: Theirs has a second dimension of size 1, as a depthwise convolution has.
    """

    ours: str
    theirs: str
    part: tuple[int, int] = (0, 1)
    transposed: bool = False
    stacked: bool = False
    _: KW_ONLY
    groups: Callable[[TransformerConfig], int] | None = None
    alternating: bool = False
    unit_dim: bool = False


def with_bias(ours: str, theirs: str, part: tuple[int, int] = (0, 1), transposed: bool = False) -> list[Weight]:
    """A module's weight and its bias. A row is unused in a model that lacks its tensor."""
    return [
        Weight(f"{ours}.weight", f"{theirs}.weight", part, transposed),
        Weight(f"{ours}.bias", f"{theirs}.bias", part),
    ]


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type` that, given only text, computes what the model in its `text_config` does.

    Attributes:
        tied: The default of its own `tie_word_embeddings`.
        other_parts: Its modules that text never passes. Import leaves them out, and lists them.
        text_settings: Further checks of the `text_config`.
    """

    model_type: str
    _: KW_ONLY
    tied: bool = False
    other_parts: tuple[str, ...] = ("vision_tower", "multi_modal_projector", "image_newline", "visual")
    text_settings: tuple[Only, ...] = ()


@dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        fixed: Our settings that all its models share, where they are not the defaults. If its norms scale by
            1 + w, say `layernorm_zero_centered_gamma` here. Export then shifts each `*layernorm.weight` of a model
            whose norms do not.
        weights: Of several rows for one tensor, import takes whichever is there, and export the first.
            The last is the name in a loaded model, which is what an adapter refers to.
        biases: For each of `BIAS_GROUPS` that it can have: the key that switches it on, or None if it is always on.
        prefix: What every name but the head's starts with. A model saved without its head lacks it.
        buffers: Matches stored tensors that are no weights, since they follow from the settings.
        forced_tokenizer: The class that `AutoTokenizer` uses for this family, whatever the files ask for.
        preference: Of the families that fit a model equally well, export takes the one with the highest.
        common: Nearly every reader has it, so export takes it before any family that is not.
        biased_by_default: The keys of `biases` are true where they are absent.
        ignored: Keys that its class in `transformers` takes and does not apply. Import drops them, with a notice.
        mtp: Where it keeps multi-token prediction, if it has any.
        aliases: Other values of `model_type` that publishers give the same model. An export has the usual one.
        published_class: An `auto_map` may name this class, for which `transformers` now has its own.
        wrappers: The multimodal models whose text model is of this family, unless their `text_config` names another.
        classifier: Its class for sequence classification, if it has one. That holds a reward model.
    """

    model_type: str
    architecture: str
    fixed: Mapping[str, Any]
    settings: tuple[Setting, ...]
    weights: tuple[Weight, ...]
    biases: Mapping[str, str | None] = field(default_factory=dict)
    prefix: str = "model."
    buffers: str = r"\.rotary_emb\.inv_freq$"
    forced_tokenizer: str | None = None
    preference: int = 0
    _: KW_ONLY
    common: bool = False
    biased_by_default: bool = False
    ignored: tuple[str, ...] = ()
    mtp: MTPTable | None = None
    aliases: tuple[str, ...] = ()
    published_class: str | None = None
    wrappers: tuple[Wrapper, ...] = ()
    classifier: str | None = None

    def read(self, file: ConfigFile) -> TransformerConfig:
        self._refuse_own_code(file)
        ours = dict(self.fixed)
        for setting in (*_EVERY_FAMILY, *self.settings):
            ours |= setting.read(file, ours)
        if self.mtp:
            ours["mtp_num_layers"] = file.get(self.mtp.key, int) or None
        if is_classifier(file):
            require_one_label(file)
            ours["reward_head"] = True
        # One switch of ours covers every group. Import fills those that the source lacks with zeros.
        groups = self.bias_groups(file)
        config = TransformerConfig(add_bias_linear=bool(groups - {"qkv"}), add_qkv_bias=groups == {"qkv"})
        config.adopt_architecture(ours)
        return config

    def write(self, config: TransformerConfig, biases: set[str]) -> Values:
        theirs: Values = {"architectures": [self.architecture], "model_type": self.model_type}
        for setting in self.settings:
            theirs |= setting.write(config)
        if config.reward_head and self.classifier:
            theirs |= classifier_keys(self.classifier)
        if self.mtp:
            depths = config.mtp_num_layers or 0
            theirs[self.mtp.key] = depths if depths and self.mtp.fits(config, depths) else 0
        for group, key in self.biases.items():
            if key:
                theirs[key] = theirs.get(key, False) or group in biases
        return theirs

    def keys(self, config: TransformerConfig) -> set[str]:
        """Those of config.json that its rows read."""
        checked = {setting.theirs for setting in (*_EVERY_FAMILY, *self.settings) if isinstance(setting, Only)}
        return {*self.write(config, set()), *checked, "auto_map", *self.other_spellings()}

    def other_spellings(self) -> set[str]:
        """Keys that its rows read but do not write. An export drops them, lest they override what it writes."""
        return {key for setting in self.settings for key in getattr(setting, "also_reads", ())}

    def bias_groups(self, file: ConfigFile) -> set[str]:
        return {
            group for group, key in self.biases.items() if key is None or file.get(key, bool, self.biased_by_default)
        }

    def locations(
        self, name: str, shapes: Mapping[str, tuple[int, ...]], config: TransformerConfig
    ) -> Iterator[Location]:
        """Each place where their files may hold our tensor. `shapes` has every tensor of the model."""
        if self.mtp and is_mtp_tensor(name):
            yield from self.mtp.locations(name, shapes[name], config, lambda own: self.locations(own, shapes, config))
            return
        numbers = _NUMBER.findall(name)
        shape = shapes[name]
        for row in self._rows.get(_NUMBER.sub("{}", name), ()):
            rows_of_part = {row.part[0]: shape[0]}
            for other in self.weights if row.part[1] > 1 else ():
                if other.theirs == row.theirs and (other_name := other.ours.format(*numbers)) in shapes:
                    rows_of_part[other.part[0]] = shapes[other_name][0]
            groups = row.groups(config) if row.groups else 1
            if row.alternating:
                groups = shape[0]
            yield Location(
                name=row.theirs.format(*numbers),
                our_shape=shape,
                first_row=sum(rows for part, rows in rows_of_part.items() if part < row.part[0]) // groups,
                own_rows=shape[0] // groups,
                group_rows=sum(rows_of_part.values()) // groups,
                transposed=row.transposed,
                expert=int(numbers[1]) if row.stacked else None,
                experts=config.num_moe_experts or 0,
                unit_dim=row.unit_dim,
            )

    def has_place_for(self, name: str) -> bool:
        if is_mtp_tensor(name):  # Its layer has the rows of the model's last.
            return self.mtp is not None
        return _NUMBER.sub("{}", name) in self._rows

    def _refuse_own_code(self, file: ConfigFile) -> None:
        classes = file.values.get("auto_map")
        if classes is None or classes == {}:
            return
        # The class may be in another repository, as in "owner/name--module.Class".
        named = str(classes.get("AutoModelForCausalLM")).rpartition("--")[2] if isinstance(classes, dict) else ""
        if named != self.published_class:
            file.refuse("auto_map", "The model's own code is never run. If it is the standard model, remove this key.")

    @cached_property
    def _rows(self) -> dict[str, list[Weight]]:
        rows = (*self.weights, Weight(SCORE_WEIGHT, "score.weight"))
        return {row.ours: [other for other in rows if other.ours == row.ours] for row in rows}


_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_EVERY_FAMILY = (
    Only("quantization_config", {}, "Import the model that this one was quantized from."),
    Only("is_causal", True),
    Only("add_cross_attention", False),
    Only("pruned_heads", {}),
    Only("attention_chunk_size", None),
)
