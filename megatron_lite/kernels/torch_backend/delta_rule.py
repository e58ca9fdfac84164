"""The parts of a gated delta net in torch: the convolution, the chunks' inverse and scan, and the gated norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.precision import widen


def _convolve(x: Tensor, taps: Tensor, places: Tensor | None) -> Tensor:
    """`taps` is `[lag, channels]`."""
    out = x * taps[0]
    for lag in range(1, min(len(taps), len(x))):
        out[lag:].addcmul_(_within_documents(x[:-lag], places, lag), taps[lag])
    return out


def _within_documents(pairs: Tensor, places: Tensor | None, lag: int) -> Tensor:
    """Row t stands for the tokens t and t + lag. It is zeroed if a document starts between them."""
    return pairs if places is None else pairs * (places[lag:] >= lag).unsqueeze(-1).to(pairs.dtype)


def _taps(weight: Tensor) -> Tensor:
    return widen(weight).flip(1).T.contiguous()


def convolution_forward(x: Tensor, weight: Tensor, places: Tensor | None) -> Tensor:
    return F.silu(_convolve(widen(x), _taps(weight), places), inplace=True).to(x.dtype)


def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, and of the weight in at least fp32."""
    wide, taps = widen(x), _taps(weight)
    grad = torch.ops.aten.silu_backward(widen(grad), _convolve(wide, taps, places))
    grad_x = grad * taps[0]
    grad_taps = torch.zeros_like(taps)
    grad_taps[0] = (grad * wide).sum((0, 1))
    for lag in range(1, min(len(taps), len(x))):
        later = _within_documents(grad[lag:], places, lag)
        grad_x[:-lag].addcmul_(later, taps[lag])
        grad_taps[lag] = (later * wide[:-lag]).sum((0, 1))
    return grad_x.to(x.dtype), grad_taps.flip(0).T


def invert_unit_lower(matrices: Tensor) -> Tensor:
    """The inverse of each matrix, taken to have ones on its diagonal and zeros above."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    # LAPACK works on columns, so the transposed problem needs no transposed copies.
    return torch.linalg.solve_triangular(matrices.mT, identity, upper=True, unitriangular=True).mT


def scan_chunks(
    rows: Tensor, readers: Tensor, writers: Tensor, kept: Tensor, state: Tensor, added: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """For each chunk n in turn: `rows[n] += readers[n] S`, in place; `S = kept[n] S + writers[n]^T rows[n] + added[n]`.

    Returns the S that each chunk met, and the last one. All tensors are contiguous, and `...` are the heads.

    Args:
        rows: `[n, ..., chunk, dv]`.
        readers, writers: `[n, ..., chunk, dk]`.
        kept: `[n, ...]`.
        state: `[..., dk, dv]`.
        added: `[n, ..., dk, dv]`.
        reverse: Start from the last chunk.
    """
    count, shape = len(rows), state.shape[-2:]
    states = state.new_empty(*rows.shape[:-2], *shape)
    last = state.new_empty(state.shape)
    order = range(count)[::-1] if reverse else range(count)
    met = states.view(count, -1, *shape).unbind()
    following = [*(met[n] for n in order[1:]), last.view(-1, *shape)]
    rows, readers, writers = (x.view(count, -1, *x.shape[-2:]) for x in (rows, readers, writers))
    kept = kept.view(count, -1, 1, 1)
    met[order[0]].copy_(state.reshape(-1, *shape))
    for n, after in zip(order, following, strict=True):
        written = rows[n].baddbmm_(readers[n], met[n])
        if added is None:
            torch.mul(met[n], kept[n], out=after)
        else:
            torch.addcmul(added[n].view_as(after), met[n], kept[n], out=after)
        after.baddbmm_(writers[n].mT, written)
    return states, last


def _inverse_deviation(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    return F.silu(widen(gate)).mul_(wide).mul_(_inverse_deviation(wide, eps)).mul_(weight).to(x.dtype)


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, of the gate, and of the weight in at least fp32."""
    grad, wide, wide_gate, weight = widen(grad), widen(x), widen(gate), widen(weight)
    rstd = _inverse_deviation(wide, eps)
    normed = wide * rstd
    grad_gate = torch.ops.aten.silu_backward((grad * normed).mul_(weight), wide_gate)
    grad_scaled = F.silu(wide_gate).mul_(grad)
    products = grad_scaled * normed
    along = (products @ weight).unsqueeze(-1)
    grad_x = grad_scaled.mul_(weight).addcmul_(normed, along, value=-1 / x.shape[-1]).mul_(rstd)
    return grad_x.to(x.dtype), grad_gate.to(gate.dtype), products.flatten(0, -2).sum(0)
