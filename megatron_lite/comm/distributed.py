"""`Group` over torch.distributed: NCCL on GPUs, gloo on CPUs. No other module imports it."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.comm.activity import ACTIVITY, Wait
from megatron_lite.comm.fake import FakeProcessGroup
from megatron_lite.comm.gloo_threads import patient_threads
from megatron_lite.comm.group import Call, Group, Work
from megatron_lite.comm.session import agree_on_session
from megatron_lite.errors import ConfigError
from megatron_lite.layout.communicators import CommunicatorOptions
from megatron_lite.layout.partition import is_all_alone, own_group

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}

_Messages = list[tuple[Tensor, int]]
_Finish = Callable[[], object]

_GLOO_GROUPS: weakref.WeakSet[TorchGroup] = weakref.WeakSet()


class _DirectCalls:
    """The methods of torch's C++ process group, with their options built once.

    torch.distributed's functions check their arguments again and build new options at every call, which takes about
    as long as the call. These methods are not public. They were checked on torch 2.11, 2.13 and 2.14.

    Each returns torch's work, or None if NCCL has put a blocking call on the current stream. That saves the hop to
    NCCL's stream and back. NCCL keeps the calls of one communicator in order, whichever streams they are on.
    """

    def __init__(self, group: Any) -> None:
        c10d = dist.distributed_c10d
        self._group = group
        # Newer releases rename these three.
        self._all_gather = getattr(group, "all_gather_single", None) or group._allgather_base
        self._reduce_scatter = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
        self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base
        self._gather_options = self._options(c10d.AllgatherOptions)
        self._scatter_options = self._options(c10d.ReduceScatterOptions, reduceOp=dist.ReduceOp.SUM)
        self._all_to_all_options = self._options(c10d.AllToAllOptions)
        self._reduce_options = {
            name: self._options(c10d.AllreduceOptions, reduceOp=op) for name, op in _REDUCTIONS.items()
        }

    @staticmethod
    def _options(kind: Any, **values: Any) -> dict[bool, Any]:
        """By whether the call is blocking."""
        made = {False: kind(), True: kind()}
        for blocking, options in made.items():
            options.asyncOp = not blocking
            for name, value in values.items():
                setattr(options, name, value)
        return made

    def all_reduce(self, tensor: Tensor, call: Call) -> Any:
        return self._group.allreduce([tensor], self._reduce_options[call.reduction][call.blocking])

    def all_gather(self, whole: Tensor, shard: Tensor, call: Call) -> Any:
        return self._all_gather(whole, shard, self._gather_options[call.blocking])

    def reduce_scatter(self, shard: Tensor, whole: Tensor, call: Call) -> Any:
        return self._reduce_scatter(shard, whole, self._scatter_options[call.blocking])

    def all_to_all(self, output: Tensor, tensor: Tensor, call: Call) -> Any:
        options = self._all_to_all_options[call.blocking]
        return self._all_to_all(output, tensor, call.output_splits, call.input_splits, options)

    def exchange(self, sends: _Messages, receives: _Messages, batch_on: torch.device | None) -> list[Any]:
        """The works to wait for. NCCL runs a batch as one kernel, on the group's own communicator."""
        group = self._group
        if batch_on is not None:
            group._start_coalescing(batch_on)
        works = [group.recv([tensor], peer, 0) for tensor, peer in receives]
        works += [group.send([tensor], peer, 0) for tensor, peer in sends]
        return works if batch_on is None else [group._end_coalescing(batch_on)]


def nccl_options(options: CommunicatorOptions, timeout: timedelta | None) -> Any:
    made: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=options.is_high_priority_stream)
    for name in ("min_ctas", "max_ctas", "cga_cluster_size", "net_name"):
        if (value := getattr(options, name)) is not None:
            setattr(made.config, name, value)
    if timeout is not None:
        made._timeout = timeout  # torch warns if this differs from the group's.
    return made


