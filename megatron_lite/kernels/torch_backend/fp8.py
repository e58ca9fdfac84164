"""Casts to FP8 in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.operands import FP8_TILE, Fp8Matrix, Fp8Scaling

_MANTISSA = 0x007FFFFF
_EXPONENT = 0x7F800000


def _scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two that brings `largest` into range, so nothing is clamped. Zeros get the least of all."""
    bits = (largest * (1 / torch.finfo(dtype).max)).view(torch.int32)
    return ((bits + _MANTISSA) & _EXPONENT).clamp_(min=_MANTISSA + 1).view(torch.float32)


def cast_to_fp8(matrix: Tensor, *, dtype: torch.dtype, scaling: Fp8Scaling) -> Fp8Matrix:
    result = Fp8Matrix.empty(matrix, dtype, scaling)
    rows, width = result.values.shape
    tile_rows, tile_width = {
        Fp8Scaling.TENSOR: (rows, width),
        Fp8Scaling.ROW_TILES: (1, FP8_TILE),
        Fp8Scaling.SQUARE_TILES: (FP8_TILE, FP8_TILE),
    }[scaling]
    padded = F.pad(matrix.detach().float(), (0, -width % tile_width, 0, rows - len(matrix) + -rows % tile_rows))
    tiles = padded.unflatten(1, (-1, tile_width)).unflatten(0, (-1, tile_rows))
    scales = _scale_for(tiles.abs().amax((1, 3)), dtype)
    result.scales[:, : scales.shape[1]] = scales
    result.values.copy_((tiles / scales[:, None, :, None]).reshape(padded.shape)[:rows, :width])
    return result


def transpose_fp8(matrix: Fp8Matrix) -> Fp8Matrix:
    """Of a weight. Its tiles are square, so no value is rounded again."""
    result = Fp8Matrix.empty(matrix.values.t(), matrix.values.dtype, matrix.scaling)
    result.values.copy_(matrix.values.t())
    result.scales[:, : len(matrix.scales)] = matrix.scales.t()[: len(result.scales)]
    return result
