"""A run from where it stands to its end: each phase's job, steps and data, all checked before the first step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.option import flag_of
from megatron_lite.architecture.requirements import require
from megatron_lite.config import BatchSchedule, JobConfig
from megatron_lite.config.phases import check_phases, later_phases, next_phase
from megatron_lite.config.timeline import PhaseStart, RunTimeline, plan_steps
from megatron_lite.data import MockDataset, Splits
from megatron_lite.data.blend_files import with_blends_read
from megatron_lite.data.build import OpenFiles, Part, blend_parts, check_training_length, open_parts, sample_format
from megatron_lite.data.digests import indexed_sources
from megatron_lite.data.order import DataOrder, Mix
from megatron_lite.data.phased import PhasedDataset
from megatron_lite.data.sample import SampleFormat
from megatron_lite.data.vocabulary import scan_vocabulary
from megatron_lite.errors import DataError
from megatron_lite.resolution.changes import shortened
from megatron_lite.resolution.history import FirstPhase, History, phases_to_come, stored_history, stored_timeline
from megatron_lite.resolution.mixes import MixPlanner
from megatron_lite.resolution.resume import describe_idle_changes
from megatron_lite.resolution.weight_source import WeightSource


@dataclass(frozen=True, kw_only=True)
class Course:
    """The same on every rank.

    Attributes:
        phases: The present one, and those to come.
        parts: For each of them, what indexed files give to its splits. Empty if the run reads something else.
        form: Of the present phase's samples, if they are from indexed files.
    """

    history: History
    phases: tuple[PhaseStart, ...]
    last_iteration: int
    parts: tuple[list[list[Part]], ...] = ()
    files: OpenFiles
    form: SampleFormat | None = None

    def splits_of(self, number: int, present: Splits) -> Splits:
        """The datasets of a run that would start with `phases[number]`, given those of the `present` phase."""
        training = self.phases[number].job.training
        length = training.seq_length or 0
        if not number:
            return present
        if self.form is None:
            return Splits(*(_at_length(dataset, length) for dataset in present))
        return blend_parts(self.parts[number], replace(self.form, seq_length=length), training.seed, None)

    def in_order(self, splits: Splits) -> Splits:
        """Those `splits`, with the training samples of this run: each dataset goes on from its position."""
        if self.form is None:
            return splits
        train = PhasedDataset(self.history.order, self.files, self.form, splits.train.samples_per_epoch)
        return splits._replace(train=train)


def _at_length(dataset: Any, length: int) -> Any:
    """Of the data that is not from indexed files, only mock data can change its length."""
    if isinstance(dataset, MockDataset):
        return MockDataset(replace(dataset.form, seq_length=length), dataset.key)
    return dataset


def plain_course(job: JobConfig, dp: int, iteration: int, samples: int) -> Course:
    """For a caller who has made the datasets, and knows only how far the run has come."""
    timeline, phases = plan_steps(job, dp, iteration=iteration, samples=samples)
    first = FirstPhase(BatchSchedule(job.training, dp).full_size, job.training.seq_length or 1, job.training.seed)
    history = History(timeline, DataOrder(), first)
    last_iteration = _last_iteration(job, timeline, phases)
    return Course(history=history, phases=tuple(phases), last_iteration=last_iteration, files=OpenFiles())


def begin_reached_phases(
    job: JobConfig, resumed: WeightSource | None, notices: list[str]
) -> tuple[JobConfig, frozenset[str]]:
    """The job of a resumed run's next step, and the names that its phases have set."""
    check_phases(job)
    names: set[str] = set()
    if resumed is None or not resumed.iteration:
        return job, frozenset(names)
    samples = resumed.metadata.consumed_samples
    timeline = stored_timeline(resumed)
    tokens = timeline.tokens_in(samples) if timeline else samples * (job.training.seq_length or 0)
    job.training.resumed_samples = samples
    job.training.resumed_tokens = tokens
    trains = job.training.train_iters or job.training.train_samples or job.training.train_epochs
    if trains and not job.training.phases and (dropped := phases_to_come(resumed)):
        notices.append(
            f"WARNING: the checkpoint's command planned {len(dropped):,} more phase(s), from iteration "
            f"{dropped[0] + 1:,} on, and this one has no plan. To keep them, give the --config that lists them."
        )
    while job.training.phases and job.training.phases[0].has_begun(resumed.iteration, tokens):
        names.update(job.training.phases[0].settings)
        job = next_phase(job)
    if names:
        flags = ", ".join(sorted(flag_of(name) for name in names))
        notices.append(f"The plan's phases that have begun decide these, whatever the flags say: {flags}.")
    return job, frozenset(names)


