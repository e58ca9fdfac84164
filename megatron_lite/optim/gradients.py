"""Collects gradients in the buckets, and sums them over ranks behind the last backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megatron_lite.comm import Work
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.weight_gradient import attach_sink
from megatron_lite.optim.buckets import Bucket

Task = Callable[[], object]


@dataclass
class _PassState:
    """Shared by all parameters, and not thread-local: on a GPU, backward may have a thread of its own."""

    last: bool = False
    early_forward: bool = False
    deferred: list[Task] | None = None

    def run(self, task: Task) -> None:
        if self.deferred is None:
            task()
        else:
            self.deferred.append(task)


@dataclass
class _Sink:
    """Layers find this on their parameter, as `grad_sink`, and add to `target` in place."""

    target: Tensor
    state: _PassState
    untracked: Tensor | None = None

    @property
    def stand_in(self) -> Tensor | None:
        return self.untracked if self.state.early_forward else None

    @property
    def deferring(self) -> bool:
        return self.state.deferred is not None

    def submit(self, accumulate: Callable[[Tensor], object]) -> None:
        deferred = self.state.deferred
        if deferred is None:
            accumulate(self.target)
        else:
            deferred.append(partial(accumulate, self.target))


class GradientReducer:
    """Buckets are launched in index order, never as they happen to be ready, so all ranks agree."""

    def __init__(self, buckets: Sequence[Bucket], overlap: bool = True, wire_dtype: torch.dtype | None = None) -> None:
        self._buckets, self._overlap, self._wire_dtype = buckets, overlap, wire_dtype
        self._state = _PassState()
        self._launched: list[Work] = []
        self._unready: list[set[int]] = []
        self._nodes = []
        # Autograd's nodes hide their hooks from the garbage collector, so a hook must not own the reducer.
        arrived = partial(GradientReducer._arrived, weakref.proxy(self))
        for index, bucket in enumerate(buckets):
            for place, member in enumerate(bucket.members):
                target = bucket.view(bucket.grads, member)
                untracked = member.param.detach()
                attach_sink(untracked, _Sink(target, self._state))
                attach_sink(member.param, _Sink(target, self._state, untracked))
                # This node runs once per backward, after every use, even if each went straight to the sink.
                self._nodes.append(get_gradient_edge(member.param).node)
                self._nodes[-1].register_hook(partial(arrived, index, place, target))

    def start_step(self) -> None:
        for bucket in self._buckets:
            bucket.grads.zero_()
            if frozen := [member.spec.parts[0].name for member in bucket.members if not member.param.requires_grad]:
                raise ConfigError(
                    f"{frozen[0]} was frozen after the optimizer took it over, which would go on updating it. To train "
                    "part of a model, use --lora-rank."
                )
        self._launched = []
        self._unready = [set(range(len(bucket.members))) for bucket in self._buckets]

    @contextmanager
    def forward_pass(self, last: bool) -> Iterator[None]:
        """`last` says that this is a chunk's final micro-batch."""
        self._state.early_forward = not last
        try:
            yield
        finally:
            self._state.early_forward = False

    @contextmanager
    def backward_pass(self, last: bool, deferred: list[Task] | None) -> Iterator[None]:
        """`last` says that this is a chunk's final micro-batch. Weight work goes to `deferred` if given."""
        self._state.last, self._state.deferred = last and self._overlap, deferred
        try:
            yield
        finally:
            self._state.last, self._state.deferred = False, None

    def finish_step(self) -> None:
        """Afterwards each bucket's `owned` gradients are the sums."""
        while len(self._launched) < len(self._buckets):
            self._launch_next()
        for work in self._launched:
            work.wait()
        self._launched = []

    def _arrived(self, index: int, place: int, target: Tensor, *_: object) -> None:
        spec, param, _offset = self._buckets[index].members[place]
        if index < len(self._launched):
            raise RuntimeError(
                f"A gradient of {spec.parts[0].name} arrived after its bucket was reduced, so it is "
                "used in two backward passes of one micro-batch. Pass --no-overlap-grad-reduce."
            )
        if (grad := param.grad) is not None:
            target.add_(grad)
            param.grad = None
        if self._state.last and not spec.tied:
            self._state.run(partial(self._complete, index, place))

    def _complete(self, index: int, place: int) -> None:
        self._unready[index].discard(place)
        while len(self._launched) < len(self._buckets) and not self._unready[len(self._launched)]:
            self._launch_next()

    def _launch_next(self) -> None:
        bucket = self._buckets[len(self._launched)]
        narrow = self._wire_dtype is not None and bucket.group.size() > 1
        wire = bucket.grads.to(self._wire_dtype) if narrow else bucket.grads
        if bucket.sharded:
            work = bucket.group.reduce_scatter(wire[bucket.share], wire, async_op=True)
        else:
            work = bucket.group.all_reduce(wire, async_op=True)

        def widen() -> None:
            work.wait()
            bucket.grads[bucket.owned] = wire[bucket.owned]

        self._launched.append(Work(widen) if narrow else work)
