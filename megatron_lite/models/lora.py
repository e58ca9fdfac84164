"""LoRA (arXiv 2106.09685): each chosen weight W is frozen, and acts as `W + alpha / rank x B @ A`.

B is split like W's rows and A like its columns, and the other factor is replicated. The parts of a fused
layer (Q, K and V; gate and up) share one A. B starts at zero, so training starts from the base model.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from megatron_lite.config import TransformerConfig
from megatron_lite.kernels import RowGroups
from megatron_lite.kernels.weight_gradient import sink_of
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.models.merged_weight import merged_with_fp32_gradient
from megatron_lite.models.reward_head import SCORE_WEIGHT
from megatron_lite.tensor_parallel import ColumnParallelLinear, RowParallelLinear, ShardedModule, sharded_tensors
from megatron_lite.tensor_parallel.local_linear import LocalLinear
from megatron_lite.tensor_parallel.low_rank import LowRank
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.moe.experts import GroupedLinear, grouped_matmul
from megatron_lite.transformer.sublayer import Sublayer

_FACTORS = (".lora_a.weight", ".lora_b.weight")


def is_adapter_tensor(name: str) -> bool:
    return name.endswith(_FACTORS)


def factor_names(weight: str) -> tuple[str, str]:
    """The logical names of A and B for the logical weight `weight`."""
    part = weight.removesuffix(".weight")
    layer = part.rpartition(".")[0]
    is_fused = layer.rpartition(".")[2].startswith("linear_")  # Its parts, such as query and key, share one A.
    return (layer if is_fused else part) + _FACTORS[0], part + _FACTORS[1]


class Adapter(ShardedModule):
    """The factors of one layer. `partial_a` says whether each rank computes only a share of A's gradient."""

    def __init__(self, layer: ShardedModule, partial_a: bool) -> None:
        config = copy.copy(layer.config)
        config.perform_initialization = True  # A pretrained model has no values for these.
        super().__init__(config, layer.scope)
        base = layer.specs["weight"]
        rank = config.lora_rank or 0
        self.scale = config.lora_alpha / rank
        is_split = layer.scope.context.layout.size(base.tensor_axis) > 1
        inputs = base.parts[0].shape[1]
        # The variance of PEFT's uniform initialisation.
        a = Part(factor_names(base.parts[0].name)[0], (rank, inputs), Init(std=(3 * inputs) ** -0.5))
        b = tuple(Part(factor_names(part.name)[1], (part.shape[0], rank)) for part in base.parts)
        spec_a = ParamSpec((a,), experts=base.experts)
        spec_b = ParamSpec(b, experts=base.experts)
        if base.split_dim == 1:
            spec_a, spec_b = replace(spec_a, split_dim=1), replace(spec_b, partial=is_split)
        else:
            spec_a = replace(spec_a, partial=partial_a and is_split)
            spec_b = replace(spec_b, split_dim=base.split_dim, pad_to=base.pad_to, partial=base.partial)
        self.lora_a = self.add_parameter("lora_a", spec_a)
        self.lora_b = self.add_parameter("lora_b", spec_b)


class _DenseAdapter(Adapter):
    """Gives its factors to the layer, which multiplies them together with its own weight."""

    def __init__(self, layer: ColumnParallelLinear | RowParallelLinear | LocalLinear) -> None:
        super().__init__(layer, partial_a=layer.sequence_parallel or layer.shares_input_gradient)

    def forward(self) -> LowRank:
        return LowRank(self.use("lora_a"), self.use("lora_b"), self.scale)


class _ExpertAdapter(Adapter):
    def forward(self, x: Tensor, groups: RowGroups, recompute: Recompute | None) -> Tensor:
        narrow = grouped_matmul(x, self.use("lora_a"), None, groups, recompute) * self.scale
        return grouped_matmul(narrow, self.use("lora_b"), None, groups, None)


class _WeightAdapter(Adapter):
    """Gives the adapted weight itself, for the router and the head, whose products are fused with more."""

    def forward(self, weight: Tensor) -> Tensor:
        a, b = self.use("lora_a"), self.use("lora_b")
        if weight.dtype == torch.float16 and torch.is_grad_enabled() and not is_dynamo_compiling() and sink_of(a):
            return merged_with_fp32_gradient(weight, a, b, self.scale)
        return weight.addmm(b, a, alpha=self.scale)


def add_adapters(model: nn.Module, config: TransformerConfig) -> None:
    """Freeze `model`, and give an adapter to each layer that `lora_target_modules` names."""
    for spec, tensor in sharded_tensors(model):
        is_reward_head = spec.parts[0].name == SCORE_WEIGHT
        tensor.requires_grad_(is_reward_head or (spec.vocabulary and config.lora_train_embeddings))
    for target, layer in list(_targets(model)):
        if not isinstance(layer, ShardedModule) or target not in config.lora_target_modules:
            continue
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear | LocalLinear):
            layer.adapter = _DenseAdapter(layer)
        elif isinstance(layer, GroupedLinear):
            layer.adapter = _ExpertAdapter(layer, partial_a=True)
        else:
            layer.adapter = _WeightAdapter(layer, partial_a=True)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside this context `model` computes with its frozen weights alone. It still lists the adapters' parameters."""
    layers = [layer for layer in model.modules() if isinstance(getattr(layer, "adapter", None), Adapter)]
    for layer in layers:
        vars(layer)["adapter"] = None  # A plain attribute hides the submodule of its name.
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["adapter"]


def _targets(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Sublayer):
            yield from child.lora_targets()
        else:
            yield name, child
            yield from _targets(child)
