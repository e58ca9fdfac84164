"""Gives one start of a job a part of torchrun's store to itself.

The store outlives a restart, and nodes count restarts differently. A restarted rank would otherwise read a dead
peer's address, and hang or fail.
"""

from __future__ import annotations

import secrets
import time
from typing import Any

from megatron_lite.errors import ConfigError

_POLL_SECONDS = 0.02
_CHILDREN = 32


def agree_on_session(store: Any, rank: int, size: int, timeout_seconds: float) -> str:
    """A new name, the same on all ranks.

    The name goes down a tree from rank 0, so that no rank talks to many others. Each posts a random greeting,
    and its parent answers under it. Only a live rank reads its answer, and signs in.
    """
    session = secrets.token_hex(8)
    if rank:
        greeting = session
        store.set(f"greeting/{rank}", greeting)
        session = store.get(f"answer/{greeting}").decode()
        store.set(f"{session}/present/{rank}", "")
    deadline = time.monotonic() + timeout_seconds
    missing = list(range(size)[rank * _CHILDREN + 1 :][:_CHILDREN])
    while missing := [child for child in missing if not store.check([f"{session}/present/{child}"])]:
        if time.monotonic() > deadline:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ConfigError(
                f"Rank {missing[0]}{others} did not join within --distributed-timeout-minutes. Look at its node's log, "
                "and check that it can reach this one."
            )
        for child in missing:
            if store.check([f"greeting/{child}"]):
                store.set(f"answer/{store.get(f'greeting/{child}').decode()}", session)
        time.sleep(_POLL_SECONDS)
    return session
