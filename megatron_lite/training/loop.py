"""The training run: steps, reports, validation and checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import torch

from megatron_lite import readback
from megatron_lite.comm.activity import ACTIVITY
from megatron_lite.config import BatchSchedule
from megatron_lite.data import Dataset, Splits
from megatron_lite.engine import hardware
from megatron_lite.engine.batch import LocalBatch, Samples
from megatron_lite.engine.result import StepResult, pooled_loss, pooled_metrics
from megatron_lite.errors import JobError
from megatron_lite.models import count_parameters
from megatron_lite.models.freezing import trained_sizes
from megatron_lite.resolution.course import Course, plain_course
from megatron_lite.resolution.validation_sets import ValidationSet
from megatron_lite.training.callbacks import CallbackRunner, Callbacks
from megatron_lite.training.checkpointing import RunCheckpoints
from megatron_lite.training.from_flags import Engine
from megatron_lite.training.logs.layer_norms import step_with_norms
from megatron_lite.training.phases import PhaseFollower
from megatron_lite.training.profiling import traced
from megatron_lite.training.report import Interval, Reporter, Step
from megatron_lite.training.supervision.consistency import find_slow_ranks
from megatron_lite.training.supervision.stopping import StopRequest


class Loop:
    """Every rank runs one. `saved` is the iteration that the --save folder already holds, if any.

    `course` has the run's phases, and `own` names the splits that a user made.
    """

    def __init__(
        self,
        engine: Engine,
        splits: Splits,
        reporter: Reporter,
        stop: StopRequest,
        saved: int | None,
        *,
        callbacks: Callbacks | None = None,
        course: Course | None = None,
        own: Collection[str] = (),
    ) -> None:
        self._engine = engine
        self._job = engine.job
        self._reporter = reporter
        self._batches = BatchSchedule(engine.job.training, engine.context.layout.dp)
        course = course or plain_course(engine.job, engine.context.layout.dp, engine.iteration, engine.consumed_samples)
        self._phases = PhaseFollower(engine, course, splits, reporter.notice, own=own)
        self._last = course.last_iteration
        self._callbacks = CallbackRunner(callbacks or Callbacks(), engine, self._report_own_metrics)
        self._checkpoints = RunCheckpoints(engine, saved, reporter.notice, on_saved=self._callbacks.after_save)
        self._pending: list[Step] = []
        self._unread: list[Step] = []
        self._skipped_in_a_row = 0
        self._since = 0.0
        self._outside_stop: str | None = None
        if peak := self._job.logging.peak_tflops:
            self._peak_flops = peak * 1e12
        else:
            self._peak_flops = hardware.peak_flops(engine.context.device, getattr(torch, self._job.model.dtype_name))
        engine.votes |= {"signalled": stop.signalled, "out_of_time": stop.out_of_time}
        ACTIVITY.timed = self._job.logging.log_straggler

    @property
    def _stop_reason(self) -> str | None:
        """Why the run ends early. It is the same on every rank."""
        return self._outside_stop or self._callbacks.stop_reason

    def run(self) -> None:
        engine = self._engine
        training = self._job.training
        self._introduce()
        self._reporter.start_after(engine.iteration)
        stop = self._last
        if training.exit_interval:
            stop = min(stop, (engine.iteration // training.exit_interval + 1) * training.exit_interval)

        def due(interval: int | None) -> bool:
            return bool(interval) and engine.iteration % (interval or 1) == 0

        validated = False
        save_due = False
        self._since = time.perf_counter()
        ACTIVITY.waited_seconds = 0.0
        for batch in traced(self._training_batches(stop), engine, self._reporter.notice):
            if batch is None:
                self._read_steps(leave=False)
                self._phases.skip_step()
            else:
                self._step(batch)
            save_due |= due(self._job.checkpoint.save_interval)
            # A GPU's step is read while the next one runs, unless the host has to wait for it anyway.
            self._read_steps(leave=engine.context.device.type == "cuda" and not save_due)
            if self._pending and (due(self._job.logging.log_interval) or engine.iteration == stop):
                self._report()
            if due(training.check_replicas_interval):
                with self._off_the_clock():
                    engine.check_replicas()
            if self._stop_reason:
                break
            # A save waits for a finite step, unless a later one would not be kept in its place.
            if save_due and (not self._skipped_in_a_row or self._checkpoints.at_milestone):
                save_due = False
                self._save(background=self._job.checkpoint.async_save)
            if validated := due(training.eval_interval):
                self._evaluate("validation", self._phases.splits.valid)
            if self._stop_reason:
                break
        if self._stop_reason:
            if self._pending:
                self._report()
            self._reporter.notice(f"Stopping after iteration {engine.iteration}: {self._stop_reason}.")
        self._read_steps(leave=False)
        self._save(background=False)
        self._checkpoints.finish()
        if not self._skipped_in_a_row:
            # No step has run from the newest weights, so a run that will go on keeps the ones before.
            self._checkpoints.prune(least=1 if engine.iteration >= self._last else 2)
        engine.saver.finish()
        if training.eval_interval and engine.iteration >= self._last and not self._stop_reason:
            if not validated:
                self._evaluate("validation", self._phases.splits.valid)
            self._evaluate("test", self._phases.splits.test)
        engine.synchronize()
        engine.votes.clear()

    def _step(self, batch: LocalBatch) -> None:
        interval = self._job.logging.log_norms_interval
        if interval and (self._engine.iteration + 1) % interval == 0:
            result, norms = step_with_norms(self._engine, batch)
            self._reporter.layer_norms(norms, self._engine.iteration, self._engine.consumed_samples)
        else:
            result = self._engine.train_step(batch)
        result.send_to_host()
        step = Step(self._engine.iteration, self._engine.consumed_samples, result)
        self._pending.append(step)
        self._unread.append(step)
        self._callbacks.after_step(result)

    def _read_steps(self, *, leave: bool) -> None:
        """Act on what the finished steps found. It is the same on every rank."""
        while len(self._unread) > leave:
            iteration, _, result = self._unread.pop(0)
            self._read_stop_votes(result)
            self._checkpoints.poll(result)
            if not result.skipped:
                self._skipped_in_a_row = 0
                self._checkpoints.prune()
            elif result.spike_limit is not None:
                self._skipped_in_a_row = 0  # That counts the steps that are not finite.
                self._reporter.notice(
                    f"Warning: skipped iteration {iteration} as a spike: its gradient norm of {result.grad_norm:.4g} "
                    f"is above the limit of {result.spike_limit:.4g}."
                )
            elif not self._is_finding_the_loss_scale(result):
                self._count_skipped(iteration)

    def _read_stop_votes(self, result: StepResult) -> None:
        if result.votes("signalled"):
            self._outside_stop = f"{result.votes('signalled')} rank(s) got SIGTERM"
        elif result.votes("out_of_time"):
            self._outside_stop = "--exit-duration-in-mins has passed"

    def _is_finding_the_loss_scale(self, result: StepResult) -> bool:
        settings = self._job.optimizer
        dynamic = self._job.model.dtype_name == "float16" and settings.loss_scale is None
        return dynamic and math.isfinite(result.loss) and result.loss_scale > settings.min_loss_scale

    def _count_skipped(self, iteration: int) -> None:
        self._skipped_in_a_row += 1
        self._reporter.notice(f"Warning: skipped iteration {iteration}, whose loss or gradient is not finite.")
        if self._skipped_in_a_row >= self._job.training.max_skipped_steps:
            self._give_up(f"{self._skipped_in_a_row} steps in a row had a loss or gradient that is not finite")

    def _give_up(self, cause: str) -> None:
        if self._pending:
            self._report()
        self._checkpoints.finish()
        latest = self._checkpoints.latest
        kept = "" if latest is None else f" The newest checkpoint is that of iteration {latest}."
        raise JobError(
            f"Stopped at iteration {self._engine.iteration}: {cause}.{kept} Lower --lr, or check the data; "
            "--load an earlier iter_* folder to go further back."
        ).on_all_ranks()

    def _introduce(self) -> None:
        engine = self._engine
        say = self._reporter.notice
        layout = engine.context.layout
        sizes = {"TP": layout.tp, "PP": layout.pp, "CP": layout.cp, "DP": layout.dp, "EP": layout.ep}
        axes = ", ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
        model = self._job.model
        frozen = self._job.optimizer.freeze
        some = f"{sum(trained_sizes(model, frozen).values()):,} of " if model.lora_rank or frozen else ""
        precision = f"{model.dtype_name} with {model.fp8_recipe} FP8" if model.fp8 else model.dtype_name
        say(
            f"Training {some}{count_parameters(model):,} parameters in {precision} on "
            f"{layout.world_size} {'GPU' if engine.context.device.type == 'cuda' else 'CPU'} rank(s)"
            + (f": {axes}." if axes else ".")
        )
        if layout.pp > 1:
            say(f"Pipeline: {engine.plan.schedule}, with {[len(stage) for stage in engine.plan.stages]} layers.")
        if engine.iteration >= self._last:
            say(f"Iteration {engine.iteration} is already the run's end. Raise --train-iters or --train-samples.")
        if (
            self._job.training.eval_interval
            and not self._phases.validation_sets()
            and self._phases.splits.valid is None
        ):
            say("There is not one sample of validation data, so nothing is evaluated. See --split.")

    def _training_batches(self, stop: int) -> Iterator[LocalBatch | None]:
        """None stands for a step to skip. A phase begins once the step before it is logged, saved and validated."""
        for number, iterations in self._phases.iterations_by_phase(stop):
            if number:
                if self._pending:
                    self._report()
                self._phases.begin(number)
            for is_skipped, steps in groupby(iterations, self._phases.skips_after):
                if is_skipped:
                    yield from (None for _ in steps)
                else:
                    yield from self._prefetch(map(self._phases.batch_after, steps))

    def _prefetch(self, batches: Iterable[Samples]) -> Iterator[LocalBatch]:
        """Read each batch while the one before it runs."""
        with ThreadPoolExecutor(1, "batches") as pool:
            loading = None
            for batch in batches:
                loading, ready = pool.submit(self._engine.load_batch, batch), loading
                if ready:
                    yield ready.result()
            if loading:
                yield loading.result()

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        hardware.synchronize(self._engine.context.device)
        start = time.perf_counter()
        ACTIVITY.oldest_unfinished()
        waited = ACTIVITY.waited_seconds
        yield
        self._since += time.perf_counter() - start
        ACTIVITY.waited_seconds = waited

    def _report(self) -> None:
        engine = self._engine
        device = engine.context.device
        hardware.synchronize(device)
        now = time.perf_counter()
        seconds = now - self._since
        self._since = now
        if self._job.logging.log_straggler:
            ACTIVITY.oldest_unfinished()
            busy = seconds - ACTIVITY.waited_seconds
            ACTIVITY.waited_seconds = 0.0
            for notice in find_slow_ranks(busy / len(self._pending), engine.context):
                self._reporter.notice(notice)
        memory = torch.tensor([hardware.peak_memory_bytes(device)], device=device)
        engine.context.world.all_reduce(memory, "max")
        (peak,) = readback.read(memory, "peak memory")
        norm = engine.weight_norm() if self._job.logging.log_params_norm else None
        own = self._callbacks.take_step_metrics()
        consumed = self._phases.consumed()
        interval = Interval(self._pending, seconds, self._last, self._peak_flops, peak, norm)
        self._reporter.training(replace(interval, own_metrics=own | consumed, unprinted=consumed.keys()))
        self._pending = []

    def _report_own_metrics(self, metrics: dict[str, float]) -> None:
        self._reporter.own_metrics(metrics, self._engine.iteration, self._engine.consumed_samples)

    def _evaluate(self, name: str, dataset: Dataset | None) -> None:
        """Always on the same samples, each counted once, so that losses compare across steps and layouts."""
        count = self._job.training.eval_iters * self._batches.full_size
        if not count or self._stop_reason:
            return
        sets = self._phases.validation_sets() if name == "validation" else []
        has_own_sets = bool(sets)
        if not sets and dataset is not None:
            sets = [ValidationSet(name, dataset, min(count, dataset.samples_per_epoch or count), is_original=True)]
        if not sets:
            return
        with self._off_the_clock():
            results = self._score(sets)
            if self._stop_reason:  # The grace period is for the save.
                return
            # Datasets that came later stay out of the run's loss, which would jump with them.
            original = [one for one in sets if one.is_original] or sets
            counted = [result for one in original for result in results[one.name]]
            loss = pooled_loss(counted)
            self._reporter.evaluation(
                name,
                loss,
                self._engine.iteration,
                self._engine.consumed_samples,
                metrics=pooled_metrics(counted),
                is_cross_entropy=self._engine.loss_is_cross_entropy,
            )
            if has_own_sets:
                self._report_own_metrics({f"valid_loss/{one.name}": pooled_loss(results[one.name]) for one in sets})
            self._callbacks.after_evaluation(name, loss)

    def _score(self, sets: list[ValidationSet]) -> dict[str, list[StepResult]]:
        """Each set's results, by its name. It ends early if the run is to stop."""
        size = self._batches.full_size
        batches = [
            (one.name, Samples(one.dataset, range(start, min(start + size, one.samples))))
            for one in sets
            for start in range(0, one.samples, size)
        ]
        results: list[StepResult] = []
        by_set: dict[str, list[StepResult]] = {one.name: [] for one in sets}
        for (name, _), batch in zip(batches, self._prefetch(samples for _, samples in batches), strict=True):
            results.append(self._engine.eval_step(batch))
            results[-1].send_to_host()
            by_set[name].append(results[-1])
            if len(results) > 1:
                self._read_stop_votes(results[-2])
            if self._stop_reason:
                return by_set
        StepResult.fetch(results)
        return by_set

    def _save(self, *, background: bool) -> None:
        if not self._checkpoints.behind:
            return
        with self._off_the_clock():
            self._checkpoints.finish()
            if not math.isfinite(self._engine.weight_norm()):
                self._give_up("the weights are not finite, so they were not saved")
            if not self._skipped_in_a_row:
                self._checkpoints.prune()
            self._checkpoints.save(background)
