"""A trace of a few steps, for chrome://tracing or Perfetto."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from megatron_lite.config import LoggingConfig
from megatron_lite.notices import notify
from megatron_lite.paths import is_url
from megatron_lite.training.from_flags import Engine

Batch = TypeVar("Batch")

_TAIL_BYTES = 8192


def traced(batches: Iterable[Batch], engine: Engine, say: Callable[[str], None]) -> Iterator[Batch]:
    """Pass the batches on. Under --profile, record the steps after --profile-step-start, up to --profile-step-end."""
    config = engine.job.logging
    rank = engine.context.rank
    profiler = None
    covered = False
    try:
        for batch in batches:
            wanted = config.profile and config.profile_step_start <= engine.iteration < config.profile_step_end
            covered |= wanted
            if wanted and profiler is None and rank in config.profile_ranks:
                profiler = torch.profiler.profile()
                profiler.start()
            yield batch
            if profiler is not None and engine.iteration >= config.profile_step_end:
                _write(profiler, config, rank)
                profiler = None
    finally:
        if profiler is not None:
            _write(profiler, config, rank)
    if config.profile and not covered:
        say("No step lay between --profile-step-start and --profile-step-end, so there is no trace.")


def _write(profiler: torch.profiler.profile, config: LoggingConfig, rank: int) -> None:
    """Each rank reports its own trace, since no other can tell whether it was written."""
    profiler.stop()
    folder = config.tensorboard_dir or "."
    path = Path("." if is_url(folder) else folder, f"trace_rank{rank}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        profiler.export_chrome_trace(str(path))
        _check_whole(path)
        outcome = f"Wrote {path}."
    except (OSError, RuntimeError) as error:
        outcome = f"Warning: the trace {path} could not be written: {error}. Check that its disk has room."
        with suppress(OSError):
            path.unlink()
    notify(outcome)


def _check_whole(path: Path) -> None:
    """The profiler ignores a write that fails. The last entry that it writes is the trace's name."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read()
    if b'"traceName"' not in tail or not tail.rstrip().endswith(b"}"):
        raise OSError("it was cut short")
