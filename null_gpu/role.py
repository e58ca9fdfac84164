"""The part that a process plays: which rank it is, and what its GPU is like."""

from __future__ import annotations

import faulthandler
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from null_gpu import library
from null_gpu.build import NullGpuError


@dataclass(frozen=True, kw_only=True)
class Role:
    """Each field is also a flag of `python -m null_gpu`.

    Attributes:
        rank, world_size: As torchrun would give them. Without `world_size`, the process is not under torchrun.
        others_mib: Device memory that torch's allocator cannot have, for the CUDA context and NCCL's buffers.
        no_oom: Let the allocator exceed the device's memory, to see what a layout would need.
        skew, load: The experts' loads; see `Answers`.
        fail_communicator: Creating this NCCL communicator fails. They are counted from 1.
        resident_gib: The process is ended when it holds this much RAM.
    """

    rank: int = 0
    world_size: int | None = None
    others_mib: int = 0
    no_oom: bool = False
    skew: float = 0.0
    load: float = 1.0
    fail_communicator: int = 0
    resident_gib: float = 3.0

    def __post_init__(self) -> None:
        if not 0 <= self.rank < (1 if self.world_size is None else self.world_size):
            raise NullGpuError(f"There is no rank {self.rank} in this job. Give a world size above the rank.")
        for name in ("others_mib", "skew", "load", "fail_communicator", "resident_gib"):
            if not getattr(self, name) >= 0:
                raise NullGpuError(f"{name} is {getattr(self, name)}. It must be 0 or more.")


@contextmanager
def playing(role: Role) -> Iterator[None]:
    """Set up a process that has the library loaded. CUDA and the process group are left for its own code to start."""
    library.guard_memory(int(role.resident_gib * 2**30))
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    library.set_memory(role.others_mib * 2**20, never_out_of_memory=role.no_oom)
    library.fail_communicator(role.fail_communicator)

    # Imported here, so that the guard runs first, and so that a process that only starts others needs no torch.
    import torch

    from megatron_lite import readback
    from null_gpu.answers import Answers
    from null_gpu.peers import imitate_torchrun

    # Printing a tensor's values reads sizes from the device.
    torch.Tensor.__repr__ = lambda self, **_: f"tensor{list(self.shape)}"  # type: ignore[method-assign, assignment]
    if role.world_size is not None:
        imitate_torchrun(role.rank, role.world_size)
    with readback.intercepted(Answers(skew=role.skew, load=role.load)):
        yield


def run_program(command: Sequence[str]) -> None:
    """Do in this process what `python *command` does, for `script.py ARGS` or `-m module ARGS`."""
    if command[0] == "-m":
        sys.argv = list(command[1:])
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(command)
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        runpy.run_path(command[0], run_name="__main__")
