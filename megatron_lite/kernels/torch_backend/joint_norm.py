"""One RMSNorm over all of a token's query heads, another over its key heads, and then RoPE, in torch.

`qkv` is a contiguous `[s, b, Q|K|V heads, d]`. `squares` and `projections` are `[s * b, Q|K]`: sums over a token's
channels. On several ranks the caller sums the ranks' terms, and on one it passes None for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.operands import JointNorm, Rotary
from megatron_lite.kernels.precision import widen
from megatron_lite.kernels.torch_backend.rotary import rotate


def _queries_and_keys(qkv: Tensor, norm: JointNorm) -> list[Tensor]:
    """Each as `[s * b, channels]`."""
    q, k, _ = qkv.split([norm.heads, norm.kv_heads, norm.kv_heads], dim=2)
    return [widen(x).flatten(2).flatten(0, 1) for x in (q, k)]


def _inverse_deviation(squares: Tensor, weight: Tensor, norm: JointNorm) -> Tensor:
    return (squares / (norm.ranks * len(weight)) + norm.eps).rsqrt().unsqueeze(1)


def _scale(weight: Tensor, norm: JointNorm) -> Tensor:
    return widen(weight) + 1 if norm.zero_centered else widen(weight)


def _before_rotation(grad: Tensor, rotary: Rotary) -> Tensor:
    return rotate(widen(grad), rotary, inverse=True).flatten(2).flatten(0, 1)


def joint_norm_squares(qkv: Tensor, norm: JointNorm) -> Tensor:
    return torch.stack([x.square().sum(1) for x in _queries_and_keys(qkv, norm)], dim=1)


def joint_norm_forward(
    qkv: Tensor, weights: tuple[Tensor, Tensor], squares: Tensor | None, rotary: Rotary, norm: JointNorm
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and the `squares`."""
    if squares is None:
        squares = joint_norm_squares(qkv, norm)
    outs = []
    for x, weight, total in zip(_queries_and_keys(qkv, norm), weights, squares.unbind(1), strict=True):
        normed = (x * _inverse_deviation(total, weight, norm)).mul_(_scale(weight, norm))
        outs.append(rotate(normed.view(*qkv.shape[:2], -1, qkv.shape[3]), rotary, inverse=False).to(qkv.dtype))
    return outs[0], outs[1], squares


def joint_norm_projections(
    grads: tuple[Tensor, ...],
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    squares: Tensor,
    rotary: Rotary,
    norm: JointNorm,
) -> Tensor:
    """The dot product of the standardized heads with their gradient. `grads` are those of Q, K and V."""
    projections = []
    for part, (x, weight) in enumerate(zip(_queries_and_keys(qkv, norm), weights, strict=True)):
        along_x = (_before_rotation(grads[part], rotary).mul_(x) @ _scale(weight, norm)).unsqueeze(1)
        projections.append(along_x * _inverse_deviation(squares[:, part], weight, norm))
    return torch.cat(projections, dim=1)


def joint_norm_backward(
    grads: tuple[Tensor, ...],
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    squares: Tensor,
    projections: Tensor | None,
    rotary: Rotary,
    norm: JointNorm,
    targets: tuple[Tensor, ...],
) -> Tensor:
    """The gradient of `qkv`, flattened as `[s, b, Q|K|V]`. Those of the weights are added to `targets`, if any."""
    if projections is None:
        projections = joint_norm_projections(grads, qkv, weights, squares, rotary, norm)
    grad_qkv = torch.empty_like(qkv)
    outs = grad_qkv.split([norm.heads, norm.kv_heads, norm.kv_heads], dim=2)
    for part, (x, weight) in enumerate(zip(_queries_and_keys(qkv, norm), weights, strict=True)):
        rstd = _inverse_deviation(squares[:, part], weight, norm)
        unit = x * rstd
        grad = _before_rotation(grads[part], rotary)
        if targets:
            targets[part].add_((grad * unit).sum(0))
        along = projections[:, part, None] / (norm.ranks * len(weight))
        grad.mul_(_scale(weight, norm)).addcmul_(unit, along, value=-1)
        outs[part].copy_(grad.mul_(rstd).view(outs[part].shape))
    outs[2].copy_(grads[2])
    return grad_qkv.flatten(2)