def check_planned_changes(job: JobConfig) -> list[str]:
    """Refuse a later phase that a running model cannot follow. Returns notices."""
    notices = []
    before = model_spec(job.model)
    previous = job
    for phase, later in later_phases(job):
        notices += describe_idle_changes(previous.model, later.model)
        previous = later
        after = model_spec(later.model)
        require(
            after.embedding == before.embedding,
            f"The phase {phase} changes max-position-embeddings, which is the length of the position table. Give the "
            "run the longest from its start.",
        )
        for old, new in zip(before.layers, after.layers, strict=True):
            for was, now in zip(old.branches, new.branches, strict=True):
                require(
                    was == now or now.kind.built_in,
                    f"The phase {phase} changes RoPE or the window of {now.kind.name}, a plug-in's layer, which is "
                    "built with them. Stop there with --exit-interval, and resume with those flags.",
                )
    return notices


def plan_course(
    job: JobConfig, splits: Splits, resumed: WeightSource | None, notices: list[str], *, eod: int | None
) -> Course:
    """Opens the data of the later phases, and adds to `notices`. A length in epochs becomes one in steps, in `job`."""
    iteration = resumed.iteration if resumed else 0
    samples = resumed.metadata.consumed_samples if resumed else 0
    dp = job.model.layout(job.training.world_size).dp
    _check_data_can_follow(job)
    files = OpenFiles(indexed_sources(splits))
    parts = [open_parts(with_blends_read(job.data), files)] if job.data.names_indexed_files else []
    past = None
    if resumed and iteration:
        past = stored_history(resumed, files, notices, present=[part.source for part in parts[0][0]] if parts else ())
    timeline, phases = plan_steps(job, dp, past=past.timeline if past else None, iteration=iteration, samples=samples)
    if job.training.train_epochs is not None:
        _count_epochs_in_steps(job, splits.train.samples_per_epoch or 0, timeline, iteration, notices)
    last_iteration = _last_iteration(job, timeline, phases)
    notices += _describe_plan(job, timeline, phases, last_iteration)

    training = job.training
    length = training.seq_length or 0
    order = past.order.before(samples) if past else DataOrder()
    form = None
    if parts:
        form = sample_format(job.data, length, job.model.vocab_size, eod)
        parts += _open_later_phases(phases, parts[0], files, job.model.vocab_size)
        planner = MixPlanner(order)
        for (start, phase_job), phase_parts in zip(phases, parts, strict=True):
            notices += planner.add(phase_job, phase_parts, timeline.samples_after(start).start)
        planner.check_globs()
    elif order.mixes and order.mixes[-1].weights:
        order.append(Mix(first_sample=samples, seq_length=length, seed=training.seed, weights={}))
    first = past.first if past else FirstPhase(BatchSchedule(training, dp).full_size, length, training.seed)
    return Course(
        history=History(timeline, order, first, tuple(phase.iteration for phase in phases[1:])),
        phases=tuple(phases),
        last_iteration=last_iteration,
        parts=tuple(parts),
        files=files,
        form=form,
    )


