"""Block-scaled FP8, in which DeepSeek-V3 and Kimi K2 are published. Import widens it to bf16.

A matrix NAME is e4m3, and NAME_scale_inv has one number for each block of `weight_block_size`. Despite that name, it
multiplies the block. The blocks at the last rows and columns may be smaller than the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Only
from megatron_lite.convert.huggingface.weight_files import FileTensor
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box

_SUFFIX = "_scale_inv"
_BLOCK_KEY = "weight_block_size"
# Static activation scales would be more tensors, which a model in bf16 has no place for.
_CHECKED = (Only("fmt", "e4m3"), Only("activation_scheme", "dynamic"))
# The files themselves show which weights are quantised, and whether the scales are powers of two.
_KEYS = {"quant_method", _BLOCK_KEY, "modules_to_not_convert", "ignored_layers", "scale_fmt", "dequantize"}
_KEYS |= {row.theirs for row in _CHECKED}


@dataclass(frozen=True, kw_only=True)
class _BlockFp8Tensor(FileTensor):
    """`block` has a side for each dimension: 1 along that of stacked experts."""

    codes: FileTensor
    scales: FileTensor
    block: tuple[int, ...]

    def read(self, box: Box) -> Tensor:
        first = tuple(start // side for start, side in zip(box.start, self.block, strict=True))
        end = tuple(-(-stop // side) for stop, side in zip(box.stop, self.block, strict=True))
        scales = self.scales.read(Box(first, end)).float()
        for dim, side in enumerate(self.block):
            blocks = torch.arange(box.start[dim], box.stop[dim], device="cpu") // side - first[dim]
            scales = scales.index_select(dim, blocks)
        values = scales.mul_(self.codes.read(box).float()).to(self.layout.dtype)
        if not values.isfinite().all():
            raise CheckpointError(f"{self.path} has FP8 weights that are not finite. Download or copy it again.")
        return values


def dequantizer(settings: ConfigFile) -> Callable[[dict[str, FileTensor]], dict[str, FileTensor]]:
    for key in sorted(settings.values.keys() - _KEYS):
        if settings.values[key] is not None:
            settings.refuse(key, "If it has no effect on the stored weights, remove it.")
    for row in _CHECKED:
        row.read(settings, {})
    block = settings.get(_BLOCK_KEY, list, [])
    if len(block) != 2 or any(type(side) is not int or side < 1 for side in block):
        settings.refuse(_BLOCK_KEY, "Import reads FP8 only with scales by block, such as [128, 128].")
    return partial(_widen_all, tuple(block))


def _widen_all(matrix_block: tuple[int, ...], stored: dict[str, FileTensor]) -> dict[str, FileTensor]:
    """A scale without an FP8 weight stays, and is refused as an unknown tensor."""
    tensors = dict(stored)
    for name, codes in stored.items():
        if codes.layout.dtype != torch.float8_e4m3fn:
            continue
        shape = codes.layout.shape
        if len(shape) < 2:
            raise CheckpointError(f"{codes.path} holds {name} as FP8, but it is no matrix. Download the model again.")
        block = (1,) * (len(shape) - 2) + matrix_block
        counts = [-(-length // side) for length, side in zip(shape, block, strict=True)]
        scales = tensors.pop(name + _SUFFIX, None)
        if scales is None or list(scales.layout.shape) != counts or not scales.layout.is_floating_point():
            raise CheckpointError(
                f"{codes.path} holds {name} as FP8 of shape {list(shape)}. With a {_BLOCK_KEY} of {list(matrix_block)} "
                f"that needs a floating-point {name}{_SUFFIX} of shape {counts}. Check that the weights and the "
                "config.json belong together."
            )
        layout = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        tensors[name] = _BlockFp8Tensor(codes.path, layout, codes=codes, scales=scales, block=block)
    return tensors
