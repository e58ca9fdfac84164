"""Muon: momentum, with each matrix's singular values pushed towards 1 by a Newton-Schulz iteration."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatron_lite.optim.rules.rule import UpdateRule

Coefficients = tuple[float, float, float]

# A step takes each singular value s to a s + b s^3 + c s^5. More steps than rows start from the first row again.
_COEFFICIENTS: dict[str, list[Coefficients]] = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
# An expert that has seen no token has no momentum to normalise.
_SMALLEST_NORM = 1e-7


class Muon(UpdateRule):
    whole_matrices = True

    def state_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"muon_momentum": shape}

    def direction(self, gradient: Tensor, state: Mapping[str, Tensor], step: Tensor) -> Tensor:
        config = self.config
        momentum = state["muon_momentum"].lerp_(gradient, 1 - config.muon_momentum)
        update = gradient.lerp_(momentum, config.muon_momentum) if config.muon_nesterov else momentum
        table = _COEFFICIENTS[config.muon_coefficient_type]
        coefficients = [table[index % len(table)] for index in range(config.muon_num_ns_steps)]
        in_bf16 = config.muon_fp32_matmul_prec == "medium" and gradient.dtype == torch.float32
        orthogonal = orthogonalize(update, coefficients, torch.bfloat16 if in_bf16 else gradient.dtype)
        return gradient.copy_(orthogonal).mul_(self._scale(*gradient.shape[1:]))

    def _scale(self, outputs: int, inputs: int) -> float:
        squares = {
            "spectral": max(outputs, inputs),
            "shape_scaling": max(1, outputs / inputs),
            "unit_rms_norm": outputs / inputs,
        }
        return math.sqrt(squares[self.config.muon_scale_mode]) * self.config.muon_extra_scale_factor


def orthogonalize(matrices: Tensor, coefficients: Sequence[Coefficients], dtype: torch.dtype) -> Tensor:
    """Of a stack `[n, rows, columns]`, with the products in `dtype`."""
    # Row by row, since on a CPU one fp32 sum over millions of elements is inexact.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    x = (matrices / norms.clamp_(min=_SMALLEST_NORM)).to(dtype)
    is_tall = x.shape[1] > x.shape[2]
    if is_tall:  # The Gram matrix is then the smaller one.
        x = x.mT
    for a, b, c in coefficients:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
