"""A plan of phases: what a phase may change, and the job that each one amounts to."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.architecture.reach import REACH_SETTINGS
from megatron_lite.architecture.requirements import require
from megatron_lite.config.job import JobConfig, Phase

_BLEND_SETTINGS = ("data_path", "data_args_path", "train_data_path", "per_split_data_args_path")
_DATA_SETTINGS = (*_BLEND_SETTINGS, "whole_windows")
_TRAINING_SETTINGS = ("seq_length", "global_batch_size", "micro_batch_size")
PHASE_SETTINGS = (*_DATA_SETTINGS, *_TRAINING_SETTINGS, *REACH_SETTINGS)

# A phase's setting ends those that said the same thing in another way.
_REPLACES: dict[str, dict[str, Any]] = {
    "data_path": {"data_args_path": None},
    "data_args_path": {"data_path": ()},
    "global_batch_size": {"rampup_batch_size": (), "step_batch_size_schedule": None},
}


def check_phases(job: JobConfig) -> None:
    """Refuse a plan that is malformed, whatever the layout and the data."""
    latest = {"after_iteration": 0, "after_tokens": 0}
    for phase in job.training.phases:
        starts = {name: value for name in latest if (value := getattr(phase, name)) is not None}
        require(len(starts) == 1, "Each phase needs one start: after-iteration, or after-tokens.")
        ((name, start),) = starts.items()
        require(
            start > latest[name],
            f"The phase {phase} must start later than {latest[name]:,}. List the phases in order. The first one needs "
            "no entry: it has the run's own settings.",
        )
        latest[name] = start
        require(phase.settings, f"The phase {phase} changes nothing. Give it a setting, or remove it.")
        for name in phase.settings:
            require(
                name in PHASE_SETTINGS,
                f"The phase {phase} sets {name.replace('_', '-')}, but a phase may change only the blend, seq-length, "
                "the batch sizes, RoPE's base and scaling, windows and max-position-embeddings. For anything else, "
                "stop there with --exit-interval, and resume with that flag.",
            )
        require(
            sum(name in phase.settings for name in _BLEND_SETTINGS) < 2,
            f"The phase {phase} gives its blend twice. Keep one.",
        )
        require(phase.settings.get("seq_length", 1), f"The phase {phase} gives seq-length no value. Give it one.")
        require(
            phase.settings.get("global_batch_size", 1),
            f"The phase {phase} gives global-batch-size no value. Give it one.",
        )
        require(
            "micro_batch_size" not in phase.settings
            or job.training.global_batch_size
            or job.training.step_batch_size_schedule,
            f"The phase {phase} sets micro-batch-size, which the default batch follows. Give --global-batch-size.",
        )


def set_phase_settings(job: JobConfig, settings: Mapping[str, Any]) -> None:
    """Change `job` in place."""
    for name, value in settings.items():
        if name in REACH_SETTINGS:
            if job.model.setting(name) != value:
                job.model.set_setting(name, value)
        else:
            setattr(job.data if name in _DATA_SETTINGS else job.training, name, value)


def phase_settings_of(job: JobConfig) -> dict[str, Any]:
    """All that may differ between the phases of a run. Setting these makes any of them into `job`."""
    values = {name: job.model.setting(name) for name in REACH_SETTINGS}
    values |= {name: getattr(job.data, name) for name in _DATA_SETTINGS}
    for name in (*_TRAINING_SETTINGS, *_REPLACES["global_batch_size"], "phases"):
        values[name] = getattr(job.training, name)
    return values


def with_phase_settings(job: JobConfig, settings: Mapping[str, Any]) -> JobConfig:
    """An editable copy of `job`, with these settings."""
    sections: dict[str, Any] = {name: copy.copy(section) for name, section in job.sections().items()}
    changed = JobConfig(**sections)
    set_phase_settings(changed, settings)
    return changed


def next_phase(job: JobConfig) -> JobConfig:
    """`job`, once the first of its phases has begun."""
    phase, *later = job.training.phases
    settings: dict[str, Any] = {"phases": tuple(later)}
    if job.model.position_embedding_type != "learned_absolute":  # So that a shorter phase does not forget a longer one.
        longest = max(job.model.max_position_embeddings or 0, job.training.seq_length or 0)
        settings["max_position_embeddings"] = longest or None
    for name in phase.settings:
        settings |= _REPLACES.get(name, {})
    return with_phase_settings(job, settings | dict(phase.settings))


def later_phases(job: JobConfig) -> Iterator[tuple[Phase, JobConfig]]:
    """Each phase that is still to come, with its job."""
    for phase in job.training.phases:
        job = next_phase(job)
        yield phase, job


def sized_for_all_phases(job: JobConfig) -> JobConfig:
    """The job of the largest phase, to find a layout for. Each phase is listed after it, so that a layout suits all."""
    if not job.training.phases:
        return job
    starts = [Phase(settings={}), *job.training.phases]
    jobs = [job, *(later for _, later in later_phases(job))]
    restated = []
    for start, each in zip(starts, jobs, strict=True):
        settings = phase_settings_of(each)
        del settings["phases"]
        if not sets_micro_batch(job):  # Then the search may choose it, for all.
            del settings["micro_batch_size"]
        restated.append(replace(start, settings=settings))
    return with_phase_settings(largest_phase(job), {"phases": tuple(restated)})


def with_phases_of(sized: JobConfig, job: JobConfig) -> JobConfig:
    """`job` again, in the layout that `sized_for_all_phases(job)` has been given."""
    if not job.training.phases:
        return sized
    settings = phase_settings_of(job)
    if not sets_micro_batch(job):
        del settings["micro_batch_size"]
    return with_phase_settings(sized, settings)


def sets_micro_batch(job: JobConfig) -> bool:
    return any("micro_batch_size" in phase.settings for phase in job.training.phases)


def largest_phase(job: JobConfig) -> JobConfig:
    """The job, of this phase or a later one, that has most tokens in a micro-batch, and so needs most memory."""

    def demand(candidate: JobConfig) -> tuple[int, int]:
        length = candidate.training.seq_length or 0
        return length * candidate.training.micro_batch_size, length

    return max([job, *(later for _, later in later_phases(job))], key=demand)
