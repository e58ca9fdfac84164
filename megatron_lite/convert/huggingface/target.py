"""A checkpoint's model as a Hugging Face model: its family, its config files and its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.engine_weights import reorder_rope, require_finite
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import Family, Values, bias_group
from megatron_lite.convert.huggingface.keys import sort_keys
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.rope import SCALINGS
from megatron_lite.convert.huggingface.tokenizer import tokenizer_class
from megatron_lite.convert.limits import COMMON_SETTINGS
from megatron_lite.convert.readers import Exported, reader_notices
from megatron_lite.convert.special_tokens import reply_terminator
from megatron_lite.convert.stored_model import ORIGIN_KEY, StoredModel
from megatron_lite.errors import ConfigError
from megatron_lite.models import logical_tensors
from megatron_lite.models.omissions import describe_names

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Keys of an imported config that describe its old files, or that would override the ones written here.
_STALE = {"_name_or_path", "transformers_version", "transformers_weights", "layer_types", "auto_map"}
_STALE |= {"original_max_position_embeddings"}
# GPT-2's key for a wider dtype in attention. vLLM and SGLang refuse a model that has it.
_STALE |= {"reorder_and_upcast_attn"}
# What an export expresses in the weights instead of the config.
_IN_WEIGHTS = {"add_bias_linear", "add_qkv_bias", "layernorm_zero_centered_gamma", "rotary_interleaved"}


@dataclass(frozen=True)
class _Fit:
    """How well a family holds a model. `config` is what its keys say when they are read back."""

    family: Family
    keys: Values
    config: TransformerConfig
    biases: set[str]
    homeless: list[str]


class HuggingFaceTarget:
    """Refuses a model that no family can express.

    `dtype` defaults to what the model computes in; an import that was never trained keeps each tensor's.

    Attributes:
        shapes: Of each of our tensors that the family has room for, by name.
        tensors: For each of their tensors, in forward order, our tensors that fill it.
    """

    def __init__(self, model: StoredModel, dtype: str | None = None) -> None:
        self._model, self._brought = model, model.metadata.origin.get(ORIGIN_KEY, {})
        self._dtype = dtype or model.metadata.params_dtype
        self._keep_dtypes = dtype is None and bool(self._brought) and not model.metadata.settings
        self._biases = self._needed_biases()
        self._fit = fit = self._choose_family()
        self.family = fit.family
        self.shapes = {part.name: tuple(part.shape) for part in logical_tensors(fit.config)}
        self.tensors: dict[str, dict[str, Location]] = {}
        for name in self.shapes:
            if bias_group(name) in (None, *fit.biases):
                location = next(fit.family.locations(name, self.shapes, fit.config))
                self.tensors.setdefault(location.name, {})[name] = location

    def config(self) -> Values:
        """config.json, in the spellings of both transformers 4 and 5."""
        dropped = {*_STALE, *self.family.other_spellings(), *self._foreign_keys()}
        kept = {key: value for key, value in self._original().items() if key not in dropped}
        ids = self._with_stop_tokens(self._token_ids())
        return {**kept, **self._fit.keys, **ids, "dtype": self._dtype, "torch_dtype": self._dtype}

    def generation_config(self) -> Values:
        ids = {key: value for key, value in self._token_ids().items() if value is not None}
        original = self._brought.get("generation_config")
        if original is not None:
            ids = {key: ids[key] for key in ids.keys() & {"eos_token_id"}} | original
        return self._with_stop_tokens(ids)

    def exported(self) -> Exported:
        """For the table of readers' limits."""
        return self._exported(self._fit)

    def notices(self) -> list[str]:
        """What a user of the exported folder must be told."""
        notices = reader_notices("hf", self.exported())
        if foreign := self._foreign_keys():
            notices.append(
                f"config.json leaves out the imported {describe_names(foreign)}: this model was run without them, "
                "and another reader might obey them."
            )
        return notices

    def layout(self, theirs: str) -> Tensor:
        """One of their tensors, on the meta device."""
        ours, location = next(iter(self.tensors[theirs].items()))
        stored = self._model.checkpoint.tensors.get(ours) if self._keep_dtypes else None
        return torch.empty(location.shape, dtype=stored.dtype if stored else getattr(torch, self._dtype), device="meta")

    def fill(self, theirs: str, out: Tensor) -> Tensor:
        """Read one of their tensors into `out`, which has its layout."""
        for name, location in self.tensors[theirs].items():
            location.fill(out, partial(self.read, name))
        return out

    def read(self, name: str, out: Tensor) -> None:
        """Read one of our tensors, or an adapter's factor, in their conventions."""
        model = self._model
        if name not in model.stored_shapes:  # A bias that the family must have.
            out.zero_()
            return
        if shift := self.norm_shift(name):
            out.copy_(model.read(name, torch.float64) + shift)
        else:
            model.read_into(name, out)
        if (reordered := self.in_their_order(name, out)) is not out:
            out.copy_(reordered)
        if out.dtype == torch.float16 and model.dtype_of(name) != torch.float16:
            require_finite(name, out)

    def norm_shift(self, name: str) -> int:
        """What to add to a tensor, where only one side's norms scale by 1 + w."""
        if not name.endswith("layernorm.weight"):
            return 0
        return self._model.config.layernorm_zero_centered_gamma - self._fit.config.layernorm_zero_centered_gamma

    def in_their_order(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor's rows, for the channels that the family's RoPE pairs."""
        return reorder_rope(self._model.config, name, tensor, interleaved=self._fit.config.rotary_interleaved)

    def _original(self) -> Values:
        """The imported config.json, if the export is of the same family."""
        original = self._brought.get("config", {})
        return original if original.get("model_type") == self.family.model_type else {}

    def _foreign_keys(self) -> list[str]:
        keys = sort_keys(self._original(), self.family, self._fit.config)
        return sorted({*keys.unknown, *keys.of_other_families} - _STALE)

    def _exported(self, fit: _Fit) -> Exported:
        return Exported(
            self._model.config,
            family=fit.family.model_type,
            biases=frozenset(self._biases),
            replaces_tokenizer=self._replaces_tokenizer(fit.family),
        )

    def _token_ids(self) -> Values:
        """Null where there is none, since an absent key would mean the id of the family's first model."""
        original, tokenizer = self._brought.get("config", {}), self._model.tokenizer
        ids = {key: original.get(key) for key in _TOKEN_IDS}
        if tokenizer and ids["eos_token_id"] is None:
            ids["eos_token_id"] = tokenizer.eod
        if tokenizer and not original:
            # In training, a document follows the end of another.
            ids["bos_token_id"] = tokenizer.eod
        return ids

    def _with_stop_tokens(self, values: Values) -> Values:
        """A chat template's terminator comes with the tokenizer, and the imported files know nothing of it."""
        tokenizer, stated = self._model.tokenizer, values.get("eos_token_id")
        stated = [] if stated is None else stated if isinstance(stated, list) else [stated]
        stops = [token for token in (tokenizer.stop_tokens if tokenizer else ()) if token not in stated] + stated
        if (terminator := reply_terminator(tokenizer)) is not None:
            stops = [terminator, *(token for token in stops if token != terminator)]
        if stops == stated:
            return values
        return values | {"eos_token_id": stops if len(stops) > 1 else stops[0]}

    def _choose_family(self) -> _Fit:
        config = self._model.config
        original = self._brought.get("config", {}).get("model_type")
        best = min(
            _fits(config, self._biases),
            key=lambda fit: (
                _has_experts(fit.config) != _has_experts(config),
                len(fit.homeless),
                fit.family.model_type != original,
                not fit.family.common,
                len(reader_notices("hf", self._exported(fit))) if not fit.homeless else 0,
                len(fit.biases),
                -fit.family.preference,
            ),
        )
        if best.homeless:
            raise ConfigError(
                f"No Hugging Face family can express this model. The closest, {best.family.model_type}, has no "
                f"place for {'; '.join(best.homeless)}. Export it with --format megatron, or train with settings "
                f"that one of {', '.join(all_families())} has."
            )
        return best

    def _replaces_tokenizer(self, family: Family) -> bool:
        forced = family.forced_tokenizer
        return forced is not None and tokenizer_class(self._model.tokenizer) not in (None, forced, f"{forced}Fast")

    def _needed_biases(self) -> set[str]:
        """The groups that the model has, less those that its import made up and that are still zero."""
        model, absent = self._model, self._brought.get("absent_biases", ())
        return {
            group
            for name in model.shapes
            if (group := bias_group(name)) and (group not in absent or model.read(name).any())
        }


def huggingface_config(model: StoredModel, dtype: str | None = None) -> dict[str, Any]:
    """The config.json of this model's `hf` export."""
    return HuggingFaceTarget(model, dtype).config()


def _fits(config: TransformerConfig, biases: set[str]) -> Iterator[_Fit]:
    """Write each family's keys and read them back. Whatever changed on the way has no place in that family."""
    wanted, options = _meaningful(config), options_of(config)
    for family in all_families().values():
        try:
            file = ConfigFile(family.write(config, biases), family.model_type)
            read_back = family.read(file)
        except ConfigError:  # The family's own rules exclude these sizes.
            continue
        got, homeless = _meaningful(read_back), []
        for name, value in wanted.items():
            if got.get(name, value) != value:
                flag = flag_of(name, options[name])
                if isinstance(value, bool):
                    homeless.append(flag if value != options[name].inverted else f"the lack of {flag}")
                else:
                    homeless.append(f"{flag} {value}" if value is not None else f"the lack of {flag}")
        groups = family.bias_groups(file)
        if lost := sorted(biases - groups):
            homeless.append(f"its {' and '.join(lost)} biases (see --disable-bias-linear)")
        yield _Fit(family, dict(file.values), read_back, groups, homeless)


def _has_experts(config: TransformerConfig) -> bool:
    return any(map(config.is_moe_layer, range(config.num_layers)))


def _meaningful(config: TransformerConfig) -> Values:
    """The architecture, less what has no effect on this model, and with one spelling for each value."""
    values = config.architecture()
    pattern = [int(config.is_moe_layer(layer)) for layer in range(config.num_layers)]
    values |= {"moe_layer_freq": pattern, "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor or 1}
    idle = set(_IN_WEIGHTS)
    if not any(pattern):
        values["num_moe_experts"] = None
        idle |= {name for name in COMMON_SETTINGS if name.startswith("moe_")}
    if all(pattern):
        idle.add("ffn_hidden_size")
    if config.max_position_embeddings is None:
        idle.add("max_position_embeddings")
    if config.position_embedding_type != "rope":
        idle |= {"rotary_base", "rotary_percent", "rope_scaling_type"}
    used = SCALINGS[config.rope_scaling_type] if config.position_embedding_type == "rope" else ()
    idle |= {row.ours for rows in SCALINGS.values() for row in rows if row not in used}
    return {name: value for name, value in values.items() if name not in idle}
