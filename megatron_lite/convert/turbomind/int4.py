"""A rank's int4 matrix as TurboMind's files. A weight is (q - z) x s, and symmetric codes have z = 8."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.convert.compressed.schemes import pack

GROUP_SIZE = 128
TILE = 32
_ZERO = 8
# Layout A's kernel converts a code by reading it as the low bits of the fp16 number 64.
_ZERO_OFFSET = 64


def int4_files(codes: Tensor, scales: Tensor, layout: str) -> dict[str, Tensor]:
    """By suffix, from signed codes `[in, out]` and scales `[in / 128, out]`."""
    unsigned = codes + _ZERO
    scales = scales.to(torch.float16)
    if layout == "B":
        return {"qweight": pack(unsigned, 4), "scales": scales, "zeros": torch.full_like(scales, _ZERO)}
    # The order in which a warp's threads feed a tile to the tensor cores.
    tiles = unsigned.reshape(len(codes) // TILE, 2, 2, 4, 2, -1, 2, 2, 8).permute(0, 5, 8, 3, 1, 6, 4, 2, 7)
    pairs = torch.stack([torch.full_like(scales, _ZERO + _ZERO_OFFSET), scales], dim=-1)
    return {"qweight": pack(tiles.flatten(), 4), "scales_zeros": pairs.flatten(1)}
