"""Carries tokens to their experts and back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite import kernels, readback
from megatron_lite.comm import ParallelContext, autograd


def _sorted_places(keys: Tensor) -> Tensor:
    """Where each element lands in a stable sort."""
    order = keys.flatten().argsort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device)).view_as(keys)


class Dispatch:
    """The route of one forward pass: `[n, h] -> all-to-all -> rows grouped by local expert`, and back.

    A token goes to every rank that holds a slice of one of its experts, and the slices' results are
    summed on return. So one exchange over ETP x EP serves both axes. Reading the counts, once, is the
    layer's only host sync.
    """

    def __init__(self, experts: Tensor, num_experts: int, context: ParallelContext) -> None:
        """`experts` is `[n, k]`."""
        self._group, self._slices = context.group("etp", "ep"), context.layout.etp
        ranks, local = self._group.size(), num_experts // context.layout.ep
        # Destinations are numbered by rank, then by local expert.
        first_slice = experts // local * (self._slices * local) + experts % local
        offsets = torch.arange(0, self._slices * local, local, device=experts.device)
        destinations = (first_slice.unsqueeze(-1) + offsets).flatten(1)
        self._slots = _sorted_places(destinations)

        counts = destinations.new_zeros(2, ranks, local)
        counts[0].view(-1).scatter_add_(0, destinations.flatten(), torch.ones_like(destinations).flatten())
        self._group.all_to_all(counts[1], counts[0], [1] * ranks, [1] * ranks)
        sent, received = _read_counts(counts, destinations.numel())
        self._sent, self._received = [sum(row) for row in sent], [sum(row) for row in received]
        self.groups = kernels.RowGroups([sum(column) for column in zip(*received, strict=True)], counts[1].sum(0))

        # Rows arrive by source, and the experts want them by expert.
        self._regroup = None
        if ranks > 1 and local > 1:
            owners = torch.arange(local, device=experts.device).repeat(ranks)
            arrivals = owners.repeat_interleave(counts[1].flatten(), output_size=sum(self._received))
            self._regroup = _sorted_places(arrivals).unsqueeze(1)

    def send(self, x: Tensor) -> Callable[[], Tensor]:
        """Launch the exchange, and return the function that waits for the rows."""
        wait = autograd.start_all_to_all(kernels.permute(x, self._slots), self._group, self._received, self._sent)
        regroup = self._regroup
        return wait if regroup is None else lambda: kernels.permute(wait(), regroup)

    def collect(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's sum of its experts' results, times `weights` `[n, k]`."""
        if self._regroup is not None:
            rows = kernels.combine(rows, self._regroup, None)
        rows = autograd.all_to_all(rows, self._group, self._sent, self._received)
        weights = weights.unsqueeze(-1).expand(-1, -1, self._slices).flatten(1)
        return kernels.combine(rows, self._slots, weights)


def _read_counts(counts: Tensor, rows: int) -> list[list[list[int]]]:
    if not counts.is_meta:
        return readback.read(counts, "expert counts", rows=rows)
    # The meta device has no values, so assume even loads.
    even = (rows + torch.arange(counts[0].numel(), device="cpu")) // counts[0].numel()
    return [even.view(counts[0].shape).tolist()] * 2
