"""The rows that a family's table is made of. Import reads each row one way, and export the other."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.layout import Box

Values = dict[str, Any]

# Hugging Face models switch the biases of these groups of linear layers on and off separately.
BIAS_GROUPS = {"qkv": ".linear_qkv.", "projection": ".linear_proj.", "mlp": ".linear_fc"}


def bias_group(name: str) -> str | None:
    """The group of one of our tensors, or None if it is not a linear layer's bias."""
    return next((group for group, mark in BIAS_GROUPS.items() if mark in name and name.endswith(".bias")), None)


class Setting(Protocol):
    """Some keys of config.json. `write` need not be able to say everything: export reads its result back."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        """Fields of `TransformerConfig`, given those that earlier rows set."""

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

    def read(self, file: ConfigFile, ours: Values) -> Values:
        key = self.alias if self.alias and self.alias in file.values else self.theirs
        value = file.get(key, self.kind, self.default, nullable=self.nullable)
        if self.kind is int and value == 0:
            file.refuse(key, "It must be at least 1.")
        return {self.ours: value}

    def write(self, config: TransformerConfig) -> Values:
        value = getattr(config, self.ours)
        return {self.theirs: self.default if value is None else value}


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
        return {self.theirs: next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation)}


_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu", "relu2": "squared_relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


@dataclass(frozen=True)
class Weight:
    """One tensor under two names, in which `{}` stands for the layer, and a second `{}` for the expert.

    Attributes:
        part: Ours is part i of the n that theirs joins along its outputs.
        transposed: Theirs is `[in, out]`.
        stacked: Theirs holds every expert, along a first dimension.
    """

    ours: str
    theirs: str
    part: tuple[int, int] = (0, 1)
    transposed: bool = False
    stacked: bool = False


def with_bias(ours: str, theirs: str, part: tuple[int, int] = (0, 1), transposed: bool = False) -> list[Weight]:
    """A module's weight and its bias. A row is unused in a model that lacks its tensor."""
    return [
        Weight(f"{ours}.weight", f"{theirs}.weight", part, transposed),
        Weight(f"{ours}.bias", f"{theirs}.bias", part),
    ]


@dataclass(frozen=True)
class Location:
    """Where one of our tensors lies inside their tensor `name`, whose shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    first_row: int
    transposed: bool
    expert: int | None

    def their_box(self, box: Box) -> Box:
        box = box.along(0, box.start[0] + self.first_row, box.stop[0] + self.first_row)
        box = Box(box.start[::-1], box.stop[::-1]) if self.transposed else box
        return box if self.expert is None else box.under(self.expert, self.expert + 1)

    def as_ours(self, region: Tensor) -> Tensor:
        """A view of what `their_box` holds, in the shape of our box."""
        region = region if self.expert is None else region[0]
        return region.t() if self.transposed else region


@dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        fixed: Our settings that all its models share, where they are not the defaults.
        weights: Of several rows for one tensor, import takes whichever is there, and export the first.
            The last is the name in a loaded model, which is what an adapter refers to.
        biases: For each of `BIAS_GROUPS` that it can have: the key that switches it on, or None if it is always on.
        prefix: What every name but the head's starts with. A model saved without its head lacks it.
        buffers: Matches stored tensors that are no weights, since they follow from the settings.
        forced_tokenizer: The class that `AutoTokenizer` uses for this family, whatever the files ask for.
        preference: Of the families that fit a model equally well, export takes the one with the highest.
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

    def read(self, file: ConfigFile) -> TransformerConfig:
        ours = dict(self.fixed)
        for setting in (*_EVERY_FAMILY, *self.settings):
            ours |= setting.read(file, ours)
        # One switch of ours covers every group. Import fills those that the source lacks with zeros.
        groups = self.bias_groups(file)
        return TransformerConfig(**ours, add_bias_linear=bool(groups - {"qkv"}), add_qkv_bias=groups == {"qkv"})

    def write(self, config: TransformerConfig, biases: set[str]) -> Values:
        theirs: Values = {"architectures": [self.architecture], "model_type": self.model_type}
        for setting in self.settings:
            theirs |= setting.write(config)
        for group, key in self.biases.items():
            if key:
                theirs[key] = theirs.get(key, False) or group in biases
        return theirs

    def keys(self, config: TransformerConfig) -> set[str]:
        """Those of config.json that its rows read."""
        keys = set(self.write(config, set()))
        for setting in (*_EVERY_FAMILY, *self.settings):
            if isinstance(setting, Only):
                keys.add(setting.theirs)
            elif isinstance(setting, Same) and setting.alias:
                keys.add(setting.alias)
        return keys

    def bias_groups(self, file: ConfigFile) -> set[str]:
        return {group for group, key in self.biases.items() if key is None or file.get(key, bool, False)}

    def locations(self, name: str, shape: tuple[int, ...], experts: int | None) -> Iterator[Location]:
        """Each place where their files may hold our tensor."""
        numbers = _NUMBER.findall(name)
        for row in self._rows.get(_NUMBER.sub("{}", name), ()):
            index, parts = row.part
            joined = (shape[0] * parts, *shape[1:])[:: -1 if row.transposed else 1]
            whole, expert = ((experts or 0, *joined), int(numbers[1])) if row.stacked else (joined, None)
            yield Location(row.theirs.format(*numbers), whole, index * shape[0], row.transposed, expert)

    @cached_property
    def _rows(self) -> dict[str, list[Weight]]:
        return {row.ours: [other for other in self.weights if other.ours == row.ours] for row in self.weights}


_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_EVERY_FAMILY = (
    Only("quantization_config", {}, "Import the model that this one was quantized from."),
    Only("auto_map", {}, "The model's own code is never run. If it is the standard model, remove this key."),
    Only("is_causal", True),
    Only("add_cross_attention", False),
    Only("pruned_heads", {}),
    Only("attention_chunk_size", None),
)
