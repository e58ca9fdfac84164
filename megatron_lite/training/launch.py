"""Starts a run: all that the ranks check and agree on before the first step."""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path

from megatron_lite import parallel_state
from megatron_lite.checkpoint import clear_all_leftovers, locked
from megatron_lite.comm import together
from megatron_lite.config import JobLike, ParsedJob, as_parsed, validate_run
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.rng import derive_key
from megatron_lite.training.from_flags import Engine
from megatron_lite.training.loop import Loop
from megatron_lite.training.placement import set_up
from megatron_lite.training.report import Reporter
from megatron_lite.training.save_folder import check_save_folder, check_shared, check_space, holds, set_aside_later
from megatron_lite.training.supervision.consistency import check_ranks_agree, settings_of
from megatron_lite.training.supervision.stopping import StopRequest
from megatron_lite.training.supervision.watchdog import watched


def train(config: JobLike) -> Engine:
    """Run a job to its end, on every rank. Returns the engine, with the trained model."""
    parsed = as_parsed(config)
    if parsed.job.training.dry_run:
        raise ConfigError("--dry-run asks for no training, but train() trains. Run `megatron-lite train --dry-run`.")
    return run_job(parsed, exits_afterwards=False)


def run_job(parsed: ParsedJob, *, exits_afterwards: bool) -> Engine:
    """`train`. A command that `exits_afterwards` is left deaf to SIGTERM once it has had one."""
    training, saving = parsed.job.training, parsed.job.checkpoint
    stop, folder = StopRequest(training.exit_duration_in_mins), Path(saving.save) if saving.save else None
    world = parallel_state.get_world(training.distributed_backend, training.distributed_timeout_minutes)
    check_ranks_agree(settings_of(parsed.job), world, "Start every node with the same command and settings file.")

    with ExitStack() as stack:

        def claim_folder() -> None:
            if folder and world.rank() == 0 and folder.is_dir():
                stack.enter_context(locked(folder))
                clear_all_leftovers(folder)

        def check_folder() -> None:
            if folder:
                check_save_folder(folder, setup.resumed)
                claim_folder()
                if world.rank() == 0:
                    check_space(folder, setup.job)

        together(world, claim_folder, "", CheckpointError)  # First, so that no other job saves while this one looks.
        after_the_verdict = stack.enter_context(ExitStack())
        watch = stack.enter_context(watched(world, None, training.distributed_timeout_minutes))
        setup = set_up(parsed, world.size())
        validate_run(setup.job)
        watch.layout = setup.layout
        splits = setup.open_data()
        found = {"the checkpoint": setup.source and setup.source.path.name, "the training data": splits.fingerprint}
        found["the datasets' checksum"] = f"{derive_key(*(digest.checksum for digest in setup.digests)):x}"
        check_ranks_agree(found, world, "Every node must see the same files: put them on a shared file system.")
        together(world, check_folder, "", CheckpointError)
        if folder:
            check_shared(folder, world)

        leads = world.rank() == world.size() - 1
        reporter = stack.enter_context(closing(Reporter(setup.job, world.size(), active=leads)))
        for notice in setup.notices:
            reporter.notice(notice)
        if training.world_size not in (None, world.size()):
            reporter.notice(
                f"--world-size {training.world_size} is for --dry-run. This job has {world.size()} rank(s)."
            )
        stack.enter_context(stop.listening(stay_deaf=exits_afterwards))
        engine = Engine(setup)
        after_the_verdict.callback(engine.saver.abandon)
        if engine.source:
            reporter.notice(f"{'Resumed' if setup.resume else 'Took the weights'} from {engine.source.path}.")
        world.barrier()  # No rank is still looking at the folder.
        if folder and leads and (aside := set_aside_later(folder, engine.iteration)):
            reporter.notice(f"Moved the later checkpoints to {aside}, so that a restart does not go back to them.")
        saved = engine.iteration if folder and holds(folder, setup.resumed) else None
        watch.expects_calls = True
        Loop(engine, splits, reporter, stop, saved).run()
    return engine