def _plain(tensor: Tensor) -> Tensor:
    """What a back end may be handed.

    gloo writes with torch's own operators. Through `.data`, those leave the version counter of a flat buffer alone.
    """
    if tensor.requires_grad or not tensor.is_cuda:
        tensor = tensor.data
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class TorchGroup(Group):
    def __init__(self, process_group: Any, timeout: timedelta | None = None, name: str = "world") -> None:
        self.process_group = process_group
        self._timeout = timeout
        self._name = name
        self._rank = int(process_group.rank())
        self._size = int(process_group.size())
        self._has_nccl = "nccl" in dist.get_backend(process_group)
        self.device = torch.device("cuda", torch.cuda.current_device()) if self._has_nccl else torch.device("cpu")
        if not self._has_nccl:
            _GLOO_GROUPS.add(self)

    @cached_property
    def _direct(self) -> _DirectCalls:
        return _DirectCalls(self.process_group)

    @cached_property
    def _alone(self) -> TorchGroup:
        """One group serves every axis of size 1. All ranks make theirs together, which keeps torch's names in step."""
        return TorchGroup(dist.new_group([self._rank], use_local_synchronization=True))

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def split(self, partition: Sequence[Sequence[int]], name: str) -> Group:
        return self._split(partition, name, None)

    def split_with(self, partition: Sequence[Sequence[int]], name: str, options: CommunicatorOptions) -> Group:
        return self._split(partition, name, options) if self._has_nccl else self.split(partition, name)

    def _split(self, partition: Sequence[Sequence[int]], name: str, options: CommunicatorOptions | None) -> Group:
        if self.process_group is not dist.group.WORLD:
            raise ValueError("torch.distributed can split only the group of all ranks.")
        if is_all_alone(partition):
            return self._alone
        own = own_group(partition, self._rank)
        if os.environ.get("TORCH_DIST_INIT_BARRIER") == "1":  # torch then has all ranks wait for every group.
            every = [self._new_group(ranks, name, options) for ranks in partition]
            return TorchGroup(every[partition.index(own)], self._timeout, name)
        # torch names a group by a count of the groups before it, which is why it asks every rank to make every group.
        # Moving the count by hand gives each group a name of its own, and leaves all ranks' counts equal. Its other
        # way, use_local_synchronization, hangs if a script has made a group of only some ranks. The count is not
        # public: it was checked on torch 2.11, 2.13 and 2.14.
        registry = dist.distributed_c10d._world
        count = registry.group_count
        registry.group_count = count + min(own)
        made = self._new_group(own, name, options)
        registry.group_count = count + self._size
        return TorchGroup(made, self._timeout, name)

    def _new_group(self, ranks: Sequence[int], name: str, options: CommunicatorOptions | None) -> Any:
        # torch writes a group's ranks and name into its options, so each needs its own.
        for_nccl = options and nccl_options(options, self._timeout)
        with patient_threads(dist.get_backend()):
            # A new group does not inherit the world's timeout.
            return dist.new_group(list(ranks), timeout=self._timeout, pg_options=for_nccl, group_desc=name)

    def launch(self, call: Call) -> Work:
        wait = Wait(call, self._name)
        if call.blocking:
            ACTIVITY.complete(wait, self._start_and_finish, call)
            return Work()
        finish = ACTIVITY.during(wait, self._start, call)
        return Work(partial(ACTIVITY.complete, wait, finish))

    def _start_and_finish(self, call: Call) -> None:
        if (finish := self._start(call)) is not None:
            finish()

    def _start(self, call: Call) -> Any:
        """The function that finishes the call. A blocking call may need none."""
        op = call.op
        if op == "exchange":
            sends = list(zip(map(_plain, call.inputs), call.targets, strict=True))
            return self._exchange(sends, list(zip(map(_plain, call.outputs), call.sources, strict=True)))
        target = _plain(call.outputs[0])
        if op == "all_reduce":
            work = self._direct.all_reduce(target, call)
        elif op == "broadcast":
            work = dist.broadcast(target, group=self.process_group, group_src=call.sources[0], async_op=True)
        elif op == "all_to_all":
            work = self._direct.all_to_all(target, _plain(call.inputs[0]), call)
        elif target.is_cuda:
            source = _plain(call.inputs[0])
            if not self._has_nccl:  # NCCL only counts elements, but gloo compares shapes.
                source = source.view(-1)
                target = target.view(-1)
            collective = self._direct.all_gather if op == "all_gather" else self._direct.reduce_scatter
            work = collective(target, source, call)
        elif op == "all_gather":
            return self._gather_by_messages(target.view(self._size, -1), _plain(call.inputs[0]).view(-1))
        else:
            return self._scatter_by_messages(target.view(-1), _plain(call.inputs[0]).view(self._size, -1))
        return None if work is None else work.wait

    def _exchange(self, sends: _Messages, receives: _Messages) -> _Finish:
        first, _ = (sends or receives)[0]
        works = self._direct.exchange(sends, receives, first.device if self._has_nccl and first.is_cuda else None)

        def finish() -> None:
            for work in works:
                work.wait()
            sends.clear()  # This kept their buffers alive until now.

        return finish

    # gloo's own all-gather and reduce-scatter are two to three times slower than plain messages.

    def _gather_by_messages(self, slots: Tensor, shard: Tensor) -> _Finish:
        others = [peer for peer in range(self._size) if peer != self._rank]
        finish = self._exchange([(shard, peer) for peer in others], [(slots[peer], peer) for peer in others])
        if slots[self._rank].data_ptr() != shard.data_ptr():
            slots[self._rank].copy_(shard)
        return finish

    def _scatter_by_messages(self, shard: Tensor, slots: Tensor) -> _Finish:
        others = [peer for peer in range(self._size) if peer != self._rank]
        received = [(torch.empty_like(shard), peer) for peer in others]
        finish_messages = self._exchange([(slots[peer], peer) for peer in others], received)

        def finish() -> None:
            finish_messages()
            total = slots[self._rank]
            for share, _ in received:
                total = torch.add(total, share, out=shard)

        return finish


