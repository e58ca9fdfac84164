"""Transformer layers on `[s, b, h]` tensors."""

from megatron_lite.transformer.block import ParallelTransformerBlock
from megatron_lite.transformer.frame import Frame
from megatron_lite.transformer.layer import ParallelTransformerLayer
from megatron_lite.transformer.mixers.attention import AttnMaskType, SelfAttention
from megatron_lite.transformer.mlp import MLP
from megatron_lite.transformer.moe import MoELayer, Router
from megatron_lite.transformer.norm import Norm

__all__ = [
    "MLP",
    "AttnMaskType",
    "Frame",
    "MoELayer",
    "Norm",
    "ParallelTransformerBlock",
    "ParallelTransformerLayer",
    "Router",
    "SelfAttention",
]
