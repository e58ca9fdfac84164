"""Counts and stable sorts in torch."""

import torch
from torch import Tensor


def _places(keys: Tensor) -> Tensor:
    order = keys.flatten().argsort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device)).view(keys.shape)


def count_by_sample(keys: Tensor, bins: int) -> Tensor:
    # `bincount` would wait for the device, to learn the largest key.
    by_sample = keys.transpose(0, 1).flatten(1)
    return keys.new_zeros(len(by_sample), bins).scatter_add_(1, by_sample, torch.ones_like(by_sample))


def sorted_places(keys: Tensor, counts: Tensor) -> Tensor:
    flat = keys.flatten()
    counts.view(-1).zero_().scatter_add_(0, flat, torch.ones_like(flat))
    return _places(keys)


def regroup(received: Tensor, rows: int) -> tuple[Tensor | None, Tensor, Tensor]:
    sources, experts = received.shape
    places = None
    if sources > 1 and experts > 1:
        owners = torch.arange(experts, device=received.device).repeat(sources)
        places = _places(owners.repeat_interleave(received.flatten(), output_size=rows)).unsqueeze(1)
    totals = received.sum(0)
    return places, totals, totals.cumsum(0, dtype=torch.int32)
