"""Plants a fault in one worker of `benchmarks.faults`, from outside, so that the product needs no hooks for it."""

from __future__ import annotations

import errno
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_lite.checkpoint import CheckpointWriter, folders
from megatron_lite.checkpoint.container import TensorFile
from megatron_lite.checkpoint.merging import Rounds
from megatron_lite.storage import remote
from megatron_lite.training import Engine

# Each point, and how many times at most a rank passes it before it dies there.
ON_ANY_RANK = {"any moment": 0, "step": 2, "file": 1, "chunk": 40, "receipt": 1}
ON_RANK_0 = {
    "any write": 50,  # From the start of the process: the lock and the clearing of leftovers too.
    "begin": 1,
    "merge": 1,
    "index": 1,
    "commit": 1,
    "publish": 1,  # The rename, or the manifest's upload.
    "published": 1,
    "prune": 1,
    "delete": 1,
}
POINTS = ON_ANY_RANK | ON_RANK_0
# No kill: from some write on, the disk or the store fails for good.
OUTAGE = "outage"


class Fault(NamedTuple):
    """`rank` dies when it reaches `point`, if that has happened `skips` times before.

    "any moment" is `delay` steps after the second step begins, so that it means the same on any machine.
    """

    rank: int
    point: str
    skips: int
    delay: float


def plant(fault: Fault, folder: str) -> None:
    """`folder` is the job's --save."""
    seen = Counter[str]()
    is_publishing = threading.local()

    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def reach(point: str) -> None:
        seen[point] += 1
        if point == fault.point and seen[point] > fault.skips:
            die()

    def write(*names: object) -> None:
        reach("any write")
        if any(str(name).endswith(".safetensors") for name in names):
            reach("delete")

    def on_disk(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            return
        name = str(arguments[0])
        if getattr(is_publishing, "now", False):  # The rename is not yet synced.
            is_publishing.now = False
            reach("published")
        # `rmtree` gives bare names.
        if not (name.startswith(folder) or event in ("os.remove", "os.rmdir")):
            return
        if event == "open" and not arguments[2] & os.O_CREAT:
            return
        if fault.point == OUTAGE and seen["any write"] >= fault.skips:
            raise OSError(errno.EIO, "Injected")
        write(*([name] if event == "os.remove" else []))
        if event == "os.rename" and name.endswith(".tmp"):
            reach("publish")
            is_publishing.now = True

    def put(file: Any, *arguments: Any, original: Any = remote.put, **keywords: Any) -> None:
        write()
        if file.name == "manifest.json":
            reach("publish")
        original(file, *arguments, **keywords)
        if file.name == "manifest.json":
            reach("published")

    def delete(files: Any, original: Any = remote.delete) -> None:
        for half in (files[: len(files) // 2], files[len(files) // 2 :]):  # A store may stop anywhere in a batch.
            if half:
                write(*half)
                original(half)

    def step(*arguments: Any, original: Any = Engine.train_step) -> Any:
        clock.append(time.monotonic())
        if len(clock) == 2:
            threading.Timer(fault.delay * (clock[1] - clock[0]), die).start()
        return original(*arguments)

    if "://" in folder:
        remote.put = put
        remote.delete = delete
        _before(remote.Upload, "commit", write)
    else:
        sys.addaudithook(on_disk)
    if fault.point == "any moment":
        clock: list[float] = []
        Engine.train_step = step
    for owner, method, point in [
        (Engine, "apply_gradients", "step"),
        (CheckpointWriter, "_begin", "begin"),
        (CheckpointWriter, "write_file", "file"),
        (TensorFile, "append", "chunk"),
        (Rounds, "leave_receipt", "receipt"),
        (Rounds, "merge_group", "merge"),
        (Rounds, "write_part", "index"),
        (Rounds, "finish", "commit"),
        (folders, "delete_checkpoint", "prune"),
    ]:
        _before(owner, method, lambda point=point: reach(point))


def _before(owner: object, name: str, action: Callable[[], None]) -> None:
    original = getattr(owner, name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        action()
        return original(*arguments, **keywords)

    setattr(owner, name, call)
