"""The logical tensors of a whole model, found without allocating it."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor, nn

from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import Layout, ParamSpec, Part, place
from megatron_lite.models.build import build_stages
from megatron_lite.tensor_parallel import sharded_tensors


def _specs(config: TransformerConfig) -> list[tuple[ParamSpec, Tensor]]:
    config = copy.copy(config)
    config.set_layout(Layout())
    (model,) = build_stages(config, ParallelContext(device=torch.device("meta"))).values()
    return list(sharded_tensors(model))


def logical_tensors(config: TransformerConfig) -> list[Part]:
    """What a checkpoint of this model holds, in forward order."""
    return [piece.part for spec, _ in _specs(config) for piece in place(spec, Layout(), 0)]


def trainable_specs(config: TransformerConfig) -> list[ParamSpec]:
    return [spec for spec, tensor in _specs(config) if tensor.requires_grad]


def parameter_sizes(config: TransformerConfig, *, trainable_only: bool = False) -> dict[str, int]:
    """The elements of each logical parameter, by name."""
    specs = [spec for spec, t in _specs(config) if (t.requires_grad if trainable_only else isinstance(t, nn.Parameter))]
    return {piece.part.name: math.prod(piece.part.shape) for spec in specs for piece in place(spec, Layout(), 0)}


def count_parameters(config: TransformerConfig, trainable_only: bool = False) -> int:
    """Tied weights count once, and padding not at all."""
    specs = [spec for spec, t in _specs(config) if (t.requires_grad if trainable_only else isinstance(t, nn.Parameter))]
    return sum(math.prod(part.shape) * (spec.experts or 1) for spec in specs for part in spec.parts)
