"""Starts a contender in a process of its own, so that its memory and settings are its own too, and talks to it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.cuda.jobs import Contender, Job
from benchmarks.cuda.messages import Failure, Ready, Recording, Size
from null_gpu import build

_CHECKOUT = Path(__file__).resolve().parents[2]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    # torchtitan's launcher asks for this, and it makes every contender reserve less.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
}


class ContenderError(Exception):
    """The contender raised, died or stopped answering. The message's last line says which."""


class ContenderProcess:
    """Between requests it sleeps on a socket."""

    def __init__(self, job: Job, contender: Contender, timeout_seconds: float) -> None:
        self._job = job
        self._contender = contender
        self._timeout_seconds = timeout_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._connection, self._their_end = multiprocessing.Pipe()
        # Python looks in the working directory first, which is how a process gets another checkout's product.
        self._folder = tempfile.TemporaryDirectory(prefix="benchmark-cuda-")
        Path(self._folder.name, "megatron_lite").symlink_to((contender.checkout or _CHECKOUT) / "megatron_lite")
        self._log = Path(self._folder.name, "output.log")

    def start(self) -> Ready:
        descriptor = self._their_end.fileno()
        command = [sys.executable, "-m", "null_gpu", "--no-oom", "--resident-gib", "4"]
        command += ["-m", "benchmarks.cuda.worker", str(descriptor)]
        with self._their_end, self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder.name,
                env=os.environ | build.environment() | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                # In a group of its own, it can be ended together with its compilers.
                process_group=0,
            )
        return self._ask((self._job, self._contender))

    def time(self, sizes: list[Size]) -> dict[Size, float]:
        return self._ask(("time", sizes))

    def record(self, size: Size) -> Recording:
        return self._ask(("record", size))

    def _ask(self, request: Any) -> Any:
        try:
            self._connection.send(request)
            if not self._connection.poll(self._timeout_seconds):
                raise ContenderError(f"no answer in {self._timeout_seconds:g} s (see --timeout)")
            answer = self._connection.recv()
        except (EOFError, OSError):
            assert self._process is not None
            code = self._process.wait()
            output = self._log.read_text(errors="replace")[-3000:]
            raise ContenderError(f"{output}\nits process died with exit code {code}") from None
        if isinstance(answer, Failure):
            raise ContenderError(answer.traceback.strip())
        return answer

    def stop(self) -> None:
        """Ends the process, and with it any request that another thread is waiting on."""
        if self._process is not None and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.stop()
        self._connection.close()
        self._their_end.close()
        self._folder.cleanup()
