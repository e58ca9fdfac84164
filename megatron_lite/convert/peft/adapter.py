"""A LoRA checkpoint as a PEFT adapter: its config and its tensors, named by the family's table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.convert.engine_weights import EMBEDDING, HEAD
from megatron_lite.convert.huggingface.base_model import unchanged_base
from megatron_lite.convert.huggingface.family import Values
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.target import HuggingFaceTarget
from megatron_lite.convert.readers import reader_notices
from megatron_lite.convert.stored_model import ORIGIN_KEY, StoredModel
from megatron_lite.errors import ConfigError

_PREFIX = "base_model.model."
_UP_TO_LAYER = re.compile(r"^.*?\.[0-9]+\.")


class PeftAdapter:
    """Refuses a checkpoint that PEFT cannot hold. Without `dtype` the factors are float32, as PEFT keeps them.

    In transformers 5, routers and stacked experts are bare parameters. PEFT adapts those as `target_parameters`.

    Attributes:
        merged: The same model as a whole Hugging Face model.
    """

    def __init__(self, model: StoredModel, dtype: str | None = None) -> None:
        if not model.adapters:
            raise ConfigError(
                f"{model.checkpoint.path} has no adapters, since it was trained without --lora-rank. "
                "Export the whole model with --format hf."
            )
        if model.config.reward_head:
            raise ConfigError("--format peft does not write a reward model's head. Merge it all with --format hf.")
        self._model = model
        self.merged = HuggingFaceTarget(model, dtype)
        self._dtype = getattr(torch, dtype or "float32")
        self._table_dtype = getattr(torch, dtype or model.metadata.params_dtype)
        brought = model.metadata.origin.get(ORIGIN_KEY, {})
        self._base = unchanged_base(brought.get("base", {}), model.checkpoint.read, model.shapes)
        self._base_rows = brought.get("config", {}).get("vocab_size") if self._base else None
        self._base_length = brought.get("config", {}).get("max_position_embeddings")
        self._base_length = self._base_length or model.stored_config.max_position_embeddings
        self._grown = self._base_rows not in (None, model.config.vocab_size)
        self._has_tables = self._grown or model.stored_config.lora_train_embeddings

        self._weights: dict[str, dict[str, Location]] = {}
        for name in model.adapters:
            if not (self._has_tables and name == HEAD):  # A head that is saved whole has its adapter merged in.
                location = self._locate(name)
                self._weights.setdefault(location.name, {})[name] = location
        for theirs, parts in self._weights.items():
            self._check_fused(theirs, parts)
        if not self._weights:
            raise ConfigError(
                "PEFT cannot hold an adapter on output_layer alone beside a grown vocabulary. "
                "Export the merged model with --format hf."
            )

    def config(self) -> Values:
        """adapter_config.json. Keys that only a recent PEFT knows appear only where they are needed."""
        stored = self._model.stored_config
        alpha = self._model.stored_config.lora_alpha
        targets = {theirs: _UP_TO_LAYER.sub("", theirs) for theirs in self._weights}
        parameters = {target for theirs, target in targets.items() if self._is_parameter(theirs)}
        # PEFT finds out for itself which way stacked experts lie.
        places = [place for parts in self._weights.values() for place in parts.values()]
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._base,
            "inference_mode": True,
            "r": stored.lora_rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": any(place.transposed and place.expert is None for place in places),
            "target_modules": sorted(map(_module, set(targets.values()) - parameters)),
            "modules_to_save": [_module(theirs).rpartition(".")[2] for theirs in self._tables()] or None,
        }
        if parameters:
            config["target_parameters"] = sorted(parameters)
        if self._has_tables and stored.share_embeddings_and_output_weights:
            config["ensure_weight_tying"] = True
        return config

    def notices(self) -> Iterator[str]:
        """What a user must do besides `PeftModel.from_pretrained`."""
        rows = self._model.config.vocab_size
        resize = f"call base.resize_token_embeddings({rows}) before PeftModel.from_pretrained."
        if self._base is None:
            notice = (
                "The adapter names no base model, since the run did not start from an unchanged Hugging Face model. "
                "For the base, export the checkpoint that it started from with --format hf."
            )
            yield f"{notice} If that has fewer than {rows:,} tokens, {resize}" if self._has_tables else notice
        elif self._grown:
            yield f"The vocabulary grew from {self._base_rows:,} to {rows:,} tokens, so {resize}"
        if (tokenizer := self._model.tokenizer) and len(tokenizer.stop_tokens) > 1:
            yield (
                "PEFT generates with the base model's stop tokens. To stop at the end of a reply, set "
                "model.generation_config = GenerationConfig.from_pretrained(ADAPTER_FOLDER)."
            )
        exported = replace(
            self.merged.exported(),
            adapts_experts=any(map(self._is_parameter, self._weights)),
            adapts_dense_mlp=any(".mlp." in theirs and not self._is_parameter(theirs) for theirs in self._weights),
            saves_embeddings=self._has_tables,
            base_length=self._base_length,
        )
        yield from reader_notices("peft", exported)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for theirs, parts in self._weights.items():
            a, b = self._factors(parts)
            module = _PREFIX + self._wrapper(theirs)
            yield f"{module}.lora_A.weight", a
            yield f"{module}.lora_B.weight", b
        for theirs, ours in self._tables().items():
            yield _PREFIX + theirs, self._read(ours, self._table_dtype)

    def _factors(self, parts: dict[str, Location]) -> tuple[Tensor, Tensor]:
        """A as `[experts x rank, in]` and B as `[out, rank x experts]`. A dense weight counts as one expert.

        The parts that they fuse share one A.
        """
        experts: dict[int | None, list[str]] = {}
        for name in sorted(parts, key=lambda name: parts[name].expert or 0):
            experts.setdefault(parts[name].expert, []).append(name)
        a = [self._read(self._model.adapters[names[0]][0], self._dtype) for names in experts.values()]
        b = [self._joined_b({name: parts[name] for name in names}) for names in experts.values()]
        return torch.cat(a), torch.stack(b, dim=-1).flatten(1)

    def _joined_b(self, parts: dict[str, Location]) -> Tensor:
        """The rows of each part's B lie where the part's own rows do."""
        joined = None
        for name, location in parts.items():
            factor = self._model.adapters[name][1]
            place = replace(location, our_shape=self._model.stored_shapes[factor], transposed=False, expert=None)
            if joined is None:
                joined = torch.empty(place.shape, dtype=self._dtype)
            place.fill(joined, partial(self.merged.read, factor))
        assert joined is not None
        return joined

    def _check_fused(self, theirs: str, parts: dict[str, Location]) -> None:
        """One adapter of theirs has one A, and covers the whole weight."""
        first = next(iter(parts.values()))
        names = [name for name, location in parts.items() if location.expert == first.expert]
        shares_a = len({self._model.adapters[name][0] for name in names}) == 1
        if not shares_a or sum(parts[name].own_rows for name in names) != first.group_rows:
            raise ConfigError(
                f"PEFT cannot hold the adapter of {names[0]}: {theirs} joins it with weights that do not share that "
                "adapter. Export the merged model with --format hf."
            )

    def _wrapper(self, theirs: str) -> str:
        """PEFT wraps a module once for each of its adapted parameters, the first innermost."""
        siblings = [name for name in self._weights if _module(name) == _module(theirs)]
        return _module(theirs) + ".base_layer" * siblings[::-1].index(theirs)

    def _is_parameter(self, theirs: str) -> bool:
        name, location = next(iter(self._weights[theirs].items()))
        return location.expert is not None or name.endswith(".router.weight")

    def _tables(self) -> dict[str, str]:
        """The embedding and the head, if they are saved whole. PEFT asks for both, even when they are tied."""
        head = HEAD if HEAD in self._model.shapes else EMBEDDING
        return {self._locate(EMBEDDING).name: EMBEDDING, self._locate(HEAD).name: head} if self._has_tables else {}

    def _locate(self, name: str) -> Location:
        shapes = {HEAD: self._model.shapes[EMBEDDING], **self._model.shapes}
        *_, in_memory = self.merged.family.locations(name, shapes, self._model.config)
        return in_memory

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self._model.stored_shapes[name], dtype=dtype)
        self.merged.read(name, out)
        return out


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]
