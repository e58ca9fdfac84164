"""Makes at start-up the kinds of call that a step will make, so that NCCL sets them up while there is memory.

NCCL makes a communicator at its first call. It connects each algorithm, and each pair of peers, at the first call that
needs it, and it picks the algorithm by the operation and the size. All of that takes device memory which torch's
allocator cannot supply, and the first backward pass is when that allocator holds the most.

Every call here is blocking, and all ranks go through the groups in one order, so they cannot deadlock.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence

import torch

from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import JobConfig
from megatron_lite.measuring.sublayer import Point, measure_sublayer
from megatron_lite.measuring.trace import Collective
from megatron_lite.optim.buckets import Bucket
from megatron_lite.optim.layer_bucket import LayerBucket
from megatron_lite.optim.matrices import HOLDER_AXES

# Layers also send statistics, counts and pieces of their activations. An algorithm is chosen over a wide range of
# sizes, so calls this many times apart meet each one.
_SIZE_RATIO = 8

_Call = Callable[[Group, int, torch.dtype], None]


@torch.no_grad()
def warm_up(job: JobConfig, context: ParallelContext, buckets: Sequence[Bucket], *, ring: bool) -> None:
    """All ranks call this together, before the first step. In a `ring`, the last pipeline rank sends to the first."""
    model = job.model
    layout = context.layout
    dtype = getattr(torch, model.dtype_name)
    hidden = job.training.micro_batch_size * (job.training.seq_length or 1) // layout.cp * model.hidden_size

    _all_reduce(context.world, 1, torch.float64)
    _all_reduce(context.group("cp", "dp"), 1, torch.float64)
    # The embedding and the head make these, whatever the layers do.
    largest: dict[tuple[tuple[str, ...], _Call], int] = {
        (("tp",), call): hidden * dtype.itemsize for call in (_all_reduce, _gather_and_scatter)
    }
    for collective in _collectives_of_layers(job, context):
        kind = collective.axes, _CALLS[collective.op]
        largest[kind] = max(largest.get(kind, 0), collective.nbytes)
    for (axes, call), nbytes in largest.items():
        elements = -(-nbytes // dtype.itemsize)
        # Between two peers there is only one algorithm.
        for size in [elements] if call in (_all_to_all, _pass_round) else _sizes_from(elements):
            call(context.group(*axes), size, dtype)
    message = hidden // layout.tp if model.sequence_parallel else hidden
    _pass_along(context.group("pp", channel="pipeline"), message, dtype, ring=ring)
    for axes in HOLDER_AXES.values() if job.optimizer.has_matrix_rule else ():
        if model.num_moe_experts or "edp" not in axes:
            _all_to_all(context.group(*axes, channel="gradients"), hidden, torch.float32)
    _reduce_and_gather(buckets, torch.bfloat16 if job.optimizer.grad_reduce_in_bf16 else None)


def _collectives_of_layers(job: JobConfig, context: ParallelContext) -> Iterator[Collective]:
    """Those of the whole model on its first rank, so that every rank finds the same."""
    layout = context.layout
    if layout.tp * layout.cp * layout.ep * layout.etp == 1:
        return
    model = copy.copy(job.model)
    model.set_layout(layout)
    length = job.training.seq_length or 2 * layout.cp * layout.tp
    point = Point.of(model, length, job.training.micro_batch_size, "cuda")
    for branch in model_spec(model).distinct_branches:
        for comm_type in model.cp_comm_types():
            yield from measure_sublayer(model, branch, point._replace(cp_comm_type=comm_type)).collectives


def _sizes_from(largest: int) -> Iterator[int]:
    size = largest
    while size:
        yield size
        size //= _SIZE_RATIO


def _zeros(group: Group, size: int, dtype: torch.dtype) -> torch.Tensor:
    """At least `size` elements, as one row for each rank."""
    return torch.zeros(group.size(), max(-(-size // group.size()), 1), dtype=dtype, device=group.device)


def _all_reduce(group: Group, size: int, dtype: torch.dtype) -> None:
    if group.size() > 1:
        group.all_reduce(_zeros(group, size, dtype))


def _gather_and_scatter(group: Group, size: int, dtype: torch.dtype) -> None:
    if group.size() > 1:
        whole = _zeros(group, size, dtype)
        group.all_gather(whole.view(-1), whole[group.rank()])
        group.reduce_scatter(whole[group.rank()], whole.view(-1))


def _all_to_all(group: Group, size: int, dtype: torch.dtype) -> None:
    if group.size() > 1:
        sent = _zeros(group, size, dtype)
        group.all_to_all(torch.empty_like(sent), sent, [1] * group.size(), [1] * group.size())


def _broadcast(group: Group, size: int, dtype: torch.dtype) -> None:
    if group.size() > 1:
        group.broadcast(_zeros(group, size, dtype))


def _pass_round(group: Group, size: int, dtype: torch.dtype) -> None:
    _pass_along(group, size, dtype, ring=True)


_CALLS: dict[str, _Call] = {
    "all_reduce": _all_reduce,
    "all_gather": _gather_and_scatter,
    "reduce_scatter": _gather_and_scatter,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "exchange": _pass_round,
}


def _pass_along(group: Group, size: int, dtype: torch.dtype, *, ring: bool) -> None:
    """To the next stage, and then to the previous one. Only a `ring` joins the last rank to the first."""
    if group.size() == 1:
        return
    sent = torch.zeros(max(size, 1), dtype=dtype, device=group.device)
    received = torch.empty_like(sent)

    def peers(offset: int) -> list[int]:
        peer = group.rank() + offset
        return [peer % group.size()] if ring or 0 <= peer < group.size() else []

    for step in (1, -1):
        group.exchange([(sent, peer) for peer in peers(step)], [(received, peer) for peer in peers(-step)])


def _reduce_and_gather(buckets: Sequence[Bucket], wire_dtype: torch.dtype | None) -> None:
    """One bucket of each size. Its gradients, which are zero and stay so, stand in for its weights too."""
    done = set()
    for bucket in buckets:
        length = bucket.length
        likeness = (id(bucket.group), id(bucket.replicas), length, bucket.kind.dtype)
        if likeness in done:
            continue
        done.add(likeness)
        if bucket.replicas.size() > 1 and len(bucket.owned_gradients):
            bucket.replicas.all_reduce(bucket.owned_gradients)
        if bucket.group.size() == 1:
            continue
        zeros = bucket.grads.new_zeros(length) if isinstance(bucket, LayerBucket) else bucket.grads
        gradients = zeros.view(wire_dtype or zeros.dtype)[:length]
        if bucket.sharded:
            weights = zeros.view(bucket.kind.dtype)[:length]
            bucket.group.reduce_scatter(gradients[bucket.share], gradients)
            bucket.group.all_gather(weights, weights[bucket.share])
        else:
            bucket.group.all_reduce(gradients)
