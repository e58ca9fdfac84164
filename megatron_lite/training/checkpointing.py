"""When a run's checkpoints are written, finished and pruned."""

from __future__ import annotations

from collections.abc import Callable

from megatron_lite.engine.result import StepResult
from megatron_lite.training.from_flags import Engine


class Saves:
    """Every rank has one, in the same state. `latest` is the iteration of the folder's newest checkpoint, if any."""

    def __init__(self, engine: Engine, latest: int | None, say: Callable[[str], None]) -> None:
        self._engine, self._config, self._say = engine, engine.job.checkpoint, say
        self.latest, self._in_flight, self._unpruned = latest, False, latest is not None
        engine.votes |= {"saving": lambda: engine.saver.running, "save_failed": lambda: engine.saver.failed}

    @property
    def behind(self) -> bool:
        """Whether there is anything to save."""
        return bool(self._config.save) and self.latest != self._engine.iteration

    def save(self, background: bool) -> None:
        self.finish()
        path = self._engine.save(self._config.save or "", optimizer=self._config.save_optim, background=background)
        self.latest, self._in_flight, self._unpruned = self._engine.iteration, background, True
        if not background:
            self._say(f"Saved {path}.")

    def poll(self, result: StepResult) -> None:
        """Finish the save in flight if, during this step, it had ended on all ranks or failed on any."""
        if result.votes("save_failed") or not result.votes("saving"):
            self.finish()

    def finish(self) -> None:
        if self._in_flight:
            self._in_flight = False
            self._say(f"Saved {self._engine.saver.finish()}.")

    def prune(self, least: int = 1) -> None:
        """Call this only after a finite step: weights that are finite may still be ruined."""
        config = self._config
        if config.save and config.keep_last and self._unpruned and not self._in_flight:
            self._engine.saver.prune(config.save, max(config.keep_last, least))
            self._unpruned = False
