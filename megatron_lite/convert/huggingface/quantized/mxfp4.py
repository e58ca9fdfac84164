"""MXFP4, in which gpt-oss publishes its experts. bf16 holds each of its values exactly.

A weight NAME of shape `[experts, in, out]` is stored transposed, as two tensors of bytes. NAME_blocks is
`[experts, out, in/32, 16]`, two 4-bit codes a byte with the earlier one in the low bits. NAME_scales is
`[experts, out, in/32]`: a block's values are multiplied by 2^(scale - 127).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.weight_files import FileTensor
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box

_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; the fourth bit is the sign
_EXPONENT_BIAS = 127
# The files themselves show which weights are packed, and `dequantize` tells only transformers how to load them.
_KEYS = {"quant_method", "modules_to_not_convert", "dequantize"}


@dataclass(frozen=True, kw_only=True)
class _Mxfp4Tensor(FileTensor):
    blocks: FileTensor
    scales: FileTensor

    def read(self, box: Box) -> Tensor:
        first_expert, first_in, first_out = box.start
        end_expert, end_in, end_out = box.stop
        first_block = first_in // _BLOCK
        end_block = -(-end_in // _BLOCK)
        stored = Box((first_expert, first_out, first_block), (end_expert, end_out, end_block))
        packed = self.blocks.read(Box((*stored.start, 0), (*stored.stop, _BLOCK // 2)))
        powers = torch.exp2(self.scales.read(stored).double() - _EXPONENT_BIAS).to(torch.bfloat16)
        values = _values_of_bytes()[packed.int()].flatten(3).mul_(powers.unsqueeze(3)).flatten(2)
        if not values.isfinite().all():
            raise CheckpointError(f"{self.scales.path} has MXFP4 scales too large for bf16. Download or copy it again.")
        skipped = first_block * _BLOCK
        return values[:, :, first_in - skipped : end_in - skipped].transpose(1, 2)


def dequantizer(settings: ConfigFile) -> Callable[[dict[str, FileTensor]], dict[str, FileTensor]]:
    for key in sorted(settings.values.keys() - _KEYS):
        settings.refuse(key, "If it has no effect on the stored weights, remove it.")
    return _unpack_all


def _unpack_all(stored: dict[str, FileTensor]) -> dict[str, FileTensor]:
    tensors = dict(stored)
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        blocks = tensors.pop(f"{name}_blocks")
        scales = tensors.pop(f"{name}_scales", None)
        if name in tensors:
            raise CheckpointError(f"{blocks.path.parent} holds {name} both packed and not. Keep the files of one save.")
        if scales is None or not _fit(blocks.layout, scales.layout):
            raise CheckpointError(
                f"{blocks.path} holds {name}_blocks, which must be uint8 [experts, out, in/32, 16], beside a uint8 "
                f"{name}_scales of [experts, out, in/32]. Download or copy the model again."
            )
        experts, outputs, count = scales.layout.shape
        layout = torch.empty(experts, count * _BLOCK, outputs, dtype=torch.bfloat16, device="meta")
        tensors[name] = _Mxfp4Tensor(blocks.path, layout, blocks=blocks, scales=scales)
    return tensors


def _fit(blocks: Tensor, scales: Tensor) -> bool:
    are_bytes = blocks.dtype == scales.dtype == torch.uint8
    return are_bytes and scales.dim() == 3 and blocks.shape == (*scales.shape, _BLOCK // 2)


def _values_of_bytes() -> Tensor:
    """`[256, 2]`: the two values that each byte holds."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.bfloat16, device="cpu")
    of_codes = torch.cat([magnitudes, -magnitudes])
    return torch.stack([of_codes.repeat(16), of_codes.repeat_interleave(16)], dim=1)
