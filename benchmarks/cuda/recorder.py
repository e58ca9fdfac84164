"""Traces a step on the null GPU, and finds the work of each launch in it.

The trace names a launch, but not its tensors. So each operator and each Triton launch is put between two marks, and
its work is shared among the launches that lie directly between them. Every contender is recorded in this one way.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cuda import triton_kernels
from benchmarks.cuda.activities import Activity, HostWait, Launch, Record, Transfer, Wait, Work
from benchmarks.cuda.cost_model import RANKS_PER_NODE
from benchmarks.cuda.operators import is_gemm_or_attention, operator_work, tensors_in
from null_gpu import events
from null_gpu.tracing import mark, trace

_BEGIN = "call begins"
_END = "call ends"


def record(step: Callable[[], object]) -> list[Activity]:
    calls = _Calls()
    with _OperatorMarks(calls), _triton_marks(calls), _inductor_marks(calls):
        traced = trace(step)
    return _activities(traced, calls.finished)


# Inside a custom operator these arrive whole, where autograd would have split them into the GEMMs that are priced.
_COMPOSITE_GEMMS = (torch.ops.aten.matmul, torch.ops.aten.linear)


class _Calls:
    """The work of each marked call, in the order in which the calls end."""

    def __init__(self) -> None:
        self.finished: list[Work | None] = []

    def run(self, call: Callable[[], Any], find_work: Callable[[Any], Work | None]) -> Any:
        """`find_work` is given the call's result."""
        mark(_BEGIN)
        work = None
        try:
            result = call()
            work = find_work(result)
            return result
        finally:
            self.finished.append(work)
            mark(_END)


