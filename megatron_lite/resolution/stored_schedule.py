"""Serves --use-checkpoint-opt-param-scheduler: a resumed run keeps the rates that it was started with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megatron_lite.config import JobConfig
from megatron_lite.config.settings import Setting, all_settings
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.resolution.weight_source import WeightSource

_FLAG = "--use-checkpoint-opt-param-scheduler"
_BESIDE_THE_SHAPE = ("lr", "min_lr", "decoupled_lr", "decoupled_min_lr", "weight_decay")


def keep_stored_schedule(job: JobConfig, source: WeightSource) -> list[str]:
    """Give `job` the schedule of the run in `source`. Returns a notice of the flags that this overrules."""
    stored = dict(source.metadata.settings)
    if stored.get("--lr") is None:
        raise ConfigError(f"{source.path} records no learning rate for {_FLAG} to keep. Drop that flag.")
    unit = "iters" if stored.get("--train-samples") is None else "samples"
    if (unit == "iters") != (job.training.train_samples is None):
        raise ConfigError(
            f"{_FLAG} keeps a schedule that is counted in {unit}. Give the run's length as --train-{unit}, or drop "
            "that flag."
        )
    # The decay ends where it was to end, even if the run is now longer.
    decay = f"--lr-decay-{unit}"
    if stored.get(decay) is None and stored.get(f"--train-{unit}") != getattr(job.training, f"train_{unit}"):
        stored[decay] = stored.get(f"--train-{unit}") or None

    kept = []
    for setting in all_settings():
        if setting.section == "optimizer" and (setting.name.startswith("lr_") or setting.name in _BESIDE_THE_SHAPE):
            value = _stored_value(setting, stored, source)
            if value != getattr(job.optimizer, setting.name):
                setattr(job.optimizer, setting.name, value)
                kept.append(f"no {setting.flag}" if value is None else f"{setting.flag} {value}")
    return [f"{_FLAG} keeps the checkpoint's schedule: {', '.join(kept)}."] if kept else []


def _stored_value(setting: Setting, stored: Mapping[str, Any], source: WeightSource) -> Any:
    value = stored.get(setting.flag)
    try:
        return setting.default if value is None else setting.read([str(value)])
    except ValueError as error:
        raise CheckpointError(f"{source.path} has a damaged {setting.flag}: {error}. Drop {_FLAG}.") from None
