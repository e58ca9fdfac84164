"""Ring attention (Liu et al., 2023): each rank's keys and values visit every other rank in turn.

A rank attends to the shard that it has while the next one arrives, and merges the results by their logsumexps. In
backward the shards go round again. One hop behind each follows the sum of its gradients, in at least fp32, which ends
at its owner. A rank's early run hides the first hop of backward, and the rest of its own scores hide the last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_lite.kernels.attention.dense import DenseKernel, Gradients, State, fold_samples
from megatron_lite.kernels.attention.function import Kernel, RingExpansion
from megatron_lite.kernels.attention.merge import merge_
from megatron_lite.kernels.attention.ring_plan import RingPlan, Tile
from megatron_lite.kernels.precision import compute_dtype


class Ring:
    """A `Kernel` for this rank's shards of the keys and values, for one forward and its backward.

    It saves the output and each run's logsumexp, both over all keys.

    Args:
        own_kernels: One for each of the plan's runs. It saves its output, its logsumexp, and then a generator's state.
        tile_kernel: Gives the kernel of a tile, which takes the samples folded into the heads.
    """

    def __init__(
        self,
        plan: RingPlan,
        ring: RingExpansion,
        own_kernels: Sequence[Kernel],
        tile_kernel: Callable[[Tile], DenseKernel],
    ) -> None:
        self._plan = plan
        self._ring = ring
        self._own_kernels = own_kernels
        self._tile_kernel = tile_kernel
        # With dropout on a GPU, each call has drawn a mask of its own.
        self._own_states: list[State] = []
        self._tile_states: dict[tuple[int, int], State] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        q = q.contiguous()
        shards = self._visiting_shards(k, v)
        own_k, own_v = next(shards)
        out = q.new_empty(*q.shape[:3], v.shape[3], dtype=compute_dtype(q.dtype))
        own_lses = []
        for (rows, _, _), kernel in zip(self._plan.runs, self._own_kernels, strict=True):
            out[rows], (_, own_lse, *state) = kernel.forward(q[rows], own_k[rows], own_v[rows])
            own_lses.append(own_lse)
            self._own_states.append(tuple(state))
        by_run = self.logsumexps((out, *own_lses))
        lse = _joined(by_run)

        self._merge_tiles_(out, lse, q, own_k, own_v, hops=0)
        del own_k, own_v
        for hops, (keys, values) in enumerate(shards, 1):
            self._merge_tiles_(out, lse, q, keys, values, hops=hops)

        for run, run_lse in zip(self._plan.runs, by_run, strict=True):
            run_lse.copy_(lse[:, :, run.rows].permute(2, 0, 1))
        out = out.to(q.dtype)
        return out, (out, *own_lses)

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        by_run = zip(self._plan.runs, self._own_kernels, saved[1:], strict=True)
        return [kernel.logsumexps((saved[0][run.rows], lse))[0] for run, kernel, lse in by_run]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]) -> Gradients:
        q = q.contiguous()
        out = saved[0]
        lse = _joined(self.logsumexps(saved))
        precise = compute_dtype(q.dtype)
        grad_q = q.new_zeros(q.shape, dtype=precise)

        def own_run(index: int) -> tuple[Tensor, Tensor]:
            rows = self._plan.runs[index].rows
            run_grad, run_q, run_k, run_v = (x[rows].contiguous() for x in (grad, q, k, v))
            kept = out[rows], saved[1 + index], *self._own_states[index]
            share_q, share_k, share_v = self._own_kernels[index].backward(run_grad, run_q, run_k, run_v, kept)
            grad_q[rows].add_(share_q)
            return share_k, share_v

        def tiles(hops: int, keys: Tensor, values: Tensor) -> list[tuple[Tile, Tensor, Tensor]]:
            shares = []
            for index, tile in enumerate(self._plan.tiles[hops]):
                tile_lse = lse[tile.samples, :, tile.rows].flatten(0, 1).unsqueeze(0)
                share_q, share_k, share_v = self._tile_kernel(tile).backward(
                    _take(grad, tile, tile.rows),
                    _take(q, tile, tile.rows),
                    _take(keys, tile, tile.keys),
                    _take(values, tile, tile.keys),
                    _take(out, tile, tile.rows),
                    lse=tile_lse.flip(2) if tile.is_edge else tile_lse,
                    state=self._tile_states[hops, index],
                    causal=tile.is_edge,
                )
                _add_(grad_q, tile, tile.rows, share_q)
                shares.append((tile, share_k, share_v))
            return shares

        def add_shares_(sums: Tensor, shares: list[tuple[Tile, Tensor, Tensor]]) -> None:
            sum_k, sum_v = _unpack(sums, k, v)
            for tile, share_k, share_v in shares:
                _add_(sum_k, tile, tile.keys, share_k)
                _add_(sum_v, tile, tile.keys, share_v)

        shards = self._visiting_shards(k, v)
        next(shards)
        early = own_run(0)
        sums = _Relay(self._ring, k.new_zeros(k.numel() + v.numel(), dtype=precise))
        for hops, (keys, values) in enumerate(shards, 1):
            shares = tiles(hops, keys, values)
            add_shares_(sums.arrived(), shares)
            sums.pass_on()
            del shares, keys, values
        late = own_run(1)
        shares = tiles(0, k, v)

        add_shares_(sums.arrived(), shares)
        grad_k, grad_v = _unpack(sums.arrived(), k, v)
        for run, (share_k, share_v) in zip(self._plan.runs, (early, late), strict=True):
            grad_k[run.rows].add_(share_k)
            grad_v[run.rows].add_(share_v)
        return grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype)

    def _visiting_shards(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's keys and values, and then each other rank's. The next are on their way while one is in use."""
        relay = _Relay(self._ring, k.new_empty(k.numel() + v.numel()))
        for place, x in zip(_unpack(relay.arrived(), k, v), (k, v), strict=True):
            place.copy_(x)
        for hops in range(self._ring.ranks):
            shard = relay.arrived()
            if hops < self._ring.ranks - 1:
                relay.pass_on()
            yield _unpack(shard, k, v)

    def _merge_tiles_(self, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *, hops: int) -> None:
        for index, tile in enumerate(self._plan.tiles[hops]):
            inputs = _take(q, tile, tile.rows), _take(k, tile, tile.keys), _take(v, tile, tile.keys)
            part, part_lse, state = self._tile_kernel(tile).forward(*inputs, causal=tile.is_edge)
            self._tile_states[hops, index] = state
            if tile.is_edge:
                part = part.flip(1)
                part_lse = part_lse.flip(2)
            so_far = out[tile.rows, tile.samples].flatten(1, 2)
            merge_(so_far, lse[tile.samples, :, tile.rows].flatten(0, 1), part[0], part_lse[0])


