"""When a run's checkpoints are written, finished and pruned."""

from __future__ import annotations

from collections.abc import Callable

from megatron_lite.engine.result import StepResult
from megatron_lite.storage import Location
from megatron_lite.training.from_flags import Engine
from megatron_lite.training.milestones import Milestones


class RunCheckpoints:
    """Every rank has one, in the same state.

    Args:
        latest: The iteration of the folder's newest checkpoint, if it has one.
        say: Takes notices.
        on_saved: Is told of each checkpoint once it is whole, before any older one is pruned.
    """

    def __init__(
        self,
        engine: Engine,
        latest: int | None,
        say: Callable[[str], None],
        *,
        on_saved: Callable[[Location], None] | None = None,
    ) -> None:
        self.latest = latest
        self._engine = engine
        self._config = engine.job.checkpoint
        self._milestones = Milestones(self._config, engine.run_record)
        self._say = say
        self._on_saved = on_saved
        self._in_flight: Location | None = None
        self._unpruned = latest is not None
        engine.votes |= {"saving": lambda: engine.saver.running, "save_failed": lambda: engine.saver.failed}

    @property
    def behind(self) -> bool:
        """Whether there is anything to save."""
        return bool(self._config.save) and self.latest != self._engine.iteration

    @property
    def at_milestone(self) -> bool:
        """Whether --save-retain-interval keeps this iteration's checkpoint."""
        return self._milestones.includes(self._engine.iteration)

    def save(self, background: bool) -> None:
        self.finish()
        self._engine.run_record = self._engine.run_record | self._milestones.record([self._engine.iteration])
        path = self._engine.save(self._config.save or "", optimizer=self._config.save_optim, background=background)
        self.latest = self._engine.iteration
        self._in_flight = path if background else None
        self._unpruned = True
        if not background:
            self._announce(path)

    def poll(self, result: StepResult) -> None:
        """Finish the save in flight if, during this step, it had ended on all ranks or failed on any."""
        if result.votes("save_failed") or not result.votes("saving"):
            self.finish()

    def finish(self) -> None:
        if path := self._in_flight:
            self._in_flight = None
            self._engine.saver.finish()
            self._announce(path)

    def _announce(self, path: Location) -> None:
        self._say(f"Saved {path}.")
        if self._on_saved is not None:
            self._on_saved(path)

    def prune(self, least: int = 1) -> None:
        """Call this only after a finite step: weights that are finite may still be ruined."""
        config = self._config
        if config.save and config.newest_kept and self._unpruned and not self._in_flight:
            keep = max(config.newest_kept, least)
            self._engine.saver.prune(config.save, keep, spares=self._milestones.includes)
            self._unpruned = False


Saves = RunCheckpoints  # Its name in the first release.
