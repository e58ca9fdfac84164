"""Learning-rate schedules, as pure functions of a run's progress."""

from __future__ import annotations

import math
from collections.abc import Callable

from megatron_lite.config import OptimizerConfig, TrainingConfig
from megatron_lite.errors import ConfigError

# The share of (peak - minimum) that is left, by the share of the decay that is done.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


class LearningRate:
    """Megatron-LM's schedules. A step takes the rate of the samples before it, so warm-up starts at its
    initial value. A run counted in iterations counts each as one full batch; one with no length never decays.
    """

    def __init__(self, config: OptimizerConfig, training: TrainingConfig, full_batch: int) -> None:
        self._config = config
        self._batch = full_batch if training.train_samples is None else None
        if self._batch is None:
            self._end = float(config.lr_decay_samples or training.train_samples or math.inf)
            self._warmup = float(config.lr_warmup_samples)
            self._final = config.lr_wsd_decay_samples or 0
        else:
            self._end = (config.lr_decay_iters or training.train_iters or math.inf) * full_batch
            self._warmup = config.lr_warmup_iters * full_batch
            self._final = (config.lr_wsd_decay_iters or 0) * full_batch
        if config.lr_warmup_fraction is not None and self._end < math.inf:
            self._warmup = config.lr_warmup_fraction * self._end

    def at(self, iteration: int, consumed_samples: int) -> tuple[float, float]:
        """The rates of the step after this progress: the general one, and that of embeddings and head."""
        config = self._config
        if config.lr is None:
            raise ConfigError("Give the learning rate: --lr, or OptimizerConfig(lr=...).")
        clock = consumed_samples if self._batch is None else iteration * self._batch
        clock = max(clock - config.lr_schedule_start * (self._batch or 1), 0)
        general = self._rate(clock, config.lr, config.min_lr)
        if config.decoupled_lr is None:
            return general, general
        floor = config.min_lr if config.decoupled_min_lr is None else config.decoupled_min_lr
        return general, self._rate(clock, config.decoupled_lr, floor)

    def _rate(self, clock: int, peak: float, floor: float) -> float:
        config = self._config
        style = self._config.lr_decay_style
        if self._warmup and clock <= self._warmup:
            return config.lr_warmup_init + (peak - config.lr_warmup_init) * clock / self._warmup
        if style == "constant" or (self._end == math.inf and style != "inverse-square-root"):
            return peak
        if clock > self._end:
            return floor
        if style == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(self._warmup, 1) / max(clock, 1)))
        start = self._warmup
        if style == "WSD" and not self._final:
            return peak
        if style == "WSD":
            start = self._end - self._final
            style = config.lr_wsd_decay_style
        return floor + (peak - floor) * _SHAPES[style](max(clock - start, 0) / (self._end - start))
