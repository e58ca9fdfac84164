"""`--wandb-project`: the curves, through W&B's own client. Every call to it is made on a thread of its own."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from megatron_lite.config import JobConfig
from megatron_lite.paths import is_url
from megatron_lite.resolution.changes import run_settings, shortened
from megatron_lite.training.logs.writer_thread import PATIENCE_SECONDS, WriterThread

WANDB_RUN = "wandb"
"""Where `Metadata.run` keeps what `identify_run` gives."""
# The client waits for a pending start before it lets the process end, so a server that is down must not take long.
_START_SECONDS = 20.0


class CurvePoint(NamedTuple):
    """Values by tag. With `consumed_samples`, they can be drawn against the samples too."""

    iteration: int
    values: Mapping[str, float]
    consumed_samples: int | None = None


def identify_run(job: JobConfig, stored: object) -> dict[str, str | None]:
    """The W&B run to write to: the `stored` one of the checkpoint, unless the flags now name another."""
    logging = job.logging
    names = {"entity": logging.wandb_entity, "project": logging.wandb_project, "name": logging.wandb_exp_name}
    run_id = secrets.token_hex(6)
    given = {key: name for key, name in names.items() if name}
    if isinstance(stored, dict) and isinstance(stored.get("id"), str) and given.items() <= stored.items():
        run_id = stored["id"]
        names = {key: stored.get(key) for key in names}
    return {**names, "id": os.environ.get("WANDB_RUN_ID") or run_id}


class WandbLog:
    """One start of one W&B run.

    Args:
        identity: As `identify_run` gives it.
        warn: Takes notices.
    """

    def __init__(self, job: JobConfig, identity: Mapping[str, str | None], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._run: Any = None
        self._thread = WriterThread("wandb", self._warn_of_failure)
        folder = job.logging.wandb_save_dir
        if not folder and job.checkpoint.save and not is_url(job.checkpoint.save):
            folder = os.path.join(job.checkpoint.save, "wandb")
        settings = {flag.removeprefix("--").replace("-", "_"): value for flag, value in run_settings(job).items()}
        self._arguments: dict[str, Any] = {
            **identity,
            "dir": folder or None,
            "config": job.model.architecture() | settings,
        }
        try:
            # By name, since W&B's own folder of logs, `wandb/`, imports as an empty package.
            from wandb import Settings, init
        except Exception as error:  # Scripts gave these flags before they did anything, and must still run.
            warn(f'Warning: nothing is logged to W&B ({error}). For that, run: pip install "megatron-lite[wandb]"')
        else:
            self._thread.submit(partial(self._start, init, Settings))

    def plot(self, points: Iterable[CurvePoint]) -> None:
        """Returns at once. `points` is read on the other thread."""
        self._thread.submit(partial(self._log, points))

    def close(self, *, failed: bool) -> None:
        self._thread.close(last=partial(self._finish, exit_code=int(failed)))

    def _start(self, init: Callable[..., Any], settings_class: Callable[..., Any]) -> None:
        if self._arguments["dir"]:
            with suppress(OSError):  # The client then says so, and takes a temporary folder.
                os.makedirs(self._arguments["dir"], exist_ok=True)
        settings = settings_class(
            console="off",  # It would put itself in the place of sys.stdout, under the training thread's feet.
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _START_SECONDS)),
            finish_timeout=PATIENCE_SECONDS / 2,
            finish_timeout_raises=True,
            stop_fn=self._decline_to_stop,
        )
        start = partial(init, **self._arguments, settings=settings, reinit="create_new", allow_val_change=True)
        try:
            run = start(resume="allow")
        except Exception as error:
            run_id = self._arguments["id"]
            run = start(mode="offline", id=f"{run_id}-offline")  # The client holds on to the id of a failed start.
            self._warn(
                f"Warning: W&B did not start: {shortened(error).rstrip('.')}. The points are kept offline. To upload "
                f"them later: wandb sync --id {run_id} {run.settings.sync_dir}"
            )
        # W&B drops what is logged at a step that it has seen, as after a kill or a roll-back. So its own steps only
        # count the rows, and the curves are drawn against ours.
        run.define_metric("*", step_metric="iteration")
        self._run = run

    def _log(self, points: Iterable[CurvePoint]) -> None:
        if self._run is None:
            return
        rows: dict[int, dict[str, float]] = {}
        for iteration, values, consumed_samples in points:
            row = rows.setdefault(iteration, {"iteration": iteration})
            row.update(values)
            if consumed_samples is not None:
                row["samples vs steps"] = consumed_samples
        for row in rows.values():
            self._run.log(row)

    def _finish(self, *, exit_code: int) -> None:
        if self._run is not None:
            self._run.finish(exit_code=exit_code)

    def _decline_to_stop(self) -> None:
        """The client would interrupt this one rank, and the steps since the last save would be lost."""
        self._warn("W&B asks to stop the run, which goes on. To save and stop, send the job SIGTERM.")

    def _warn_of_failure(self, cause: str) -> None:
        self._warn(
            f"Warning: cannot log to W&B: {shortened(cause).rstrip('.')}. It may lack points; training is not affected."
        )
