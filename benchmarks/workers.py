"""Keeps a contender alive in processes of its own, so that its memory and settings are its own too."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import signal
import socket
import threading
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from benchmarks.cases import Contender


class Measurement(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float
    peak_memory_bytes: int


class ContenderError(Exception):
    """A rank raised, died or stopped answering. The message's last line says which."""


class Team:
    """The ranks of one contender. Between steps they sleep on a pipe."""

    def __init__(self, contender: Contender, flags: str, ranks: int, threads: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        for rank in range(ranks):
            environment = {"OMP_NUM_THREADS": threads, **contender.environment}
            if ranks > 1:
                environment |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_rank, args=(theirs, environment, contender, flags), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def step(self, number: int, timeout: float) -> Measurement:
        """The slowest rank's time, and the largest rank's memory."""
        for pipe in self._pipes:
            with suppress(OSError):  # Reading from a dead rank tells more.
                pipe.send(number)
        deadline, pending, answers = time.monotonic() + timeout, list(self._pipes), []
        while pending:
            # In any order, since the others may be waiting in a collective for a rank that has failed.
            ready = wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                raise ContenderError(f"no answer in {timeout:g} s (see --timeout)")
            pending.remove(ready[0])
            answers.append(self._receive(self._pipes.index(ready[0])))
        return Measurement(*map(max, zip(*answers, strict=True)))

    def _receive(self, rank: int) -> Measurement:
        try:
            answer = self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(5)
            raise ContenderError(f"rank {rank} died with exit code {self._processes[rank].exitcode}") from None
        if isinstance(answer, str):
            raise ContenderError(answer)
        return answer

    def close(self) -> None:
        while self._processes:
            process = self._processes.pop()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _run_rank(pipe: Connection, environment: dict[str, int], contender: Contender, flags: str) -> None:
    os.setsid()  # In a group of its own, a rank can be ended together with its compiler's processes.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update({name: str(value) for name, value in environment.items()}, MASTER_ADDR="127.0.0.1")
    warnings.filterwarnings("ignore", module="megatron[.]")  # Pages of them, about the packages that it lacks.
    warnings.filterwarnings("ignore", category=FutureWarning)
    try:
        _serve(pipe, environment["OMP_NUM_THREADS"], contender, flags)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        with suppress(OSError):
            pipe.send(f"{traceback.format_exc()}rank {environment.get('RANK', 0)} raised {summary}")
        # Leaving would make the other ranks fail too, and their errors could arrive first.
        _end_with_parent()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(pipe: Connection, threads: int, contender: Contender, flags: str) -> None:
    import torch

    from benchmarks.workloads import batch_for, job_from
    from megatron_lite import parallel_state
    from megatron_lite.engine import hardware

    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    job, world = job_from(flags), parallel_state.get_world()
    step = pkgutil.resolve_name(contender.builder)(job, world, **contender.options)
    while True:
        batch = batch_for(job, pipe.recv())
        world.barrier()
        start = time.perf_counter()
        loss, grad_norm = step(batch)
        hardware.synchronize(world.device)
        seconds = time.perf_counter() - start
        pipe.send(Measurement(seconds, loss, grad_norm, hardware.peak_memory_bytes(world.device)))
