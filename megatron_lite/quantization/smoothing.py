"""Chooses a site's shift and scales, by the error that rounding would then leave in its readers' outputs.

A channel's scale is `a^strength / w^(1 - strength)`, for its activations' size a and its weights' size w (SmoothQuant,
arXiv 2211.10438). With weights alone, a is the root mean square, which makes the scales activation-aware (AWQ, arXiv
2306.00978). After the best single strength, the channels are clustered by a, and each cluster searches its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.convert.compressed.schemes import Scheme
from megatron_lite.quantization.rounding import round_activations, round_to_nearest
from megatron_lite.quantization.sites import Site
from megatron_lite.quantization.statistics import Statistics

_STRENGTHS = [step / 10 for step in range(1, 11)]
_NUDGES = (-0.2, -0.1, -0.05, 0.05, 0.1, 0.2)
_PIECES = 3
_MOST_SCALE = 2.0**12
# A candidate must win by this share, so that the order of a sum never decides.
_MARGIN = 1e-3


class Smoothing(NamedTuple):
    """`strengths` has one for each cluster, from the smallest channels up; or none, if no scale helps."""

    shift: Tensor
    scale: Tensor
    strengths: tuple[float, ...]
    error: float


@dataclass(frozen=True)
class _Objective:
    """Rounding errors are nearly independent, so each adds its square times its partner's. It works in fp32."""

    scheme: Scheme
    weight: Tensor
    sample: Tensor
    importance: Tensor
    ranges: Tensor
    mean_squares: Tensor

    def __call__(self, scale: Tensor) -> float:
        scale = scale.float()
        weight = self.weight * scale
        error = (round_to_nearest(weight, self.scheme.weights) - weight).square_().sum(0) @ (
            self.mean_squares / scale.square()
        )
        if grid := self.scheme.activations:
            x = self.sample / scale
            largest = (self.ranges / scale).max() if grid.strategy == "tensor" else x.abs().amax(1, keepdim=True)
            squares = (round_activations(x, largest / grid.reach, grid) - x).square_()
            error += self.importance @ squares @ weight.square().sum(0)
        return float(error)


def choose_smoothing(
    site: Site, statistics: Statistics, weight: Tensor, scheme: Scheme, shift: bool, smooth: bool
) -> Smoothing:
    """`weight` has the rows of all the site's quantised readers."""
    shifts = [torch.zeros_like(statistics.sums)]
    if shift and not site.no_shift and statistics.mass:
        shifts.append(site.pooled(statistics.sums / statistics.mass, "mean"))
        if scheme.activations:
            shifts.append((site.pooled(statistics.high, "amax") - site.pooled(-statistics.low, "amax")) / 2)
    best, *others = (_search(site, statistics, weight, scheme, candidate, smooth) for candidate in shifts)
    for other in others:
        best = _better(best, other)
    return best


def _better(best: Smoothing, other: Smoothing) -> Smoothing:
    return other if other.error < best.error * (1 - _MARGIN) else best


def _search(
    site: Site, statistics: Statistics, weight: Tensor, scheme: Scheme, shift: Tensor, smooth: bool
) -> Smoothing:
    ranges = statistics.ranges(shift)
    mean_squares = statistics.mean_squares(shift)
    importance = statistics.sample_importance / statistics.sample_importance.sum()
    tensors = (weight, statistics.sample - shift, importance, ranges, mean_squares)
    objective = _Objective(scheme, *(tensor.float() for tensor in tensors))
    best = Smoothing(shift, torch.ones_like(shift), (), objective(torch.ones_like(shift)))

    if scheme.activations:
        sizes = site.pooled(ranges, "amax"), site.pooled(weight.abs().amax(0), "amax")
    else:
        sizes = site.pooled(mean_squares, "mean").sqrt(), site.pooled(weight.square().mean(0), "mean").sqrt()
    # A channel that is always zero, or that nothing reads, keeps a scale of 1.
    alive = (sizes[0] > 1e-12 * sizes[0].max()) & (sizes[1] > 1e-12 * sizes[1].max())
    if not (smooth and alive.any()):
        return best
    of_inputs, of_weights = (torch.where(alive, size.log() - size[alive].log().mean(), 0) for size in sizes)
    pieces = _cluster(of_inputs)

    def candidate(strengths: tuple[float, ...]) -> Smoothing:
        strength = shift.new_tensor(strengths)[pieces]
        scale = (strength * of_inputs - (1 - strength) * of_weights).exp().clamp(1 / _MOST_SCALE, _MOST_SCALE)
        return Smoothing(shift, scale, strengths, objective(scale))

    for strength in _STRENGTHS:
        best = _better(best, candidate((strength,) * _PIECES))
    for piece in reversed(range(len(best.strengths))):
        start = best.strengths
        for nudge in _NUDGES:
            best = _better(best, candidate((*start[:piece], round(start[piece] + nudge, 2), *start[piece + 1 :])))
    return best


def _cluster(values: Tensor) -> Tensor:
    """k-means in one dimension, from evenly spaced centres, so that it has no seed."""
    centres = torch.linspace(0, 1, _PIECES, dtype=values.dtype, device=values.device) * (values.max() - values.min())
    centres += values.min()
    for _ in range(10):
        nearest = torch.bucketize(values, (centres[1:] + centres[:-1]) / 2)
        centres = centres.scatter_reduce(0, nearest, values, "mean", include_self=False)
    return nearest
