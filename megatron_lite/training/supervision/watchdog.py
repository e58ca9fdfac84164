"""Ends the job on every rank when one raises, dies or stalls, and says which one it was.

A thread on each rank posts what the rank is doing to torchrun's store, which works while collectives do not. A rank
that raises posts the verdict itself. One whose call breaks, or has waited nearly the whole timeout, raises the alarm
and reads the others' posts: at fault are those that have fallen silent, or else those whose call has failed, or else
those that are not waiting. So does a rank that has made no call for that long, since all may hang on one file system.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from megatron_lite.comm import Group, job_store
from megatron_lite.comm.activity import ACTIVITY, BrokenCallError
from megatron_lite.errors import JobError, UserError
from megatron_lite.failure import print_once
from megatron_lite.layout import Layout
from megatron_lite.layout.grid import describe_rank

# Of the timeout. The back end's own would end the rank without a word on who is at fault.
_PATIENCE = 0.7
# Calls to the store by all ranks together, while the job is well: looks for an alarm, and posts.
_LOOKS_PER_SECOND = 1000
_POSTS_PER_SECOND = 100
_RANKS_SHOWN = 8
_ERRORS_SHOWN = 3

Post = dict[str, Any]


@dataclass
class Watch:
    """What the job tells its watchdog as it goes.

    Attributes:
        layout: None until the job is settled. A user's mistake is then every rank's, and is raised as it is.
        expects_calls: Whether a rank that makes no call has stalled, even if no other waits for it.
    """

    layout: Layout | None
    expects_calls: bool = False


def diagnose(posts: list[Post | None], layout: Layout | None) -> str:
    """`posts` has each rank's latest, which is an `answer` if it was made after the alarm."""

    def line(rank: int, fate: str) -> str:
        post = posts[rank] or {}
        call = f"in the {post['call']}" if post.get("call") else f"after the {post.get('last') or 'start'}"
        if not post:
            return f"  {describe_rank(layout, rank)} {fate} {call}"
        place = f"on {post['host']}, process {post['pid']},"
        return f"  {describe_rank(layout, rank)} {place} {fate} {call}, at {post['where']}"

    answers = {rank: post for rank, post in enumerate(posts) if post and post["answer"]}
    silent = [rank for rank in range(len(posts)) if rank not in answers]
    failed = [rank for rank, post in answers.items() if post["error"]]
    stalled = [rank for rank, post in answers.items() if not post["call"]]
    waiting = [rank for rank, post in answers.items() if post["call"]]
    headline = "The job has stopped, because of:"
    if waiting:
        headline = f"The job has stopped. Rank {waiting[0]} waited in the {answers[waiting[0]]['call']}, because of:"
    way_out = "Run the same command again to resume."
    if silent:
        lines = [line(rank, "has died or is frozen. It was last seen") for rank in silent]
    elif failed:
        headline = "The job has stopped, because a call failed:"
        lines = [line(rank, "got an error") for rank in failed]
        way_out = "Mend what that error names (NCCL_DEBUG=WARN makes NCCL say more), then run the same command again."
    elif stalled:
        lines = [line(rank, "has stalled") for rank in stalled]
    else:
        headline = "The job has stopped with every rank waiting, so a link or a GPU has failed, or the calls differ:"
        counts = Counter(post["call"] for post in answers.values())
        lines = [line(rank, "waits") for rank in sorted(answers, key=lambda rank: counts[answers[rank]["call"]])]
    if len(lines) > _RANKS_SHOWN:
        lines[_RANKS_SHOWN:] = [f"  and {len(lines) - _RANKS_SHOWN} more"]
    # Once one rank's call has failed, its peers' fail too, and in other words. Each wording is given once.
    first_to_say = {answers[rank]["error"]: rank for rank in reversed(failed)}
    for error, rank in sorted(first_to_say.items(), key=itemgetter(1))[:_ERRORS_SHOWN]:
        lines.append(f"Rank {rank}'s back end said: {error}")
    if (silent or stalled) and not failed:  # The alarm came from the clock.
        way_out += " If that rank was only slow, raise --distributed-timeout-minutes."
    return "\n".join([headline, *lines, way_out])


def _back_end_text(error: BrokenCallError) -> str:
    """On one line, without the C++ stack. NCCL gives the cause last, after "Last error:"."""
    text, _, _ = str(error.__cause__ or error).partition("Exception raised from")
    return " ".join(text.split())


