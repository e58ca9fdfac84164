"""A command's part in torchrun's job, if there is one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megatron_lite.config import JobConfig

if TYPE_CHECKING:
    from megatron_lite.comm import Group


@contextmanager
def joined_world(job: JobConfig) -> Iterator[Group]:
    """All ranks leave the block together. One that fails does not wait, since the others may never come."""
    from megatron_lite import parallel_state
    from megatron_lite.comm import shutdown_world

    world = parallel_state.get_world(job.training.distributed_backend, job.training.distributed_timeout_minutes)
    yield world
    world.barrier()
    shutdown_world()
