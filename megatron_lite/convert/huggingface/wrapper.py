"""The text model inside a multimodal one: its keys of config.json, and its tensors."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Wrapper
from megatron_lite.models.omissions import describe_names

T = TypeVar("T")

_TEXT = "text_config"
_TIED = "tie_word_embeddings"
# Keys of the whole model that hold for its text model too.
_INHERITED = ("quantization_config", "auto_map", "dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
_DESCRIPTIVE = ("model_type", "architectures", "transformers_version")
# The nesting has changed between versions of `transformers`, and a model saved without its head has one level less.
_HEAD = re.compile(r"^(model\.)?language_model\.(?=lm_head\.)")
_BODY = re.compile(r"^(model\.)?language_model\.(model\.)?")


class WrappedText:
    """`file` is a config.json for the text model alone."""

    def __init__(self, outer: ConfigFile, wrapper: Wrapper, default_family: Family) -> None:
        self._outer = outer
        self._wrapper = wrapper
        text = outer.inside(_TEXT)
        if not text.values:
            outer.refuse(_TEXT, "It must describe the text model. Save the model again with transformers.")
        for row in wrapper.text_settings:
            row.read(text, {})
        values = {"model_type": default_family.model_type, **text.values}
        values |= {key: outer.values[key] for key in _INHERITED if outer.values.get(key) is not None}
        # The head belongs to the wrapper.
        values[_TIED] = outer.get(_TIED, bool, wrapper.tied) or text.get(_TIED, bool, False)
        self.file = ConfigFile(values, f"The {_TEXT} in t{outer.name[1:]}")

    def text_tensors(self, found: Mapping[str, T], prefix: str) -> dict[str, T]:
        """Under the names that the text model alone would have. A notice lists what is left out."""
        kept: dict[str, T] = {}
        left_out: Counter[str] = Counter()
        for name, tensor in found.items():
            part = name.removeprefix("model.").partition(".")[0]
            if part in self._wrapper.other_parts:
                left_out[part] += 1
                continue
            inner = _BODY.sub(prefix, _HEAD.sub("", name))
            # A tensor that is there under two nestings keeps one of them, and so is refused as unknown.
            kept[inner if inner == name or inner not in found.keys() | kept.keys() else name] = tensor
        parts = ", ".join(f"{part} ({count:,})" for part, count in sorted(left_out.items()))
        keys = sorted(self._outer.values.keys() - {_TEXT, _TIED, *_INHERITED, *_DESCRIPTIVE})
        warnings.warn(
            f"Only the text model of this {self._wrapper.model_type} model is used, and an export will be a "
            f"{self.file.values['model_type']} model. Tensors left out: {parts or 'none'}. "
            f"Settings left out: {describe_names(keys) or 'none'}.",
            stacklevel=2,
        )
        return kept


def find_wrapped_text(file: ConfigFile, families: Mapping[str, Family]) -> WrappedText | None:
    """None unless `file` describes one of the families' wrappers."""
    for family in families.values():
        for wrapper in family.wrappers:
            if wrapper.model_type == file.get("model_type", str):
                return WrappedText(file, wrapper, family)
    return None
