"""The ranks that are not there: torchrun's variables and store, as one rank of a job would find them."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

_GPUS_PER_NODE = 8
# What the other ranks would have posted, by the pattern of its key.
_POSTS = {
    # ProcessGroupNCCL: the id of a communicator, for a whole group or for a pair of its ranks.
    re.compile(r".*/cuda/+\d+(:\d+)?"): bytes(128),
    # megatron_lite.comm.session: rank 0's answer to a greeting, and the others' signing in.
    re.compile(r"answer/\w+"): b"session",
    re.compile(r"\w+/present/\d+"): b"",
}


class AbsentPeersStore(dist.Store):
    """A store in this process, which already holds what a rank waits for from the others.

    Waiting for any other key fails at once, since nobody will ever post it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._lock = threading.RLock()

    def _find(self, key: str) -> bytes | None:
        if key in self._values:
            return self._values[key]
        return next((post for pattern, post in _POSTS.items() if pattern.fullmatch(key)), None)

    def get(self, key: str) -> bytes:
        value = self._find(key)
        if value is None:
            raise dist.DistStoreError(f"No other rank runs on the null GPU, so none will post {key!r}.")
        return value

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)

    def check(self, keys: list[str]) -> bool:
        return all(self._find(key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def add(self, key: str, value: int) -> int:
        with self._lock:
            total = int(self._values.get(key, 0)) + value
            self.set(key, str(total))
            return total

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        expected = expected_value.encode() if isinstance(expected_value, str) else expected_value
        with self._lock:
            if self._values.get(key, b"") == expected:
                self.set(key, desired_value)
            return self._values.get(key, expected)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> AbsentPeersStore:
        return self


# torch holds only the native half of a store, and calls into the Python half for as long as a group lives.
_stores: list[AbsentPeersStore] = []


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    _stores.append(AbsentPeersStore())
    yield _stores[-1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def imitate_torchrun(rank: int, world_size: int) -> None:
    """After this, a script's own `init_process_group` joins a job whose other ranks never come. No port is opened."""
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK=str(rank % _GPUS_PER_NODE),
        LOCAL_WORLD_SIZE=str(min(world_size, _GPUS_PER_NODE)),
    )
    # torch has a public way to add a scheme, but none to replace env://. Checked on torch 2.11 and 2.14.
    import_module("torch.distributed.rendezvous")._rendezvous_handlers["env"] = _rendezvous


def join(rank: int = 0, world_size: int = 1) -> None:
    """Be one rank of a job on ProcessGroupNCCL, for code that expects the default group to exist."""
    if dist.is_initialized():
        dist.destroy_process_group()
    imitate_torchrun(rank, world_size)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
