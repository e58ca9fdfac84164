"""The products of a linear layer's forward pass and of its input's gradient, with both operands in FP8.

The weight's gradient keeps its 16-bit operands. It sums over tokens, so tiles along that sum would follow the
micro-batches, and torch's scaled product cannot add into the fp32 gradient.

A scale follows from the values that it covers. So there is no history to save, and recompute repeats the forward pass.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.errors import ConfigError
from megatron_lite.kernels import gemm
from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.fp8 import weights
from megatron_lite.kernels.library import Library
from megatron_lite.kernels.operands import FP8_ROWS, FP8_TILE, Fp8Matrix, Fp8Scaling, RowGroups
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.unrecorded import unrecorded

_VALUES = torch.float8_e4m3fn


@cache
def with_fp8_products(library: Library, fp8_format: str, recipe: str, device: torch.device) -> Library:
    if device.type == "cuda":
        _check_gpu(recipe, device)
    products = _Products(
        rows=Fp8Scaling.ROW_TILES if recipe == "blockwise" else Fp8Scaling.TENSOR,
        weights=Fp8Scaling.SQUARE_TILES if recipe == "blockwise" else Fp8Scaling.TENSOR,
        gradient_type=torch.float8_e5m2 if fp8_format == "hybrid" else _VALUES,
    )
    return replace(
        library,
        linear=products.linear,
        linear_input_grad=products.linear_input_grad,
        grouped_linear=products.grouped_linear,
        grouped_linear_input_grad=products.grouped_linear_input_grad,
    )


def _check_gpu(recipe: str, device: torch.device) -> None:
    capability = torch.cuda.get_device_capability(device)
    name = torch.cuda.get_device_name(device)
    if torch.version.hip or capability < (8, 9):
        raise ConfigError(f"FP8 needs one of NVIDIA's GPUs from Ada on, but this is {name}. Drop --fp8-format.")
    if recipe == "blockwise" and capability[0] != 9:
        raise ConfigError(f"torch has blockwise FP8 for Hopper only, but this is {name}. Use --fp8-recipe tensorwise.")


@dataclass(frozen=True, kw_only=True)
class _Products:
    """`rows` and `weights` say how each is scaled."""

    rows: Fp8Scaling
    weights: Fp8Scaling
    gradient_type: torch.dtype

    @unrecorded
    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        *,
        expert: int | None = None,
    ) -> Tensor:
        return self._product(x, _VALUES, self._weight(weight, expert), bias, out)

    @unrecorded
    def linear_input_grad(
        self, grad: Tensor, weight: Tensor, out: Tensor | None = None, *, expert: int | None = None
    ) -> Tensor:
        # A GPU needs the weight transposed here. To keep that as well would double what the copies hold.
        transposed = backend_for(grad).transpose_fp8(self._weight(weight, expert))
        return self._product(grad, self.gradient_type, transposed, None, out)

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups) -> Tensor:
        out = x.new_empty(len(x), weight.shape[1])
        for expert, rows in groups.occupied():
            self.linear(x[rows], weight, None if bias is None else bias[expert], out[rows], expert=expert)
        return out

    def grouped_linear_input_grad(self, grad: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
        out = grad.new_empty(len(grad), weight.shape[2])
        for expert, rows in groups.occupied():
            self.linear_input_grad(grad[rows], weight, out[rows], expert=expert)
        return out

    def _weight(self, weight: Tensor, expert: int | None) -> Fp8Matrix:
        # The config's checks know only the built-in layers. Here the rows of zeros would become further outputs.
        outputs, inputs = weight.shape[-2:]
        if outputs % FP8_ROWS or inputs % FP8_ROWS:
            raise ConfigError(
                f"--fp8-format needs each rank's widths in multiples of {FP8_ROWS}, but a linear layer has "
                f"{inputs} inputs and {outputs} outputs. Change them, or drop --fp8-format."
            )
        cast = partial(backend_for(weight).cast_to_fp8, dtype=_VALUES, scaling=self.weights)
        return weights.quantized(weight, expert, cast)

    def _product(
        self, x: Tensor, dtype: torch.dtype, right: Fp8Matrix, bias: Tensor | None, out: Tensor | None
    ) -> Tensor:
        """`x @ right.T + bias`."""
        rows = x.reshape(-1, x.shape[-1])
        shape = (*x.shape[:-1], len(right.values))
        if not len(rows):
            return x.new_empty(shape) if out is None else out
        left = backend_for(x).cast_to_fp8(rows, dtype=dtype, scaling=self.rows)
        product = scaled_product(left, right, bias, x.dtype)[: len(rows)].view(shape)
        # Detached, since autograd forbids writing to a view that a custom function returns.
        return product.data if out is None else out.copy_(product)


def scaled_product(left: Fp8Matrix, right: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`left @ right.T + bias`, summed in at least fp32."""
    if not left.values.is_cuda or dtype == torch.float64:
        # torch's product takes no tiles on a CPU. The scales are powers of two, so widening rounds nothing.
        wide = compute_dtype(dtype)
        return gemm.linear(widened(left, wide), widened(right, wide), None if bias is None else bias.to(wide)).to(dtype)
    if left.scaling is Fp8Scaling.TENSOR:
        kinds = F.ScalingType.TensorWise, F.ScalingType.TensorWise
    else:
        kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(
        left.values, right.values.t(), left.scales, kinds[0], right.scales.t(), kinds[1], bias=bias, output_dtype=dtype
    )


def widened(matrix: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    """The numbers that it stands for."""
    rows, width = matrix.values.shape
    scales = matrix.scales
    if matrix.scaling is Fp8Scaling.SQUARE_TILES:
        scales = scales.repeat_interleave(FP8_TILE, 0)[:rows]
    if matrix.scaling is not Fp8Scaling.TENSOR:
        scales = scales.repeat_interleave(FP8_TILE, 1)[:, :width]
    return matrix.values.to(dtype) * scales
