"""Runs the ranks of a job as threads of one process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from megatron_lite import parallel_state
from megatron_lite.comm import Group
from megatron_lite.testing.strict import CommunicationError, Network, StrictGroup
from megatron_lite.torch_private import keep_device_guard

Result = TypeVar("Result")


class _Stopped(BaseException):
    """Unwinds a rank once another has failed."""


class _Job:
    """Only one rank runs at a time, until it has to wait for others.

    So a test is repeatable, a deadlock is found at once rather than by a timeout, and each rank can
    have its own copy of torch's CPU generator, as a process would.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.network = Network(size, self._block)
        self.device = device
        self.results: list[Any] = [None] * size
        self.error: BaseException | None = None
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._ready: dict[int, Callable[[], bool]] = dict.fromkeys(range(size), lambda: True)
        self._generators = [torch.get_rng_state()] * size

    def run_rank(self, rank: int, function: Callable[[Group], Any]) -> None:
        world = StrictGroup(self.network, range(len(self.results)), rank, self.device)
        try:
            self._take_turn(rank)
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            # On a GPU, backward would otherwise run on one autograd thread shared by all ranks.
            with parallel_state.as_rank_of(world), torch.autograd.set_multithreading_enabled(False):
                self.results[rank] = function(world)
            if forgotten := self.network.unwaited[rank]:
                raise CommunicationError(f"Rank {rank} returned without waiting for {forgotten[0]}.")
        except BaseException as error:
            if self.error is None:
                error.add_note(f"Raised on rank {rank} of {len(self.results)}.")
                self.error = error
        finally:
            del self._ready[rank]
            self.pass_turn()

    def pass_turn(self) -> None:
        if not self._ready:
            return
        rank = next((rank for rank, ready in self._ready.items() if self.error or ready()), None)
        if rank is None:
            self.error = self._deadlock()
            rank = next(iter(self._ready))
        self._turns[rank].release()

    def _take_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self.error:
            raise _Stopped
        torch.set_rng_state(self._generators[rank])

    def _block(self, rank: int, ready: Callable[[], bool]) -> None:
        if not ready():
            self._ready[rank] = ready
            self._generators[rank] = torch.get_rng_state()
            self.pass_turn()
            self._take_turn(rank)

    def _deadlock(self) -> CommunicationError:
        lines = [
            f"  rank {rank}: {queue[0] if queue else 'has returned'}" for rank, queue in enumerate(self.network.queues)
        ]
        return CommunicationError("\n".join(["Deadlock. Each rank's oldest unfinished call:", *lines]))


def run_ranks(
    function: Callable[[Group], Result], world_size: int, *, device: torch.device | str = "cpu"
) -> list[Result]:
    """Call `function(world)` on each of `world_size` threaded ranks, and return the results by rank.

    Inside, `parallel_state` belongs to the rank, so `initialize_model_parallel` and `Engine` work as
    under torchrun. The groups are stricter than NCCL. These raise `CommunicationError`: calls that
    differ in order, kind, shape or dtype; a deadlock; a write to a buffer in flight; a missing
    `wait()`. An asynchronous result is NaN until its `wait()`. A rank's own exception is raised as is.

        assert run_ranks(lambda world: world.all_gather_json(world.rank()), 2) == [[0, 1], [0, 1]]

    Args:
        function: Is given its rank's `Group` of all ranks.
        world_size: The number of ranks. Only one runs at a time.
        device: All ranks share it.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    keep_device_guard()
    job = _Job(world_size, torch.empty(0, device=device).device)
    threads = [
        threading.Thread(target=job.run_rank, args=(rank, function), name=f"rank {rank}", daemon=True)
        for rank in range(world_size)
    ]
    with torch.random.fork_rng(devices=[]):
        for thread in threads:
            thread.start()
        job.pass_turn()
        for thread in threads:
            thread.join()
    if job.error is not None:
        raise job.error
    return job.results