class _Relay:
    """A message that goes round the ring, in two buffers that take turns.

    A new buffer for each hop would pile up: torch reuses none that NCCL had until the GPU has caught up with the host.
    """

    def __init__(self, ring: RingExpansion, first: Tensor) -> None:
        self._ring = ring
        self._newest = first
        self._other = torch.empty_like(first)
        self._wait: Callable[[], None] | None = None

    def arrived(self) -> Tensor:
        """The newest message. After the next `pass_on` it may still be read, and the one after that overwrites it."""
        if self._wait is not None:
            self._wait()
            self._wait = None
        return self._newest

    def pass_on(self) -> None:
        self._wait = self._ring.start_pass(self.arrived(), self._other)
        self._newest, self._other = self._other, self._newest


def _joined(logsumexps: list[Tensor]) -> Tensor:
    """The runs' `[run, b, heads]` as one contiguous `[b, heads, s]`."""
    return torch.cat([lse.permute(1, 2, 0) for lse in logsumexps], dim=2).contiguous()


def _unpack(flat: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """One message, as two views with the shapes of `k` and `v`."""
    return flat[: k.numel()].view(k.shape), flat[k.numel() :].view(v.shape)


def _take(x: Tensor, tile: Tile, tokens: slice) -> Tensor:
    """A tile's part of `[s, b, heads, d]`, as its kernel takes it."""
    part = x[tokens, tile.samples]
    return fold_samples(part.flip(0) if tile.is_edge else part)


def _add_(total: Tensor, tile: Tile, tokens: slice, share: Tensor) -> None:
    """The transpose of `_take`."""
    total[tokens, tile.samples].flatten(1, 2).add_(share[0].flip(0) if tile.is_edge else share[0])
