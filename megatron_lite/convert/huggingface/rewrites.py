"""An MoE that no family has as it stands may be the same function as one that some family has.

Each rewrite changes the settings, and `RewrittenModel` then gives the weights that keep the function: zeros for what
is new, and a factor on what follows a new constant.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.family import Values
from megatron_lite.convert.huggingface.fit import Fit, all_fits, fit_of
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import Tokenizer
from megatron_lite.layout import Box
from megatron_lite.models.inventory import count_parameters, logical_tensors


class _Rewrite(NamedTuple):
    """`settings` takes ours and a family's nearest, and gives those of ours to change. `what` tells the user."""

    settings: Callable[[TransformerConfig, TransformerConfig], Values]
    what: str


def _late_dense_layers(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    pattern = [ours.is_moe_layer(layer) for layer in range(ours.num_layers)]
    from_the_first = [layer >= pattern.index(True) for layer in range(ours.num_layers)]
    if pattern == from_the_first or from_the_first != [theirs.is_moe_layer(layer) for layer in range(ours.num_layers)]:
        return {}
    if not theirs.moe_shared_expert_intermediate_size or not set(ours.feed_forward) <= {"mlp", "moe"}:
        return {}
    return {
        "feed_forward": (),
        "moe_layer_freq": tuple(map(int, from_the_first)),
        "moe_shared_expert_intermediate_size": max(ours.moe_shared_expert_intermediate_size or 0, ours.ffn_hidden_size),
    }


def _attention_gate(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    mixers = {layer.mixer.sublayer.kind for layer in model_spec(ours).distinct_layers}
    if (
        theirs.attention_output_gate
        and not ours.attention_output_gate
        and mixers - {"gated_delta_net"} == {"attention"}
    ):
        return {"attention_output_gate": True}
    return {}


def _shared_width(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    width = ours.moe_shared_expert_intermediate_size
    if theirs.moe_shared_expert_intermediate_size in (None, width):
        return {}
    experts = math.ceil((width or 1) / ours.moe_ffn_hidden_size)
    return {"moe_shared_expert_intermediate_size": experts * ours.moe_ffn_hidden_size}


def _shared_gate(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    if theirs.moe_shared_expert_gate and not ours.moe_shared_expert_gate:
        return {"moe_shared_expert_gate": True}
    return {}


def _scaling_factor(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    if (ours.moe_router_topk_scaling_factor or 1) != (theirs.moe_router_topk_scaling_factor or 1):
        return {"moe_router_topk_scaling_factor": None}
    return {}


def _correction_bias(ours: TransformerConfig, theirs: TransformerConfig) -> Values:
    if theirs.moe_router_enable_expert_bias and not ours.moe_router_enable_expert_bias:
        return {"moe_router_enable_expert_bias": True}
    return {}


# In the order in which they apply. Each is a greater change than all those after it.
_REWRITES = (
    _Rewrite(_late_dense_layers, "a dense layer after the first MoE layer is a shared expert beside experts of zeros"),
    _Rewrite(_attention_gate, "attention has a constant gate"),
    _Rewrite(_shared_width, "zeros make up a shared expert as wide as a whole number of experts"),
    _Rewrite(_shared_gate, "the shared expert has a constant gate"),
    _Rewrite(_scaling_factor, "the routers' scaling factor is in the experts' down projections"),
    _Rewrite(_correction_bias, "the routers have a correction bias of zeros"),
)


class _Attempt(NamedTuple):
    """`used` says for each rewrite whether it went into `config`. The lower it sorts, the less has changed."""

    used: list[bool]
    config: TransformerConfig
    fit: Fit


def _towards(fit: Fit, config: TransformerConfig, biases: set[str]) -> _Attempt:
    """Apply each rewrite that the family of `fit` asks for."""
    used = []
    for rewrite in _REWRITES:
        settings = rewrite.settings(config, fit.config)
        used.append(bool(settings))
        if settings:
            config = copy.copy(config)
            config.adopt_architecture(settings)
            fit = fit_of(fit.family, config, biases) or fit
    return _Attempt(used, config, fit)


def nearest_to_a_family(model: StoredModel, biases: set[str]) -> StoredModel:
    """The model with the least change that some family can express.

    If there is none, it is the one that comes closest, so that a refusal names only what no rewrite can help.
    """
    if not any(map(model.config.is_moe_layer, range(model.config.num_layers))):
        return model
    fits = [fit for fit in all_fits(model.config, biases) if model_spec(fit.config).has_experts]
    if not fits or any(fit.is_exact for fit in fits):
        return model
    attempts = sorted((_towards(fit, model.config, biases) for fit in fits), key=lambda attempt: attempt.used)
    best = next((attempt for attempt in attempts if attempt.fit.is_exact), None)
    best = best or min(attempts, key=lambda attempt: len(attempt.fit.homeless))
    changes = [rewrite.what for rewrite in itertools.compress(_REWRITES, best.used)]
    return RewrittenModel(model, best.config, changes) if changes else model


class RewrittenModel(StoredModel):
    """The function of `original`, under the settings `config`. Any adapters are merged."""

    def __init__(self, original: StoredModel, config: TransformerConfig, changes: list[str]) -> None:
        self._original = original
        self._changes = changes
        self.checkpoint = original.checkpoint
        self.metadata = original.metadata
        self.config = config
        self.stored_config = config
        self.shapes = {part.name: part.shape for part in logical_tensors(config)}
        self.stored_shapes = self.shapes
        self.adapters = {}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._original.tokenizer

    def notice(self, family: str) -> str:
        before = count_parameters(self._original.config)
        after = count_parameters(self.config)
        growth = f" That makes {after:,} parameters of {before:,}." if after > before else ""
        return f"This model is written as a {family} with the same function: {'; '.join(self._changes)}.{growth}"

    def dtype_of(self, name: str) -> torch.dtype:
        """At least float32, so that a weight with a factor is rounded only once."""
        source = self._source_of(name)
        return torch.promote_types(self._original.dtype_of(source), torch.float32) if source else torch.float32

    def read_into(self, name: str, out: Tensor, box: Box | None = None) -> Tensor:
        box = box or Box.whole(self.shapes[name])
        source = self._source_of(name)
        known = box.intersect(Box.whole(self._original.shapes[source])) if source else None
        if known != box:
            out.zero_()
        if source and known:
            place = out[known.relative_to(box).slices]
            if (factor := self._factor_of(name)) == 1:
                self._original.read_into(source, place, known)
            else:
                place.copy_(self._original.read(source, self.dtype_of(name), known).mul_(factor))
        return out

    def _source_of(self, name: str) -> str | None:
        """A shared expert may have been its layer's dense MLP."""
        for source in (name, name.replace(".shared_experts.", ".")):
            if source in self._original.shapes:
                return source
        return None

    def _factor_of(self, name: str) -> float:
        if ".experts." in name and ".linear_fc2." in name:
            scale = self._original.config.moe_router_topk_scaling_factor or 1
            return scale / (self.config.moe_router_topk_scaling_factor or 1)
        gate = None
        if ".shared_experts.linear_fc2." in name:
            gate = f"{name.partition('.shared_experts.')[0]}.shared_expert_gate.weight"
        elif name.endswith(".linear_proj.weight"):
            gate = name.replace(".linear_proj.", ".linear_qkv.output_gate.")
        # A gate of zeros is a sigmoid of 1/2.
        return 2 if gate in self.shapes and gate not in self._original.shapes else 1
