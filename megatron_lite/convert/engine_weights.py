"""Weights in the conventions of an inference engine, and the bytes that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import BinaryIO

import torch
from torch import Tensor

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import ConfigError

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"

# What is converted or transposed at a time, so that no second copy of a whole weight is made.
_BLOCK_ELEMENTS = 2**18
_ROTATED = (".linear_qkv.query.", ".linear_qkv.key.", ".q_layernorm.", ".k_layernorm.")


def read_weight(model: StoredModel, name: str, dtype: torch.dtype, *, interleaved_rope: bool) -> Tensor:
    """A weight for an engine whose norms multiply by it as it is, and whose RoPE pairs neighbours or halves."""
    config = model.config
    if config.layernorm_zero_centered_gamma and name.endswith("layernorm.weight"):
        weight = model.read(name, torch.float32).add_(1).to(dtype)
    else:
        weight = model.read(name, dtype)
    require_finite(name, weight)
    return reorder_rope(config, name, weight, interleaved_rope)


def reorder_rope(config: TransformerConfig, name: str, tensor: Tensor, interleaved: bool) -> Tensor:
    """The rows of the tensor `name`, for a reader whose RoPE pairs neighbours, or else halves.

    Queries and keys may take any order within a head, if both take the same: their products stay.
    """
    if not config.rotary_channels or config.rotary_interleaved == interleaved or not any(p in name for p in _ROTATED):
        return tensor
    rotated = config.rotary_channels
    order = torch.arange(config.kv_channels, device=tensor.device)
    pairing = (2, rotated // 2) if interleaved else (rotated // 2, 2)
    order[:rotated] = order[:rotated].view(pairing).t().flatten().clone()
    return tensor.unflatten(0, (-1, config.kv_channels)).index_select(1, order).flatten(0, 1)


def require_finite(name: str, values: Tensor) -> None:
    if all(map(math.isfinite, values.aminmax())):
        return
    if values.dtype == torch.float16:
        raise ConfigError(
            f"{name} has a value that overflows float16, whose largest is 65504, or that is not a number. "
            "Use --dtype bfloat16, which has the range of float32."
        )
    raise ConfigError(f"{name} has a value that is infinite or not a number. Export an earlier checkpoint.")


def require_zero(model: StoredModel, names: list[str], engine: str) -> None:
    """For biases that the engine lacks. A model with biases in its attention alone stores these as zeros."""
    for name in names:
        if model.read(name).any():
            raise ConfigError(
                f"{engine} cannot express add_bias_linear = true: it has no place for {name}, which is not zero. "
                "Use --format hf or --format megatron instead."
            )


def row_blocks(*matrices: Tensor) -> Iterator[Tensor]:
    """The matrices side by side, a few rows at a time. They may have any strides."""
    rows = max(_BLOCK_ELEMENTS // max(sum(matrix.shape[1] for matrix in matrices), 1), 32)
    for start in range(0, len(matrices[0]), rows):
        blocks = [matrix[start : start + rows] for matrix in matrices]
        yield blocks[0].contiguous() if len(blocks) == 1 else torch.cat(blocks, 1).contiguous()


def write_values(file: BinaryIO, values: Tensor) -> None:
    file.write(values.reshape(-1).view(torch.uint8).numpy().data)
