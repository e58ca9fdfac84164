"""Values to codes: to the nearest, or with each error passed on to the weights that are still free."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.comm import Group, autograd
from megatron_lite.convert.compressed.schemes import Grid, Quantized

# Added to the diagonal of X^T X, as a share of itself, since calibration never shows every direction.
_DAMPING = 0.02
_BLOCK = 64
_CLIPS = [1.05 - step / 40 for step in range(15)]


def round_activations(x: Tensor, scale: Tensor, grid: Grid) -> Tensor:
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    return grid.codes(x / scale).mul_(scale)


def _grouped(weight: Tensor, grid: Grid) -> Tensor:
    return weight.unflatten(1, (-1, grid.group_size or weight.shape[1]))


def round_to_nearest(weight: Tensor, grid: Grid) -> Tensor:
    groups = _grouped(weight, grid)
    return round_activations(groups, groups.abs().amax(2, keepdim=True) / grid.reach, grid).flatten(1)


def stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """As the file will hold it, and never zero. Codes are chosen for this value."""
    return scale.to(dtype).clamp(min=torch.finfo(torch.float16).smallest_normal / 2**10).to(scale.dtype)


def _scales(weight: Tensor, energy: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """With 16 levels it pays to clip a group's largest weights. `energy` is each column's mean square input."""
    groups = _grouped(weight, grid)
    widest = groups.abs().amax(2, keepdim=True) / grid.reach
    if grid.bits > 4:
        return stored_scale(widest, dtype).squeeze(2)
    candidates = torch.stack([stored_scale(widest * clip, dtype) for clip in _CLIPS])
    weights = energy.view(groups.shape[1:])
    errors = [((round_activations(groups, scale, grid) - groups).square_() * weights).sum(2) for scale in candidates]
    return candidates.squeeze(3).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def quantize_weight(weight: Tensor, gram: Tensor, grid: Grid, dtype: torch.dtype, group: Group) -> Quantized:
    """Minimises the error of the output on inputs with X^T X = `gram` (GPTQ, arXiv 2210.17323).

    The rows are independent, so the ranks share them out. The columns with the largest inputs go first, while the
    most others can make up for them. Scales are fixed beforehand, so the stored order stays the plain one.
    """
    rows = F.pad(weight, (0, 0, 0, -len(weight) % group.size())).chunk(group.size())[group.rank()]
    energy = gram.diagonal()
    energy = energy + 1e-6 * energy.mean() if energy.any() else torch.ones_like(energy)
    scales = _scales(rows, energy, grid, dtype)
    order = energy.float().argsort(descending=True, stable=True)
    # The upper Cholesky factor of the inverse is the inverse of the factor in reverse order.
    # Each step replaces the matrix before it, since these are the largest tensors of all.
    backwards = order.flip(0)
    gram = gram[backwards.unsqueeze(1), backwards]
    gram.diagonal().copy_(energy[backwards] * (1 + _DAMPING))
    gram = torch.linalg.cholesky(gram)
    spread = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    torch.linalg.solve_triangular(gram, spread, upper=False, out=spread)
    del gram
    spread = spread.flip(0, 1)
    spread /= spread.diagonal().clone().unsqueeze(1)

    columns = rows.t()[order]
    steps = scales.t()[order // (grid.group_size or len(order))]
    codes = torch.empty_like(columns)
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        for index in range(start, stop):
            codes[index] = grid.codes(columns[index] / steps[index])
            error = columns[index].addcmul_(codes[index], steps[index], value=-1)
            columns[index + 1 : stop].addr_(spread[index, index + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].t(), columns[start:stop], alpha=-1)
    own = codes[order.argsort()].t(), scales
    whole_codes, whole_scales = (autograd.gather_from(part.contiguous(), group)[: len(weight)] for part in own)
    return Quantized(whole_codes, whole_scales)