class _OperatorMarks(TorchDispatchMode):
    def __init__(self, calls: _Calls) -> None:
        super().__init__()
        self._calls = calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled functions would run eagerly under this mode."""
        return True

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A DTensor, say. It calls back with its local tensors.
            return NotImplemented
        if operator.overloadpacket in _COMPOSITE_GEMMS:
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.is_view:
            return operator(*args, **kwargs)
        call = partial(self._call, operator, args, kwargs)
        return self._calls.run(call, partial(operator_work, operator, args, kwargs))

    def _call(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        """Looks inside a custom operator, and sees the copies that a GEMM or attention makes of its own accord."""
        custom = operator.namespace != "aten" and "c10d" not in operator.namespace
        on_device = any(tensor.is_cuda for tensor in tensors_in(args))
        if on_device and (custom or is_gemm_or_attention(operator)):
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        return operator(*args, **kwargs)


@contextmanager
def _triton_marks(calls: _Calls) -> Iterator[None]:
    run = triton.JITFunction.run

    def marked_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        def find_work(compiled: Any) -> Work | None:
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            programs = math.prod(grid(given) if callable(grid) else grid)
            arguments = [given.get(name) for name in kernel.arg_names]
            return triton_kernels.written_kernel_work(compiled.name, compiled.asm["ttir"], arguments, programs)

        call = partial(run, kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return call() if warmup else calls.run(call, find_work)

    def watch(metadata: Any) -> None:
        """While Triton has a launch hook, our kernels start through `JITFunction.run` like any others."""

    triton.knobs.runtime.launch_enter_hook.add(watch)
    try:
        with mock.patch.object(triton.JITFunction, "run", marked_run):
            yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(watch)


@contextmanager
def _inductor_marks(calls: _Calls) -> Iterator[None]:
    run = CachingAutotuner.run

    def marked_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        def find_work(_: Any) -> Work | None:
            if kernel.custom_kernel:
                return _copied_kernel_work(kernel, args)
            arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
            return triton_kernels.generated_kernel_work(kernel.fn.src, arguments)

        return calls.run(partial(run, kernel, *args, **kwargs), find_work)

    with mock.patch.object(CachingAutotuner, "run", marked_run):
        yield


def _copied_kernel_work(kernel: Any, args: tuple[Any, ...]) -> Work | None:
    """A hand-written kernel that Inductor has taken into a compiled graph. Its grid follows its arguments."""
    compiled = kernel.launchers[0].bin
    if compiled is None:
        return None
    return triton_kernels.written_kernel_work(compiled.name, compiled.asm["ttir"], args, math.inf)


def _activities(traced: list[events.Event], works: list[Work | None]) -> list[Activity]:
    activities: list[Activity] = []
    # For each call that has begun and not ended, where in `activities` its own launches are.
    open_calls: list[list[int]] = [[]]
    finished = iter(works)
    groups = defaultdict(list)
    for call in events.of_type(traced, events.NcclCall):
        groups[call.launch].append(call)
    for event in traced:
        if isinstance(event, events.Mark) and event.text == _BEGIN:
            open_calls.append([])
        elif isinstance(event, events.Mark) and event.text == _END:
            _share(next(finished), activities, open_calls.pop())
        elif isinstance(event, events.Launch):
            open_calls[-1].append(len(activities))
            activities.append(_launch(event))
        elif isinstance(event, events.NcclCall):
            if event.launch in groups:
                activities.append(_transfer(groups.pop(event.launch)))
        elif isinstance(event, events.EventRecord):
            activities.append(Record(event.stream.number, event.event))
        elif isinstance(event, events.StreamWait):
            activities.append(Wait(event.stream.number, event.event))
        elif isinstance(event, events.Sync):
            activities.append(_host_wait(event))
    return activities


def _share(work: Work | None, activities: list[Any], indices: list[int]) -> None:
    if work is None:
        return
    for index in indices:
        share = Work(work.kind, work.nbytes / len(indices), work.flops / len(indices))
        activities[index] = activities[index]._replace(work=share)


def _launch(event: events.Launch) -> Launch:
    """With its work as far as the trace alone tells it."""
    name = event.name if isinstance(event, events.Kernel) else type(event).__name__
    work = None
    if isinstance(event, events.Memset):
        work = Work("memory", event.bytes)
    elif isinstance(event, events.Copy):
        work = Work("memory", 2 * event.bytes if event.direction == "within_device" else event.bytes)
    return Launch(event.stream.number, name, work)


def _host_wait(event: events.Sync) -> HostWait:
    if event.cause == "stream":
        return HostWait(stream=event.stream.number)
    if event.cause == "event":
        return HostWait(event=event.event)
    return HostWait()


def _transfer(calls: list[events.NcclCall]) -> Transfer:
    sent = 0.0
    received = 0.0
    for call in calls:
        size = call.communicator.size
        if size == 1 or call.peer == call.communicator.rank:
            continue
        nbytes: float = call.bytes
        if call.op in ("all_gather", "reduce_scatter", "all_to_all"):
            nbytes *= (size - 1) / size
        elif call.op == "all_reduce":
            nbytes *= 2 * (size - 1) / size
        if call.op != "recv":
            sent += nbytes
        if call.op != "send":
            received += nbytes
    return Transfer(calls[0].stream.number, sent, received, _ports(calls[0]))


@cache
def _members(communicator: int) -> list[int] | None:
    """The trace gives a communicator's size but not its ranks, so each group is asked to show which one it uses."""
    value = torch.zeros(1, device="cuda")
    for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
        if dist.get_rank() in ranks and "nccl" in dist.get_backend(group):
            calls = events.of_type(trace(partial(dist.all_reduce, value, group=group)), events.NcclCall)
            if any(call.communicator.number == communicator for call in calls):
                return list(ranks)
    return None


def _ports(call: events.NcclCall) -> int:
    if dist.get_world_size() <= RANKS_PER_NODE:
        return 0
    members = _members(call.communicator.number)
    if members is None:
        # torch makes such a communicator for one pair of pipeline stages.
        return 1
    node = dist.get_rank() // RANKS_PER_NODE
    local = [rank for rank in members if rank // RANKS_PER_NODE == node]
    if call.peer is not None:
        return 0 if members[call.peer] in local else 1
    if local == members:
        return 0
    # Rings leave a node through the port of each member there. An all-to-all has only this rank's own.
    return 1 if call.op == "all_to_all" else len(local)
