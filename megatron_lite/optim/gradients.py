"""Collects gradients in the buckets, and sums them over ranks behind the last backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from megatron_lite.comm import Work
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.weight_gradient import attach_sink
from megatron_lite.optim.buckets import Bucket
from megatron_lite.optim.layer_bucket import LayerBucket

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
    """Layers find this on their parameter, as `grad_sink`, and add to `target` in place.

    Attributes:
        find_target: A `LayerBucket` makes its buffer only when the first gradient arrives.
    """

    find_target: Callable[[], Tensor]
    state: _PassState
    untracked: Tensor | None = None

    @property
    def target(self) -> Tensor:
        return self.find_target()

    @property
    def stand_in(self) -> Tensor | None:
        return self.untracked if self.state.early_forward else None

    @property
    def deferring(self) -> bool:
        return self.state.deferred is not None

    def submit(self, accumulate: Callable[[Tensor], object]) -> None:
        if self.state.deferred is None:
            accumulate(self.find_target())
        else:
            self.state.deferred.append(lambda: accumulate(self.find_target()))


def _itself(target: Tensor) -> Tensor:
    return target


class GradientReducer:
    """Buckets are launched in index order, never as they happen to be ready, so all ranks agree.

    A `LayerBucket` is launched by `reduce_layer`, in every micro-batch. Beside those, the other buckets are small or
    tied, and wait for the step's end: their readiness could fall between different layers on different ranks.

    Attributes:
        recomputing: A layer has just run forward again. That hid the reduction before it, whose buffer can therefore
            be freed before the layer's own is made.
    """

    def __init__(self, buckets: Sequence[Bucket], overlap: bool = True, wire_dtype: torch.dtype | None = None) -> None:
        self._all_buckets = buckets
        self._layer_buckets = [bucket for bucket in buckets if isinstance(bucket, LayerBucket)]
        self._buckets = buckets = [bucket for bucket in buckets if not isinstance(bucket, LayerBucket)]
        self._overlap = overlap
        self._wire_dtype = wire_dtype
        self.recomputing = False
        self._in_flight: list[LayerBucket] = []
        self._complete_within_instance: list[LayerBucket] = []
        self._across_instances: dict[Bucket, Work] = {}
        self._state = _PassState()
        self._launched: list[Work] = []
        self._unready: list[set[int]] = []
        self._nodes: list[Node] = []
        # Autograd's nodes hide their hooks from the garbage collector, so a hook must not own the reducer.
        this = weakref.proxy(self)
        for index, bucket in enumerate(buckets):
            for place, member in enumerate(bucket.members):
                target = bucket.view(bucket.grads, member)
                arrived = partial(GradientReducer._arrived, this, index, place, target)
                self._attach(member.param, member.param.detach(), partial(_itself, target), arrived)
        for index, layer_bucket in enumerate(self._layer_buckets):
            for place, untracked in enumerate(layer_bucket.untracked_weights()):
                find_target = partial(GradientReducer._layer_target, this, index, place)
                arrived = partial(GradientReducer._arrived_in_layer, this, index, place)
                self._attach(layer_bucket.members[place].param, untracked, find_target, arrived)

    def _attach(
        self, param: Tensor, untracked: Tensor, find_target: Callable[[], Tensor], arrived: Callable[..., None]
    ) -> None:
        attach_sink(untracked, _Sink(find_target, self._state))
        attach_sink(param, _Sink(find_target, self._state, untracked))
        # This node runs once per backward, after every use, even if each went straight to the sink.
        node = get_gradient_edge(param).node
        node.register_hook(arrived)
        self._nodes.append(node)

    def start_step(self) -> None:
        for bucket in self._buckets:
            bucket.grads.zero_()
        for layer_bucket in self._layer_buckets:
            layer_bucket.start_step()
        self._complete_within_instance = []
        self._across_instances = {}
        for bucket in self._all_buckets:
            if frozen := [member.spec.parts[0].name for member in bucket.members if not member.param.requires_grad]:
                raise ConfigError(
                    f"{frozen[0]} was frozen after the optimizer took it over, which would go on updating it. To train "
                    "part of a model, use --freeze or --lora-rank."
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
        self._state.last = last and self._overlap
        self._state.deferred = deferred
        try:
            yield
        finally:
            self._state.last = False
            self._state.deferred = None

    def finish_step(self) -> None:
        """Afterwards each bucket's `owned` gradients are the sums."""
        while len(self._launched) < len(self._buckets):
            self._launch_next()
        for layer_bucket in self._layer_buckets:
            layer_bucket.finish_step()
        for work in self._launched:
            work.wait()
        self._launched = []
        self._sum_across_instances(self._all_buckets)
        for work in self._across_instances.values():
            work.wait()

    def reduce_layer(self, buckets: Sequence[LayerBucket]) -> None:
        """Backward has passed their layer. Launch them, after its weight work if that is deferred."""
        if trained := [bucket for bucket in buckets if bucket.trains]:
            self._state.run(partial(self._launch_layer, trained, last=self._state.last))

    def finish_layer_reductions(self) -> None:
        """Wait for the launched ones, and free their buffers."""
        for bucket in self._in_flight:
            bucket.finish_reduction()
        self._in_flight = []

    def _launch_layer(self, buckets: list[LayerBucket], *, last: bool) -> None:
        self.finish_layer_reductions()
        self._sum_across_instances(self._complete_within_instance)
        for bucket in buckets:
            bucket.start_reduction(self._wire_dtype)
        self._in_flight = buckets
        self._complete_within_instance = buckets if last else []
        if not self._overlap:
            self.finish_layer_reductions()

    def _sum_across_instances(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            if bucket.replicas.size() > 1 and bucket not in self._across_instances:
                self._across_instances[bucket] = bucket.replicas.all_reduce(bucket.owned_gradients, async_op=True)

    def _layer_target(self, index: int, place: int) -> Tensor:
        bucket = self._layer_buckets[index]
        if not bucket.collecting:
            if self.recomputing:
                self.finish_layer_reductions()
            bucket.collect()
        return bucket.targets[place]

    def _arrived_in_layer(self, index: int, place: int, *_: object) -> None:
        param = self._layer_buckets[index].members[place].param
        if (grad := param.grad) is not None:
            self._layer_target(index, place).add_(grad)
            param.grad = None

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
        if self._state.last and not spec.tied and not spec.shared and not self._layer_buckets:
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