def as_group(group: Any) -> Group:
    """Accept one of our groups or a torch.distributed process group."""
    return group if isinstance(group, Group) else TorchGroup(group)


def unwrap_group(group: Group) -> Any:
    """torch.distributed's own process group where there is one, for users' calls and for DDP."""
    return group.process_group if isinstance(group, TorchGroup) else group


def current_world(timeout: timedelta | None = None) -> Group | None:
    """The group of all ranks, if torch.distributed has been initialised."""
    return TorchGroup(dist.group.WORLD, timeout) if dist.is_initialized() else None


def init_world(backend: str | None = None, timeout: timedelta = timedelta(minutes=10)) -> Group:
    """Join the job that torchrun started, on this rank's device. Without torchrun, be a job of one rank."""
    if (world := current_world(timeout)) is not None:
        return world
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    device = _select_gpu() if backend == "nccl" else torch.device("cpu")
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        alone = FakeProcessGroup()
        alone.device = device
        return alone
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(agree_on_session(store, rank, size, timeout.total_seconds()), store)
    with patient_threads(backend):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return TorchGroup(dist.group.WORLD, timeout)


def job_store(world: Group) -> Any:
    """A connection of its own to the store of a job of several processes, or else None."""
    if not isinstance(world, TorchGroup) or world.size() == 1:
        return None
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def shutdown_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        atexit.register(_end_gloo_threads)


def _end_gloo_threads() -> None:
    """A gloo group's threads end only when the last reference to it goes, and an engine may outlive its script.

    A thread that frees its last call's tensors while the interpreter shuts down aborts the process.
    """
    for group in list(_GLOO_GROUPS):
        group.process_group = None
        vars(group).pop("_direct", None)


def _select_gpu() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    if count == 0:
        raise ConfigError("--distributed-backend nccl needs a GPU, and none is visible. Drop it to use CPUs.")
    if (processes := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))) > count:
        raise ConfigError(
            f"This node runs {processes} processes but has {count} GPU(s), and NCCL needs one each. "
            f"Use torchrun --nproc-per-node {count}, or --distributed-backend gloo to train on CPUs."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
