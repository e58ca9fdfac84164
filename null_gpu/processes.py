"""Runs a function as one rank, in a process of its own on the null GPU. The caller need not be on it.

Each process is forked from a server that has imported torch but not started CUDA. So it starts in a moment, and has
its own allocator, process groups and compiled code.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest import mock

from null_gpu import build
from null_gpu.role import Role, playing

Result = TypeVar("Result")

_FORKSERVER = multiprocessing.get_context("forkserver")
_SECONDS_TO_TIDY_UP = 2  # Then a process that has answered is killed, whatever threads it has left running.
_server_imports = ["torch", "torch._dynamo", "triton", "null_gpu.answers", "null_gpu.peers", "null_gpu.tracing"]


class RankError(Exception):
    """The function raised, and the message has its traceback; or its process died, or ran out of time."""


def import_in_server(modules: Sequence[str]) -> None:
    """Spare each process these imports, none of which may start CUDA. Call it before the first `run_as`."""
    _server_imports.extend(modules)


@cache
def _start_server() -> None:
    _FORKSERVER.set_forkserver_preload(_server_imports)
    with mock.patch.dict(os.environ, build.environment()):
        multiprocessing.forkserver.ensure_running()


def run_as(role: Role, function: Callable[..., Result], *args: Any, timeout_seconds: float = 600) -> Result:
    """`function(*args)`. All three travel by pickle, so the function must be at the top level of a module."""
    _start_server()
    receiver, sender = _FORKSERVER.Pipe(duplex=False)
    process = _FORKSERVER.Process(target=_play, args=(sender, role, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout_seconds):
            raise RankError(f"Rank {role.rank} did not finish in {timeout_seconds:g} seconds.")
        result, failure = receiver.recv()
        process.join(_SECONDS_TO_TIDY_UP)
    except EOFError:
        process.join()
        raise RankError(f"Rank {role.rank} died with exit code {process.exitcode}. See its output.") from None
    finally:
        receiver.close()
        process.kill()
        process.join()
    if failure is not None:
        raise RankError(f"Rank {role.rank} failed.\n{failure}")
    return result


def _play(sender: Connection, role: Role, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    outcome: tuple[Any, str | None]
    try:
        with playing(role):
            outcome = function(*args), None
    except (Exception, SystemExit):
        outcome = None, traceback.format_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(outcome)
