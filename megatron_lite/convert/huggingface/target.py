"""A checkpoint's model as a Hugging Face model: its family, its config files and its tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.architecture.model import model_spec
from megatron_lite.convert.engine_weights import reorder_rope, require_finite
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import Family, Values, bias_group
from megatron_lite.convert.huggingface.fit import Fit, all_fits
from megatron_lite.convert.huggingface.keys import sort_keys
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.rewrites import RewrittenModel, nearest_to_a_family
from megatron_lite.convert.huggingface.tokenizer import tokenizer_class
from megatron_lite.convert.readers import Exported, reader_notices
from megatron_lite.convert.special_tokens import reply_terminator
from megatron_lite.convert.stored_model import ORIGIN_KEY, StoredModel, refuse_mtp
from megatron_lite.errors import ConfigError
from megatron_lite.models import logical_tensors
from megatron_lite.models.omissions import describe_names

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Keys of an imported config that describe its old files, or that would override the ones written here.
_STALE = {"_name_or_path", "transformers_version", "transformers_weights", "layer_types", "auto_map"}
_STALE |= {"original_max_position_embeddings"}
# GPT-2's key for a wider dtype in attention. vLLM and SGLang refuse a model that has it.
_STALE |= {"reorder_and_upcast_attn"}


class HuggingFaceTarget:
    """Refuses a model that no family can express.

    `dtype` defaults to what the model computes in; an import that was never trained keeps each tensor's.
    With `may_rewrite`, an MoE may be given other tensors with the same function, so only `fill` and `read` may be used
    to get them.

    Attributes:
        shapes: Of each of our tensors that the family has room for, by name.
        tensors: For each of their tensors, in forward order, our tensors that fill it.
    """

    def __init__(self, model: StoredModel, dtype: str | None = None, *, may_rewrite: bool = False) -> None:
        self._model = model
        self._brought = model.metadata.origin.get(ORIGIN_KEY, {})
        self._dtype = dtype or model.metadata.params_dtype
        self._keep_dtypes = dtype is None and bool(self._brought) and not model.metadata.settings
        self._biases = self._needed_biases()
        if may_rewrite:
            self._model = nearest_to_a_family(model, self._biases)
        self._fit = fit = self._choose_family()
        self.family = fit.family
        self.shapes = {part.name: tuple(part.shape) for part in logical_tensors(fit.config)}
        self._check_tensors()
        self.tensors: dict[str, dict[str, Location]] = {}
        for name in self.shapes:
            if bias_group(name) in (None, *fit.biases):
                location = next(fit.family.locations(name, self.shapes, fit.config))
                self.tensors.setdefault(location.name, {})[name] = location
        copied = fit.family.mtp.copied(fit.config) if fit.family.mtp else {}
        for theirs, name in copied.items():
            location = next(fit.family.locations(name, self.shapes, fit.config))
            self.tensors[theirs] = {name: replace(location, name=theirs)}

    def config(self) -> Values:
        """config.json, in the spellings of both transformers 4 and 5."""
        dropped = {*_STALE, *self.family.other_spellings(), *self._foreign_keys()}
        kept = {key: value for key, value in self._original().items() if key not in dropped}
        ids = self._with_stop_tokens(self._token_ids())
        if self._hides_last_token():
            ids["pad_token_id"] = None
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
        if isinstance(self._model, RewrittenModel):
            notices.append(self._model.notice(self.family.model_type))
        if self._hides_last_token():
            notices.append(
                "config.json has no pad_token_id, since that token also ends a text, and transformers would score the "
                "one before it. To score batches, set it to an id that no text has."
            )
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
        dtype = stored.dtype if stored else getattr(torch, self._dtype)
        if stored is None and ours.endswith(".expert_bias"):  # In 16 bits it would choose other experts.
            dtype = torch.promote_types(dtype, torch.float32)
        return torch.empty(location.shape, dtype=dtype, device="meta")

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
        if not name.endswith(("layernorm.weight", ".enorm.weight", ".hnorm.weight")):
            return 0
        return self._model.config.layernorm_zero_centered_gamma - self._fit.config.layernorm_zero_centered_gamma

    def in_their_order(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor's rows, for the channels that the family's RoPE pairs."""
        return reorder_rope(self._model.config, name, tensor, interleaved=self._fit.config.rotary_interleaved)

    def _hides_last_token(self) -> bool:
        """A classifier scores the last token that is not padding. A reward model trained here scores the very last."""
        tokenizer = self._model.tokenizer
        if not (self._model.config.reward_head and self._model.metadata.settings and tokenizer):
            return False
        return self._token_ids()["pad_token_id"] in tokenizer.stop_tokens

    def _original(self) -> Values:
        """The imported config.json, if the export is of the same family."""
        original = self._brought.get("config", {})
        return original if original.get("model_type") == self.family.model_type else {}

    def _foreign_keys(self) -> list[str]:
        keys = sort_keys(self._original(), self.family, self._fit.config)
        return sorted({*keys.unknown, *keys.of_other_families} - _STALE)

    def _exported(self, fit: Fit) -> Exported:
        return Exported(
            self._model.config,
            family=fit.family.model_type,
            common=fit.family.common,
            biases=frozenset(self._biases),
            replaces_tokenizer=self._replaces_tokenizer(fit.family),
        )

    def _token_ids(self) -> Values:
        """Null where there is none, since an absent key would mean the id of the family's first model."""
        original = self._brought.get("config", {})
        tokenizer = self._model.tokenizer
        ids = {key: original.get(key) for key in _TOKEN_IDS}
        if tokenizer and ids["eos_token_id"] is None:
            ids["eos_token_id"] = tokenizer.eod
        if tokenizer and not original:
            # In training, a document follows the end of another.
            ids["bos_token_id"] = tokenizer.eod
        return ids

    def _with_stop_tokens(self, values: Values) -> Values:
        """A chat template's terminator comes with the tokenizer, and the imported files know nothing of it."""
        tokenizer = self._model.tokenizer
        stated = values.get("eos_token_id")
        if not isinstance(stated, list):
            stated = [] if stated is None else [stated]
        stops = [token for token in (tokenizer.stop_tokens if tokenizer else ()) if token not in stated] + stated
        if (terminator := reply_terminator(tokenizer)) is not None:
            stops = [terminator, *(token for token in stops if token != terminator)]
        if stops == stated:
            return values
        return values | {"eos_token_id": stops if len(stops) > 1 else stops[0]}

    def _choose_family(self) -> Fit:
        config = self._model.config
        fits = list(all_fits(config, self._biases))
        if exact := [fit for fit in fits if fit.is_exact]:
            return min(exact, key=self._rank)
        if config.mtp_num_layers:
            plain = replace(config, mtp_num_layers=None)
            if exact := [fit for fit in all_fits(plain, self._biases) if fit.is_exact]:
                family = min(exact, key=self._rank).family
                refuse_mtp(self._model, f"The family {family.model_type}, which can express the rest,")
        has_experts = model_spec(config).has_experts
        alike = [fit for fit in fits if model_spec(fit.config).has_experts == has_experts] or fits
        closest = min(alike, key=lambda fit: (fit.distance, self._rank(fit)))
        other_format = "Try --format megatron, add" if all(kind.built_in for kind in config.kinds()) else "Add"
        raise ConfigError(
            f"No Hugging Face family can express this model. The closest, {closest.family.model_type}, has no "
            f"place for {'; '.join(closest.homeless)}. {other_format} a family with --plugin, or train "
            f"with settings that one of {', '.join(all_families())} has."
        )

    def _rank(self, fit: Fit) -> tuple[int, ...]:
        """The lowest is best."""
        return (
            fit.family.model_type != self._brought.get("config", {}).get("model_type"),
            not fit.family.common,
            len(reader_notices("hf", self._exported(fit))) if fit.is_exact else 0,
            len(fit.biases),
            -fit.family.preference,
        )

    def _check_tensors(self) -> None:
        """Equal specs have equal tensors, but for biases. A plug-in's table may still lack a row."""
        stored = self._model.shapes.keys()
        misplaced = {name for name in stored ^ self.shapes.keys() if not bias_group(name)}
        for name in self.shapes:
            if bias_group(name) in (None, *self._fit.biases) and not self.family.has_place_for(name):
                misplaced.add(name)
        if misplaced:
            raise ConfigError(
                f"The family {self.family.model_type} fits this model's settings, but not its tensors "
                f"{describe_names(sorted(misplaced))}. Add rows for them to its table."
            )

    def _replaces_tokenizer(self, family: Family) -> bool:
        forced = family.forced_tokenizer
        return forced is not None and tokenizer_class(self._model.tokenizer) not in (None, forced, f"{forced}Fast")

    def _needed_biases(self) -> set[str]:
        """The groups that the model has, less those that its import made up and that are still zero."""
        model = self._model
        absent = self._brought.get("absent_biases", ())
        return {
            group
            for name in model.shapes
            if (group := bias_group(name)) and (group not in absent or model.read(name).any())
        }


def huggingface_config(model: StoredModel, dtype: str | None = None) -> dict[str, Any]:
    """The config.json of this model's `hf` export."""
    return HuggingFaceTarget(model, dtype, may_rewrite=True).config()
