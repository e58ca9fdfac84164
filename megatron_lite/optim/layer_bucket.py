"""A bucket whose whole buffers exist only while its layer runs: ZeRO-2 and ZeRO-3 (arXiv 1910.02054).

The buffers are freed by shrinking their storage to nothing. Their views stay valid, those that autograd has saved
included, and see the data again once the storage has grown back.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.comm import ParallelContext, Work
from megatron_lite.kernels.weight_gradient import attach_sink, forget_address, sink_of
from megatron_lite.layout import Layout, ParamSpec
from megatron_lite.optim.buckets import Bucket, BucketKind
from megatron_lite.tensor_parallel import hollow


def follows_its_layer(kind: BucketKind, layout: Layout, instances: int) -> bool:
    """Whether ZeRO-2 and -3 put such tensors in a `LayerBucket`. The others are sharded as under ZeRO-1.

    Norms and biases are too small to be worth a collective in every pass. A weight that is tied across stages has
    peers that run other passes. And a rank that is alone in its instance has nobody to share with.
    """
    replicas = layout.edp if "edp" in kind.reduce_axes else layout.cp * layout.dp
    is_alone = replicas == layout.instances(kind.reduce_axes, instances)
    is_matrix = kind.decays and kind.dtype.is_floating_point
    return is_matrix and "ends" not in kind.reduce_axes and not is_alone


def _allocate(buffer: Tensor) -> None:
    buffer.untyped_storage().resize_(buffer.nbytes)


def _free(buffer: Tensor) -> None:
    buffer.untyped_storage().resize_(0)


class LayerBucket(Bucket):
    """ZeRO-2. The weights stay whole. Each micro-batch's gradients are summed into the ranks' shares, and freed.

    Attributes:
        collecting: Whether `grads` may be added to.
    """

    def __init__(
        self,
        kind: BucketKind,
        tensors: Sequence[tuple[ParamSpec, Tensor]],
        context: ParallelContext,
        *,
        instances: int = 1,
    ) -> None:
        self.trains = tensors[0][1].requires_grad
        self.collecting = False
        self._has_sum = False
        self._reducing = Work()
        super().__init__(kind, tensors, context, sharded=True, instances=instances)

    def _make_gradients(self) -> None:
        length = self.length if self.trains else 0
        self.grads = torch.empty(length, dtype=self.gradient_dtype, device=self._context.device)
        self.owned_gradients = torch.zeros_like(self.grads[self.share])
        self.targets = [self.view(self.grads, member) for member in self.members if self.trains]
        self._own_part = self.grads[self.share]
        _free(self.grads)

    def bytes_held(self) -> tuple[int, int]:
        return self.params.nbytes, self.owned_gradients.nbytes

    def whole_bytes(self) -> int:
        """Of the buffers that exist only while the layer runs."""
        return self.grads.nbytes

    def untracked_weights(self) -> list[Tensor]:
        """Each parameter's memory, in a tensor that autograd does not track."""
        return [member.param.detach() for member in self.members]

    def acquire(self) -> None:
        """Begin to make the weights whole. Every rank of the group calls this at the same point."""

    def wait_for_weights(self) -> None:
        """After this and `acquire`, the parameters can be computed with."""

    def release(self) -> None:
        """The parameters are not needed until the next `acquire`."""

    def start_step(self) -> None:
        self.finish_reduction()
        self._has_sum = False
        self.collecting = False  # A step that raised may have left some gradients.
        _free(self.grads)

    def collect(self) -> None:
        """Make `grads` ready to be added to."""
        if not self.collecting:
            self.finish_reduction()
            _allocate(self.grads)
            self.grads.zero_()
            self.collecting = True

    def start_reduction(self, wire_dtype: torch.dtype | None) -> None:
        """A rank that has no gradient, for instance of an idle expert, sends zeros."""
        self.collect()
        self.collecting = False
        if wire_dtype is None:
            wire = self.grads
            # The step's first sum can land in its final place.
            arrival = self._own_part if self._has_sum else self.owned_gradients
        else:
            wire = self.grads.to(wire_dtype, copy=True)
            arrival = wire[self.share]
            _free(self.grads)
        work = self.group.reduce_scatter(arrival, wire, async_op=True)

        def finish() -> None:
            work.wait()
            if self._has_sum:
                self.owned_gradients.add_(arrival)
            elif arrival is not self.owned_gradients:
                self.owned_gradients.copy_(arrival)
            self._has_sum = True
            _free(self.grads)

        self._reducing = Work(finish)

    def finish_reduction(self) -> None:
        self._reducing.wait()

    def finish_step(self) -> None:
        self.finish_reduction()
        if not self._has_sum:
            self.owned_gradients.zero_()