class _Watchdog:
    def __init__(self, store: Any, world: Group, watch: Watch, timeout_seconds: float) -> None:
        self._store = store
        self._job = watch
        self._device = world.device
        self._rank = world.rank()
        self._size = world.size()
        self._prefix = world.all_gather_json(secrets.token_hex(8))[0]
        self._patience = _PATIENCE * timeout_seconds
        self._period = max(min(timeout_seconds / 40, 0.5), world.size() / _LOOKS_PER_SECOND)
        self._post_period = world.size() / _POSTS_PER_SECOND
        self._posted = -math.inf
        self._has_answered = False
        self._main = threading.get_ident()
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._contact = time.monotonic()
        self._error: str | None = None
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._watch, self._watch_the_store)]

    def start(self) -> None:
        ACTIVITY.watched = True
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        ACTIVITY.watched = False
        self._over.set()
        for thread in self._threads:
            thread.join(4 * self._period)

    def verdict_on(self, error: Exception) -> tuple[str, int]:
        """The job's message and exit code, after this rank has raised `error`."""
        with self._lock:
            self._over.set()
            if isinstance(error, BrokenCallError):
                self._error = _back_end_text(error)
                try:
                    return self._investigate()
                except RuntimeError:
                    return self._without_store(), 1
            who = f"{describe_rank(self._job.layout, self._rank)} on {os.uname().nodename}"
            if ACTIVITY.last:
                who += f", after the {ACTIVITY.last}"
            if isinstance(error, UserError):
                verdict = f"{error}\nRaised on {who}.", 2
            else:
                last = traceback.extract_tb(error.__traceback__)[-1]
                verdict = f"{who}, raised {error!r} in {last.name} ({last.filename}:{last.lineno}).", 1
            with suppress(RuntimeError):
                self._settle(*verdict)
            return verdict

    def _select_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _watch(self) -> None:
        self._select_device()
        while not self._over.wait(self._period):
            with self._lock, suppress(RuntimeError):  # A lost store is the other thread's to notice.
                if self._over.is_set():
                    return
                wait = ACTIVITY.oldest_unfinished()
                alarmed = self._has("alarm")
                if alarmed or time.monotonic() - self._posted >= self._post_period:
                    self._post(answer=alarmed)
                since = None
                if wait:
                    since = wait.since
                elif self._job.expects_calls:
                    since = ACTIVITY.finished_at
                if (alarmed and self._has("verdict")) or (since and time.monotonic() - since > self._patience):
                    _end(*self._investigate())

    def _watch_the_store(self) -> None:
        """A call to a store whose node has gone may never return."""
        self._select_device()
        while not self._over.wait(self._period):
            wait = ACTIVITY.oldest_unfinished()
            if wait and time.monotonic() - max(self._contact, wait.since) > self._patience + 4 * self._period:
                _end(self._without_store(), 1)

    def _without_store(self) -> str:
        message = (
            f"The job has stopped: {describe_rank(self._job.layout, self._rank)} waited in the "
            f"{ACTIVITY.oldest_unfinished()}, and the node that holds torchrun's store, which is that of "
            f"{describe_rank(self._job.layout, 0)}, does not answer. Run the same command again to resume."
        )
        return f"{message}\nRank {self._rank}'s back end said: {self._error}" if self._error else message

    def _investigate(self) -> tuple[str, int]:
        self._post(answer=True)
        self._store.set(self._key("alarm"), "")
        deadline = time.monotonic() + max(4 * self._period, 1.5)
        # The first to ask reads the posts. The others step in only if it dies too.
        reads = self._store.add(self._key("investigators"), 1) == 1
        if not reads:
            deadline += 8 * self._period + 2
        while not self._has("verdict"):
            late = time.monotonic() > deadline
            if late or (reads and self._store.add(self._key("answers"), 0) == self._size):
                self._settle(diagnose(self._read_posts(), self._job.layout), 1)
                break
            time.sleep(self._period / 2)
        message, code = json.loads(self._store.get(self._key("verdict")))
        return message, code

    def _settle(self, message: str, code: int) -> None:
        """The first verdict stands."""
        self._store.compare_set(self._key("verdict"), "", json.dumps([message, code]))
        self._store.set(self._key("alarm"), "")

    def _read_posts(self) -> list[Post | None]:
        keys = [self._key(str(rank)) for rank in range(self._size)]
        posted = keys if self._store.check(keys) else [key for key in keys if self._store.check([key])]
        posts = dict(zip(posted, map(json.loads, self._store.multi_get(posted)), strict=True))
        return [posts.get(key) for key in keys]

    def _post(self, *, answer: bool) -> None:
        wait = ACTIVITY.oldest_unfinished()
        frame = sys._current_frames().get(self._main)
        where = frame and f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
        call = str(wait) if wait and wait.is_reached() else None
        post: Post = {"answer": answer, "call": call, "last": ACTIVITY.last and str(ACTIVITY.last)}
        post |= {"where": where, "host": os.uname().nodename, "pid": os.getpid(), "error": self._error}
        self._store.set(self._key(str(self._rank)), json.dumps(post))
        self._posted = time.monotonic()
        if answer and not self._has_answered:
            self._has_answered = True
            self._store.add(self._key("answers"), 1)

    def _has(self, name: str) -> bool:
        found = self._store.check([self._key(name)])
        self._contact = time.monotonic()
        return found

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"


def _end(message: str, code: int) -> None:
    """The main thread may be in a call that nothing can interrupt."""
    print_once(f"error: {message}")
    os._exit(code)


@contextmanager
def watched(world: Group, layout: Layout | None, timeout_minutes: float) -> Iterator[Watch]:
    """Every rank enters this together. Inside, a failure of any rank ends the process of each.

        with watched(engine.context.world, engine.context.layout, timeout_minutes=10):
            engine.train_step(batch)

    Args:
        world: The group of all ranks. With one process there is nothing to watch.
        layout: Lets a report name a rank's coordinates.
        timeout_minutes: A dead or stalled rank ends the job within this time.
    """
    store = job_store(world)
    watch = Watch(layout)
    if store is None:
        yield watch
        return
    watchdog = _Watchdog(store, world, watch, 60 * timeout_minutes)
    watchdog.start()
    try:
        yield watch
    except Exception as error:
        if isinstance(error, UserError) and (error.agreed or watch.layout is None):
            raise
        message, code = watchdog.verdict_on(error)
        if isinstance(error, BrokenCallError | UserError):
            raise (UserError if code == 2 else JobError)(message) from error
        print_once(f"error: {message}")
        raise
    finally:
        watchdog.stop()
