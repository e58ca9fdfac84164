"""Maps a function over a stream on several processes, in order and in bounded memory."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from types import ModuleType
from typing import Any, TypeVar

from megatron_lite.errors import DataError

Task = TypeVar("Task")
Result = TypeVar("Result")

# Enough that no worker idles while the oldest task is awaited.
_TASKS_PER_WORKER = 4

_function: Callable[[Any], Any]


def ordered_map(
    function: Callable[[Task], Result], tasks: Iterator[Task], workers: int, *, import_main: bool = True
) -> Generator[Result, None, None]:
    """`function` is sent to each worker once. A single task or a single worker needs no other process.

    Args:
        import_main: Whether workers import the main script, as they must if it defines a part of `function`. A training
            script that has no `if __name__ == "__main__"` would start again in each.
    """
    first = list(islice(tasks, 2))
    if workers == 1 or len(first) < 2:
        yield from map(function, chain(first, tasks))
        return
    with _pool(function, workers) as pool:
        pending: deque[Future[Result]] = deque()
        for task in chain(first, tasks):
            # Submitting is what starts a worker.
            with _interrupt_held(), nullcontext() if import_main else _main_hidden():
                pending.append(pool.submit(_run_task, task))
            if len(pending) >= _TASKS_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def _pool(function: Callable[[Any], Any], workers: int) -> Iterator[ProcessPoolExecutor]:
    # As an argument, a tokenizer would fill each worker's pipe, and the workers would start one by one.
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(function, file)
        file.flush()
        # A fork would inherit the locks of the threads that tokenizers and Arrow have started.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (file.name,))
        try:
            yield pool
        except BrokenProcessPool as error:
            raise DataError("A worker process died, perhaps for lack of memory. Try fewer --workers.") from error
        finally:
            with _interrupt_held():  # A worker that is still starting needs the file.
                pool.shutdown(cancel_futures=True)


@contextmanager
def _main_hidden() -> Iterator[None]:
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _interrupt_held() -> Iterator[None]:
    """Puts Ctrl-C off until the block has ended.

    A terminal sends it to every process. One that starts in the block inherits the mask, and so is deaf
    to it through its imports, until `_start_worker` has it ignored.
    """
    held: list[int] = []
    # The mask is this thread's alone, and another may take the signal. Python then still raises in the main one.
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, lambda number, frame: held.append(number)) if is_main else None
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if is_main:
            signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def _start_worker(function_file: str) -> None:
    global _function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the pool.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with open(function_file, "rb") as file:
        _function = pickle.load(file)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(task: Any) -> Any:
    return _function(task)
