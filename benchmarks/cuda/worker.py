"""One contender of one job, as rank 0 on the null GPU. It answers requests on a socket until that is closed."""

from __future__ import annotations

import gc
import importlib
import sys
import time
import traceback
from multiprocessing.connection import Connection

import torch
from triton.runtime import Autotuner

from benchmarks.cuda.jobs import Contender, Job
from benchmarks.cuda.messages import Failure, Ready, Recording, Size
from benchmarks.workloads import job_from
from null_gpu import events, peers
from null_gpu.tracing import trace


def _skip_autotuning() -> None:
    """Triton would compile every candidate of a kernel, for minutes, and then choose by made-up timings."""
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:1]


class Worker:
    def __init__(self, job: Job, contender: Contender) -> None:
        _skip_autotuning()
        peers.join(0, job.ranks)
        build = importlib.import_module(f"benchmarks.cuda.contenders.{contender.module}").build
        flags = f"{job.flags} {contender.flags}"
        config = job_from(flags)
        model = config.model
        stages = model.pipeline_model_parallel_size
        replicas = job.ranks // (model.tensor_model_parallel_size * model.context_parallel_size * stages)
        micro_batches = config.training.global_batch_size // (config.training.micro_batch_size * replicas)
        sizes = [Size(model.num_layers, micro_batches)]

        self._steps = {model.num_layers: build(config, **contender.options)}
        # The second step is the first that runs beside the optimizer's state.
        self._warm_up(sizes[0])
        allocated = torch.cuda.max_memory_allocated()
        reserved = torch.cuda.max_memory_reserved()

        if job.per_layer:
            shallow = job.shallow_layers
            self._steps[shallow] = build(job_from(f"{flags} --num-layers {shallow}"), **contender.options)
            sizes += [Size(model.num_layers, 1), Size(shallow, micro_batches), Size(shallow, 1)]
        for size in sizes[1:]:
            self._warm_up(size)
        # What start-up left behind would otherwise be scanned again in the middle of timed steps.
        gc.collect()
        gc.freeze()
        device_bytes = torch.cuda.get_device_properties().total_memory
        self.ready = Ready(sizes, allocated, reserved, device_bytes, (stages - 1) / micro_batches)

    def _warm_up(self, size: Size) -> None:
        self._step(size)
        self._step(size)

    def _step(self, size: Size) -> None:
        self._steps[size.layers](size.micro_batches)

    def time(self, sizes: list[Size]) -> dict[Size, float]:
        """The seconds of one step of each size. No kernel runs, so they are all the host's."""
        if len(sizes) > 1:
            # Another contender has just filled the processor's caches.
            self._step(min(sizes))
        seconds = {}
        for size in sizes:
            start = time.perf_counter()
            self._step(size)
            seconds[size] = time.perf_counter() - start
        return seconds

    def record(self, size: Size) -> Recording:
        # Not before it is needed: it imports Inductor, which is slow.
        from benchmarks.cuda.recorder import record

        launches = events.count(trace(lambda: self._step(size))).launches
        first = record(lambda: self._step(size))
        second = record(lambda: self._step(size))
        return Recording(first, second, launches)


def serve(connection: Connection) -> None:
    try:
        worker = Worker(*connection.recv())
        connection.send(worker.ready)
        while True:
            method, argument = connection.recv()
            connection.send(getattr(worker, method)(argument))
    except EOFError:
        return
    except Exception:
        connection.send(Failure(traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
