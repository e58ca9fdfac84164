"""What a user allows a command to leave out of a stored model, with --leave-out."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import escape

from megatron_lite.errors import CheckpointError

_NAMES_SHOWN, _NAME_LENGTH = 8, 120


def describe_names(names: Iterable[str]) -> str:
    """A list of bounded length for a message: "head.bias, head.weight", or the first few "and 12 more"."""
    names = list(names)
    shown = ", ".join(name[:_NAME_LENGTH] for name in names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown


class Omissions:
    """A reader hands `allow` each name that it has no use for, and calls `report` when it has seen them all."""

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self._globs = [globs] if isinstance(globs, str) else list(globs)
        self._left_out: list[str] = []

    def covers(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._globs)

    def allow(self, names: Iterable[str], refusal: Callable[[list[str]], str]) -> None:
        """Raise unless a glob matches each name. `refusal` words the cause, given the names that none matches."""
        names = sorted(names)
        refused = [name for name in names if not self.covers(name)]
        if refused:
            globs = _globs_for(refused)
            raise CheckpointError(
                f"{refusal(refused)} To accept the loss, add --leave-out {shlex.join(globs)} "
                f"(in Python, leave_out={globs!r})."
            )
        self._left_out += names

    def used_globs(self) -> tuple[str, ...]:
        return tuple(glob for glob in self._globs if any(fnmatchcase(name, glob) for name in self._left_out))

    def report(self, *, used_elsewhere: Sequence[str] = ()) -> None:
        for notice in self.notices(used_elsewhere=used_elsewhere):
            warnings.warn(notice, stacklevel=3)

    def notices(self, *, used_elsewhere: Sequence[str] = ()) -> Iterator[str]:
        """The globs in `used_elsewhere` are not called idle, since another step has a use for them, or may have."""
        if self._left_out:
            yield f"Left out, as --leave-out asks: {describe_names(self._left_out)}."
        used = {*self.used_globs(), *used_elsewhere}
        if idle := [glob for glob in self._globs if glob not in used]:
            yield (
                f"--leave-out {describe_names(idle)} changes nothing: it applies only to what the model has no "
                "place for, and matches none of that."
            )


def _globs_for(names: list[str]) -> list[str]:
    """A few that between them match every name: a module of its own, such as a custom head, is one."""
    modules = {name.partition(".")[0] for name in names}
    if len(names) > 1 and len(modules) == 1 and all("." in name for name in names):
        globs = [f"{escape(modules.pop())}.*"]
    else:
        globs = [escape(name) for name in names]
    if len(globs) > 3 or max(map(len, globs)) > _NAME_LENGTH:
        return ["*"]
    return globs