class GatheredBucket(LayerBucket):
    """ZeRO-3. The weights too are whole only from `acquire` to `release`. In between the parameters are NaN.

    Args:
        holds_masters: Keep the share of trained weights in at least fp32, so that it serves as the optimizer's master
            copy too. It is rounded on its way into each gather.
    """

    def __init__(
        self,
        kind: BucketKind,
        tensors: Sequence[tuple[ParamSpec, Tensor]],
        context: ParallelContext,
        *,
        instances: int = 1,
        holds_masters: bool = True,
    ) -> None:
        self._holds_masters = holds_masters
        self._acquired = False
        self._gathering = Work()
        super().__init__(kind, tensors, context, instances=instances)

    def _take_over_weights(self) -> None:
        device = self._context.device
        share = self.share
        dtype = self.gradient_dtype if self.trains and self._holds_masters else self.kind.dtype
        self.owned_weights = torch.zeros(share.stop - share.start, dtype=dtype, device=device)
        self._placeholders = []
        for _, param, offset in self.members:
            start = max(share.start, offset)
            stop = min(share.stop, offset + param.numel())
            if start < stop:
                values = hollow.initial_values(param, start - offset, stop - offset)
                self.owned_weights[start - share.start : stop - share.start] = values
            hollow.forget_initial_values(param)
            self._placeholders.append(hollow.placeholder(param.shape, param.dtype, device))
            param.data = self._placeholders[-1]
        self.params = torch.empty(self.length, dtype=self.kind.dtype, device=device)
        # Through `.data` each has a version counter of its own, so autograd does not take a gather for a change.
        self._weights = [self.view(self.params, member).data for member in self.members]
        self._own_weights = self.params[share]
        _free(self.params)

    def bytes_held(self) -> tuple[int, int]:
        return self.owned_weights.nbytes, self.owned_gradients.nbytes

    def whole_bytes(self) -> int:
        return self.params.nbytes + self.grads.nbytes

    def untracked_weights(self) -> list[Tensor]:
        return self._weights

    def acquire(self) -> None:
        if self._acquired:
            return
        self._acquired = True
        _allocate(self.params)
        for member, weight in zip(self.members, self._weights, strict=True):
            member.param.data = weight
            if (sink := sink_of(member.param)) is not None:
                attach_sink(member.param, sink)  # A compiled graph finds it by the weight's address, which is new.
        self._start_gather()

    def _start_gather(self) -> None:
        share = self.owned_weights
        if share.dtype != self.params.dtype:
            share = self._own_weights.copy_(share)
        self._gathering = self.group.all_gather(self.params, share, async_op=True)

    def wait_for_weights(self) -> None:
        self._gathering.wait()

    def release(self) -> None:
        if not self._acquired:
            return
        self._acquired = False
        self.wait_for_weights()
        for member, placeholder in zip(self.members, self._placeholders, strict=True):
            forget_address(member.param)
            member.param.data = placeholder
        _free(self.params)

    def publish(self) -> Work:
        """The next `acquire` sees the change anyway. Only weights that are whole now must be gathered again."""
        if not self._acquired:
            return Work()
        self.wait_for_weights()
        self._start_gather()
        return Work(self.wait_for_weights)