def _check_data_can_follow(job: JobConfig) -> None:
    indexed = job.data.names_indexed_files
    flags = "--data-path or --train-data-path"
    require(indexed or not job.data.whole_windows, f"--whole-windows is for the datasets of {flags}. Drop it.")
    require(
        indexed or job.data.mock_data or not job.training.multiple_validation_sets,
        f"--multiple-validation-sets is for the datasets of {flags}. Drop it.",
    )
    for phase, later in later_phases(job):
        new_length = later.training.seq_length != job.training.seq_length
        new_blend = later.data != job.data
        require(
            indexed or not (new_blend or (new_length and not job.data.mock_data)),
            f"The phase {phase} changes the blend or seq-length, which only a run on {flags} can. For other data, "
            "start a new run from this one's end, with --pretrained-checkpoint.",
        )
        require(
            job.training.train_epochs is None or not (new_length or new_blend),
            f"The phase {phase} changes what an epoch is, so --train-epochs has no meaning. Use --train-iters.",
        )


def _open_later_phases(
    phases: Sequence[PhaseStart], present: list[list[Part]], files: OpenFiles, vocab_size: int
) -> list[list[list[Part]]]:
    opened = [present]
    for (_, before), (start, job) in pairwise(phases):
        try:
            parts = opened[-1] if job.data == before.data else open_parts(with_blends_read(job.data), files)
            if not parts[0]:
                raise DataError(
                    "The blend has no dataset to train on. Name one, or leave the key out to keep the blend."
                )
            check_training_length(parts[0], job.data, job.training.seq_length or 0)
        except DataError as error:
            raise DataError(f"In the phase after iteration {start:,}: {error}") from None
        opened.append(parts)
    scanned = {part.source.prefix for split in present for part in split}
    sources = {part.source.prefix: part.source for parts in opened for split in parts for part in split}
    scan_vocabulary([source for prefix, source in sources.items() if prefix not in scanned], vocab_size)
    return opened[1:]


def _count_epochs_in_steps(
    job: JobConfig, samples_per_epoch: int, timeline: RunTimeline, iteration: int, notices: list[str]
) -> None:
    training = job.training
    epochs = training.train_epochs or 0
    samples = math.ceil(epochs * samples_per_epoch)
    last_iteration = iteration
    if samples > timeline.samples_after(iteration).start:
        last_iteration = timeline.steps_within(samples - 1) + 1  # The next epoch fills the last step up.
    training.train_epochs = None
    training.train_iters = last_iteration
    if 0 < last_iteration <= job.optimizer.lr_warmup_iters:
        notices.append(
            f"--train-epochs {epochs:g} is only {last_iteration:,} iteration(s), so the run ends "
            f"within --lr-warmup-iters {job.optimizer.lr_warmup_iters}. Use --lr-warmup-fraction."
        )


def _last_iteration(job: JobConfig, timeline: RunTimeline, phases: Sequence[PhaseStart]) -> int:
    samples = job.training.train_samples
    iteration = phases[0].iteration
    if samples is None:
        return job.training.train_iters or 0
    if samples <= timeline.samples_after(iteration).start:
        return iteration
    within = timeline.steps_within(samples)
    final = [phase.job for phase in phases if phase.iteration <= within][-1]
    # As in Megatron-LM, only a run with a schedule of batches may go past its samples.
    return timeline.steps_within(samples - 1) + 1 if final.training.step_batch_size_schedule else within


def _describe_plan(
    job: JobConfig, timeline: RunTimeline, phases: Sequence[PhaseStart], last_iteration: int
) -> Iterator[str]:
    for phase, (start, _) in zip(job.training.phases, phases[1:], strict=True):
        changes = []
        for name, value in phase.settings.items():
            words = " ".join(map(str, value)) if isinstance(value, tuple) else value
            changes.append(f"{flag_of(name)} {shortened(words)}")
        notice = f"Planned, after iteration {start:,}: {', '.join(changes)}."
        yield notice if start < last_iteration else f"{notice} The run ends before that, at {last_iteration:,}."
    for step in job.training.iterations_to_skip:
        if step <= phases[0].iteration and not timeline.stride_after(step - 1).skipped:
            yield f"Iteration {step:,} is trained already, so it is not skipped. --load a checkpoint from before it."
