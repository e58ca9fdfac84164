"""An MoE that no family has as it stands may be the same function as one that some family has.

Each rewrite changes the settings, and `RewrittenModel` then gives the weights that keep the function: zeros for what
is new, and a factor on what follows a new constant.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.fit import all_fits
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import Tokenizer
from megatron_lite.layout import Box
from megatron_lite.models.inventory import count_parameters, logical_tensors


class _Rewrite(NamedTuple):
    """`change` edits the settings. `what` tells the user."""

    applies: Callable[[TransformerConfig], object]
    change: Callable[[TransformerConfig], object]
    what: str


def _layers_with_experts(config: TransformerConfig) -> list[bool]:
    return [config.is_moe_layer(layer) for layer in range(config.num_layers)]


def _has_late_dense_layers(config: TransformerConfig) -> bool:
    pattern = _layers_with_experts(config)
    return pattern != sorted(pattern) and set(config.feed_forward) <= {"mlp", "moe"}


def _give_late_layers_experts(config: TransformerConfig) -> None:
    first = _layers_with_experts(config).index(True)
    config.feed_forward = ()
    config.moe_layer_freq = tuple(int(layer >= first) for layer in range(config.num_layers))
    shared = config.moe_shared_expert_intermediate_size or 0
    config.moe_shared_expert_intermediate_size = max(shared, config.ffn_hidden_size)


def _has_ungated_attention(config: TransformerConfig) -> bool:
    mixers = {layer.mixer.sublayer.kind for layer in model_spec(config).distinct_layers}
    return mixers - {"gated_delta_net"} == {"attention"} and not config.attention_output_gate


def _whole_shared_width(config: TransformerConfig) -> int:
    """That of one expert, or the next multiple."""
    shared = config.moe_shared_expert_intermediate_size or 1
    return -(-shared // config.moe_ffn_hidden_size) * config.moe_ffn_hidden_size


# In the order in which they apply. Each is a greater change than all those after it.
_REWRITES = (
    _Rewrite(
        _has_late_dense_layers,
        _give_late_layers_experts,
        "a dense layer after the first MoE layer is a shared expert beside experts of zeros",
    ),
    _Rewrite(
        _has_ungated_attention,
        lambda config: config.set_setting("attention_output_gate", True),
        "attention has a constant gate",
    ),
    _Rewrite(
        lambda config: config.moe_shared_expert_intermediate_size != _whole_shared_width(config),
        lambda config: config.set_setting("moe_shared_expert_intermediate_size", _whole_shared_width(config)),
        "zeros make up a shared expert as wide as a whole number of experts",
    ),
    _Rewrite(
        lambda config: config.moe_shared_expert_intermediate_size and not config.moe_shared_expert_gate,
        lambda config: config.set_setting("moe_shared_expert_gate", True),
        "the shared expert has a constant gate",
    ),
    _Rewrite(
        lambda config: config.moe_router_topk_scaling_factor not in (None, 0, 1),
        lambda config: config.set_setting("moe_router_topk_scaling_factor", None),
        "the routers' scaling factor is in the experts' down projections",
    ),
    _Rewrite(
        lambda config: config.moe_router_score_function == "sigmoid" and not config.moe_router_enable_expert_bias,
        lambda config: config.set_setting("moe_router_enable_expert_bias", True),
        "the routers have a correction bias of zeros",
    ),
)


def _candidates(config: TransformerConfig) -> Iterator[tuple[TransformerConfig, list[str]]]:
    """Every mix of the rewrites, the least change first."""
    for switches in itertools.product((False, True), repeat=len(_REWRITES)):
        rewritten = copy.copy(config)
        changes = []
        for rewrite in itertools.compress(_REWRITES, switches):
            if not rewrite.applies(rewritten):
                break
            rewrite.change(rewritten)
            changes.append(rewrite.what)
        else:
            yield rewritten, changes


def nearest_to_a_family(model: StoredModel, biases: set[str]) -> StoredModel:
    """The model with the least change that some family can express.

    If there is none, it is the one that comes closest, so that a refusal names only what no rewrite can help.
    """
    if not model_spec(model.config).has_experts:
        return model
    near_misses = []
    for config, changes in _candidates(model.config):
        fits = [fit for fit in all_fits(config, biases) if model_spec(fit.config).has_experts]
        if any(fit.is_exact for fit in fits):
            break
        near_misses.append((fits, config, changes))
    else:
        _, config, changes = min(near_misses, key=lambda miss: min((len(fit.homeless) for fit in miss[0]), default=0))
    return RewrittenModel(model, config, changes) if changes else model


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
