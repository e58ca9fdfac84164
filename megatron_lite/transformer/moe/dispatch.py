"""Carries tokens to their experts and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_lite import kernels, readback
from megatron_lite.comm import ParallelContext, autograd
from megatron_lite.kernels import sorting


class Dispatch:
    """The route of one forward pass: `[n, h] -> all-to-all -> rows grouped by local expert`, and back.

    A token goes to every rank that holds a slice of one of its experts, and the slices' results are
    summed on return. So one exchange over ETP x EP serves both axes. Reading the counts, once, is the
    layer's only host sync.
    """

    def __init__(self, x: Tensor, experts: Tensor, num_experts: int, context: ParallelContext) -> None:
        """Launch the exchange of the tokens `x` `[n, h]`, whose `experts` are `[n, k]`."""
        self._group = context.group("etp", "ep")
        self._slices = context.layout.etp
        ranks = self._group.size()
        self.crosses_ranks = ranks > 1
        local = num_experts // context.layout.ep

        # The rows that this rank sends to each rank's experts, then those that it receives from each rank.
        counts = experts.new_empty(2, ranks, local)
        outgoing, incoming = counts.unbind()
        destinations = _destinations(experts, num_experts, local, self._slices)
        self._slots = sorting.sorted_places(destinations, outgoing, like=x)
        self._group.all_to_all(incoming, outgoing, [1] * ranks, [1] * ranks)
        finish_reading = _start_reading(counts, destinations.numel())
        # Queued behind the transfer, this keeps the device busy while the host waits and then launches the exchange.
        rows = kernels.permute(x, self._slots)
        sent, received = finish_reading()

        self._sent = [sum(row) for row in sent]
        self._received = [sum(row) for row in received]
        self._wait = autograd.start_all_to_all(rows, self._group, self._received, self._sent)

        # Rows arrive by source, and the experts want them by expert.
        self._regroup, totals, ends = sorting.regroup(incoming, sum(self._received), like=x)
        sizes = [sum(column) for column in zip(*received, strict=True)]
        self.groups = kernels.RowGroups(sizes, totals, known_ends=ends)

    @contextmanager
    def travelling(self) -> Iterator[None]:
        """Surrounds what is computed between `send_back` and `combine`.

        torch ends a recompute by raising, once it has all that backward needs. Where the routed experts and all before
        them are frozen, that happens in here, and the exchange must not be left in flight.
        """
        try:
            yield
        except Exception:
            self._wait()
            raise

    def arrived(self) -> Tensor:
        """Wait for the rows, which `groups` describes. Call this once."""
        rows = self._finish_exchange()
        return rows if self._regroup is None else kernels.permute(rows, self._regroup)

    def send_back(self, rows: Tensor) -> None:
        """Launch the exchange of the experts' results."""
        if self._regroup is not None:
            rows = kernels.combine(rows, self._regroup, None)
        self._wait = autograd.start_all_to_all(rows, self._group, self._sent, self._received)

    def combine(self, weights: Tensor) -> Tensor:
        """Wait for the results, and sum each token's with its `weights` `[n, k]`. Call this once."""
        if self._slices > 1:
            weights = weights.unsqueeze(-1).expand(-1, -1, self._slices).flatten(1)
        return kernels.combine(self._finish_exchange(), self._slots, weights)

    def collect(self, rows: Tensor, weights: Tensor) -> Tensor:
        """`send_back` and `combine` in one call, as the first release had them."""
        self.send_back(rows)
        return self.combine(weights)

    def _finish_exchange(self) -> Tensor:
        rows = self._wait()
        # With one rank, that function holds the rows, which need not outlive their use.
        del self._wait
        return rows


def _destinations(experts: Tensor, num_experts: int, local: int, slices: int) -> Tensor:
    """`[n, k] -> [n, k * slices]`: each slice of each expert, numbered by rank and then by local expert."""
    if slices == 1:
        return experts
    numbers = torch.arange(num_experts * slices, device=experts.device).view(-1, slices, local)
    return numbers.transpose(1, 2).reshape(num_experts, slices)[experts].flatten(1)


def _start_reading(counts: Tensor, rows: int) -> Callable[[], list[list[list[int]]]]:
    if not counts.is_meta:
        return readback.start_read(counts, "expert counts", rows=rows)
    # The meta device has no values, so assume even loads.
    even = (rows + torch.arange(counts[0].numel(), device="cpu")) // counts[0].numel()
    return lambda: [even.view(counts[0].shape).tolist()] * 2
