"""LayerNorm and RMSNorm in torch."""

import torch
from torch import Tensor

from megatron_lite.kernels.precision import compute_dtype


def _scale(weight: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + 1 if zero_centered else weight.to(dtype)


def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The norm of the total, the total, and its rows' mean (None for RMSNorm) and 1 / deviation.

    The statistics have shape `[..., 1]`, and describe the total after its rounding.
    """
    total = x if residual is None else (x + residual).to(residual.dtype)
    dtype = compute_dtype(torch.promote_types(total.dtype, weight.dtype))
    wide, scale, width = total.to(dtype), _scale(weight, zero_centered, dtype), x.shape[-1]
    shift = None if bias is None else bias.to(dtype)
    if not rms:
        normed, mean, rstd = torch.native_layer_norm(wide, [width], scale, shift, eps)
        return normed.to(weight.dtype), total, mean, rstd
    rstd = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(width).add_(eps).rsqrt_()
    normed = (wide * rstd).mul_(scale)
    if shift is not None:
        normed += shift
    return normed.to(weight.dtype), total, None, rstd


def norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    zero_centered: bool,
    *,
    targets: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the total (with `grad_total` added), the weight and the bias.

    Given `targets`, the last two are added to those instead, unrounded. If there are none, they are not computed.
    """
    trains = targets is None or len(targets) > 0
    dtype, width = rstd.dtype, total.shape[-1]
    grad, scale = grad.to(dtype).contiguous(), _scale(weight, zero_centered, dtype)
    grad_x, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
        grad,
        total.to(dtype),
        [width],
        rstd.new_zeros(rstd.shape) if mean is None else mean,
        rstd.contiguous(),
        scale,
        None if bias is None else bias.to(dtype),
        [True, trains, trains and bias is not None],
    )
    if mean is None:
        # ATen fuses no RMSNorm on a CPU. LayerNorm's backward at a mean of zero differs from it only by
        # subtracting rstd * mean(grad * scale) from each row, and undoing that is cheaper than unfusing.
        grad_x += (grad @ scale).unsqueeze(-1).mul_(rstd).div_(width)
    if grad_total is not None:
        grad_x += grad_total
    if targets is None:
        return grad_x.to(total.dtype), grad_weight.to(weight.dtype), None if bias is None else grad_bias.to(bias.dtype)
    for target, gradient in zip(targets, (grad_weight, grad_bias), strict=False):
        target += gradient
    return grad_x.to(total.dtype), None, None
