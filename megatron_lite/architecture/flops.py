"""The arithmetic that a model costs, per token: forward and backward, and never recompute."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.model import AdapterSpec, BranchSpec, model_spec
from megatron_lite.architecture.sublayer import SublayerSpec


def flops_per_token(model: TransformerConfig, seq_length: int) -> int:
    """What MFU counts. Windows shorten attention, causal attention is halved, and frozen weights have no gradient."""
    return sum(flops_by_layer(model, seq_length)) + head_flops(model) + mtp_flops(model, seq_length)


def flops_by_layer(model: TransformerConfig, seq_length: int) -> list[int]:
    spec = model_spec(model)
    distinct = [
        sum(branch_flops(model, branch, seq_length) for branch in layer.branches) for layer in spec.distinct_layers
    ]
    return [distinct[place] for place in spec.layer_types]


def layer_flops(model: TransformerConfig, index: int, seq_length: int) -> int:
    return flops_by_layer(model, seq_length)[index]


def branch_flops(model: TransformerConfig, branch: BranchSpec, seq_length: int) -> int:
    """By the formula of a built-in kind's spec. Any other kind, or one without a formula, is measured."""
    if branch.kind.built_in and type(branch.sublayer).flops is not SublayerSpec.flops:
        return branch.sublayer.flops(seq_length, partial(_linear_flops, AdapterSpec.of(model)))
    # By name and only now: measuring needs torch, which reading and checking flags must not load.
    measuring = import_module("megatron_lite.measuring.sublayer")
    return int(measuring.measure_flops(model, branch, seq_length))


def head_flops(model: TransformerConfig) -> int:
    if model.reward_head:
        return _linear_flops(None, "score", model.hidden_size, 1)
    adapters = AdapterSpec.of(model)
    if adapters and adapters.trains_embeddings:
        adapters = None
    return _linear_flops(adapters, "output_layer", model.hidden_size, model.vocab_size)


def mtp_flops(model: TransformerConfig, seq_length: int) -> int:
    """Each depth of multi-token prediction has a projection, a layer and a pass through the head."""
    if not model.mtp_num_layers:
        return 0
    projection = _linear_flops(AdapterSpec.of(model), "eh_proj", 2 * model.hidden_size, model.hidden_size)
    layer = flops_by_layer(model, seq_length)[-1]
    return model.mtp_num_layers * (projection + layer + head_flops(model))


def embedding_flops(model: TransformerConfig) -> int:
    """A lookup has no products; this counts its additions, for balancing stages."""
    return 2 * model.hidden_size


def _linear_flops(adapters: AdapterSpec | None, name: str, inputs: int, outputs: int) -> int:
    """2 for each weight in forward, 2 for the input's gradient, and 2 for the weight's unless it is frozen."""
    if adapters is None:
        return 6 * inputs * outputs
    total = 4 * inputs * outputs
    if name in adapters.targets:
        total += 6 * adapters.rank * (inputs + outputs)
    return total
