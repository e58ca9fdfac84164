"""Starts a run: all that the ranks check and agree on before the first step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import clear_all_leftovers, locked
from megatron_lite.comm import Group, ParallelContext, together
from megatron_lite.config import JobConfig, JobLike, ParsedJob, as_parsed, validate_run
from megatron_lite.data import Splits, Tokenizer
from megatron_lite.engine.objective import Objective
from megatron_lite.engine.passes import HeadBuilder, Loss
from megatron_lite.engine.result import StepResult
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.rng import derive_key
from megatron_lite.storage import Url, locate
from megatron_lite.training.callbacks import Callbacks, Run
from megatron_lite.training.from_flags import Engine, check_own_parts
from megatron_lite.training.loop import Loop
from megatron_lite.training.own_data import TOKENIZER_SETTINGS, OwnData, OwnDataset
from megatron_lite.training.placement import find_ranks, is_last_rank, resolve_on_ranks
from megatron_lite.training.report import RECORD_KEYS, Reporter
from megatron_lite.training.save_folder import (
    check_save_folder,
    check_shared,
    check_space,
    holds,
    run_record,
    set_aside_later,
)
from megatron_lite.training.supervision.consistency import check_ranks_agree, settings_of
from megatron_lite.training.supervision.stopping import StopRequest
from megatron_lite.training.supervision.watchdog import watched


def train(
    config: JobLike,
    *,
    context: ParallelContext | None = None,
    loss: Loss | None = None,
    head: HeadBuilder | None = None,
    objective: Objective | None = None,
    tokenizer: Tokenizer | None = None,
    train_dataset: OwnDataset | None = None,
    valid_dataset: OwnDataset | None = None,
    test_dataset: OwnDataset | None = None,
    after_step: Callable[[Run, StepResult], object] | None = None,
    after_evaluation: Callable[[Run, str, float], object] | None = None,
    after_save: Callable[[Run, Any], object] | None = None,
) -> Engine:
    """Run a job to its end, with its logs, checkpoints and resume. Every rank calls this with the same arguments.

        train("--preset llama-tiny --vocab-size 64 --seq-length 32 --lr 1e-3 --train-epochs 2", train_dataset=samples)

    Args:
        config: A `JobConfig`, or flags.
        context, loss, head, objective: As for `Engine`.
        tokenizer: In place of one that the flags name. It sets the vocabulary, and is saved with each checkpoint.
        train_dataset: In place of the data flags: anything with `len` and `[i]`, whose samples are mappings of
            "tokens", "labels" and whatever else `loss` reads. --seed shuffles it anew for each epoch. One that has
            `samples_per_epoch`, as `data.Dataset` has, is read in its own order.
        valid_dataset, test_dataset: The same, for --eval-interval. They are never shuffled.
        after_step: `after_step(run, result)`, on every rank. See `Run` for what a callback can do.
        after_evaluation: `after_evaluation(run, split, loss)`, on every rank. `split` is "validation" or "test".
        after_save: `after_save(run, path)`, on every rank, once that checkpoint is whole. In an object store, `path`
            is no `Path`, and `str(path)` is its URL.

    Returns:
        The engine, with the trained model.
    """
    parsed = as_parsed(config)
    if parsed.job.training.dry_run:
        raise ConfigError("--dry-run asks for no training, but train() trains. Run `megatron-lite train --dry-run`.")
    check_own_parts(loss=loss, head=head, tokenizer=tokenizer)
    if tokenizer is not None and any(getattr(parsed.job.data, name) for name in TOKENIZER_SETTINGS):
        raise ConfigError("`tokenizer` is given, and the flags name one too. Drop one of the two.")
    if taken := set(getattr(objective, "metrics", ())) & set(RECORD_KEYS):
        raise ConfigError(f"The run logs {min(taken)!r} itself. Give the objective's metric another name.")
    data = OwnData(
        train=train_dataset,
        valid=valid_dataset,
        test=test_dataset,
        sample_fields=getattr(objective, "sample_fields", ()),
    )
    data.check(parsed.job)
    return run_job(
        parsed,
        exits_afterwards=False,
        context=context,
        loss=loss,
        head=head,
        objective=objective,
        tokenizer=tokenizer,
        data=data,
        callbacks=Callbacks(after_step=after_step, after_evaluation=after_evaluation, after_save=after_save),
    )


def run_job(
    parsed: ParsedJob,
    *,
    exits_afterwards: bool,
    context: ParallelContext | None = None,
    loss: Loss | None = None,
    head: HeadBuilder | None = None,
    objective: Objective | None = None,
    tokenizer: Tokenizer | None = None,
    data: OwnData | None = None,
    callbacks: Callbacks | None = None,
) -> Engine:
    """`train`. A command that `exits_afterwards` is left deaf to SIGTERM once it has had one."""
    own_data = data or OwnData()
    training = parsed.job.training
    stop = StopRequest(training.exit_duration_in_mins)
    folder = locate(parsed.job.checkpoint.save) if parsed.job.checkpoint.save else None
    world, context = find_ranks(parsed.job, context)
    settings = settings_of(parsed.job) | {"the list of callbacks": callbacks.given() if callbacks else []}
    settings["the plan of phases"] = training.phases
    check_ranks_agree(settings, world, "Start every node with the same command and settings file.")

    with ExitStack() as stack:

        def claim_folder() -> None:
            if folder and world.rank() == 0 and (isinstance(folder, Url) or folder.is_dir()):
                stack.enter_context(locked(folder))
                clear_all_leftovers(folder)

        def check_folder() -> None:
            if folder:
                check_save_folder(folder, resolved.resumed)
                claim_folder()
                if world.rank() == 0 and isinstance(folder, Path):
                    check_space(folder, resolved.job, resumed=resolved.resumed)

        def open_data(job: JobConfig, tokenizer: Tokenizer | None, notices: list[str]) -> Splits:
            validate_run(job, has_own_loss=loss is not None or objective is not None)
            watch.layout = job.model.layout(world.size())  # From here on, one node alone may meet an error.
            return own_data.open(job, tokenizer, notices)

        together(world, claim_folder, "", CheckpointError)  # First, so that no other job saves while this one looks.
        after_the_verdict = stack.enter_context(ExitStack())
        watch = stack.enter_context(watched(world, None, training.distributed_timeout_minutes))
        resolved = resolve_on_ranks(parsed, world, context, tokenizer=tokenizer, open_data=open_data)
        assert resolved.splits is not None
        _check_same_inputs(resolved, own_data, world)
        together(world, check_folder, "", CheckpointError)
        if folder:
            check_shared(folder, world)

        reporter = stack.enter_context(closing(Reporter(resolved.job, world.size(), active=is_last_rank(world))))
        for notice in resolved.notices:
            reporter.notice(notice)
        if training.world_size not in (None, world.size()):
            reporter.notice(
                f"--world-size {training.world_size} is for --dry-run. This job has {world.size()} rank(s)."
            )
        stack.enter_context(stop.listening(stay_deaf=exits_afterwards))
        engine = Engine(resolved, context=context, loss=loss, head=head, objective=objective)
        after_the_verdict.callback(engine.saver.abandon)
        engine.run_record = world.all_gather_json(run_record(resolved))[-1]  # Each rank draws an id of its own.
        if resolved.resumed and engine.source and engine.iteration != resolved.resumed.iteration:
            # That checkpoint was damaged, and the one before may lie in an earlier phase.
            earlier = _from_checkpoint(parsed, engine)
            resolved = resolve_on_ranks(earlier, world, engine.context, tokenizer=tokenizer, open_data=open_data)
        if engine.source:
            reporter.notice(f"{'Resumed' if resolved.resume else 'Took the weights'} from {engine.source.path}.")
        world.barrier()  # No rank is still looking at the folder.
        if folder and is_last_rank(world) and (aside := set_aside_later(folder, engine.iteration)):
            reporter.notice(f"Moved the later checkpoints to {aside}, so that a restart does not go back to them.")
        saved = engine.iteration if folder and holds(folder, resolved.resumed) else None
        watch.expects_calls = True
        reporter.open_wandb(engine.run_record)
        assert resolved.splits is not None
        course = resolved.course
        Loop(
            engine, resolved.splits, reporter, stop, saved, callbacks=callbacks, course=course, own=own_data.names
        ).run()
    return engine


def _from_checkpoint(parsed: ParsedJob, engine: Engine) -> ParsedJob:
    """The same job, from the checkpoint and in the layout that `engine` has."""
    assert engine.source is not None
    parsed = as_parsed(parsed)
    parsed.job.checkpoint.load = str(engine.source.path)
    parsed.job.checkpoint.finetune = False
    parsed.job.checkpoint.moe_use_upcycling = False  # It would look for the folder's newest checkpoint again.
    parsed.job.checkpoint.moe_upcycling_granularity = 1
    parsed.job.checkpoint.use_checkpoint_args = True
    if parsed.job.training.auto_parallel:
        parsed.job.training.auto_parallel = False
        parsed.job.training.micro_batch_size = engine.job.training.micro_batch_size
    return parsed


def _check_same_inputs(resolved: ResolvedJob, own_data: OwnData, world: Group) -> None:
    way_out = "Build the whole dataset on every rank, from one seed: each reads its own share."
    check_ranks_agree(own_data.describe(), world, way_out)
    files = {
        "the checkpoint": resolved.source and resolved.source.path.name,
        "the training data": resolved.job.data.fingerprint,
        "the datasets' checksum": f"{derive_key(*(digest.checksum for digest in resolved.digests)):x}",
        "the blends of the phases": resolved.course and f"{derive_key(str(resolved.course.history.order.mixes)):x}",
    }
    check_ranks_agree(files, world, "Every node must see the same files: use a shared file system, or an object store.")
