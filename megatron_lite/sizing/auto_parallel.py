"""`--auto-parallel`: the planner chooses the layout settings that were not given."""

from __future__ import annotations

import shlex
from dataclasses import replace

from megatron_lite import parallel_state
from megatron_lite.config import JobConfig, ParsedJob
from megatron_lite.config.phases import with_phases_of
from megatron_lite.errors import ConfigError
from megatron_lite.planner import load_hardware, plan_job, report
from megatron_lite.planner.offloading import offer_offloading
from megatron_lite.sizing.calibration import hardware_for


def choose_layout(job: JobConfig, given: frozenset[str], world_size: int | None) -> tuple[JobConfig, str]:
    """The job with its layout, and a notice. Unless --hardware is given, every rank calls this together."""
    training = job.training
    if training.dry_run and not (training.hardware and world_size):
        raise ConfigError("A dry run of --auto-parallel needs --hardware and --world-size. Give both.")
    hardware = load_hardware(training.hardware) if training.hardware else hardware_for(parallel_state.get_world())
    if training.global_batch_size:
        given |= {"global_batch_size"}
    best = plan_job(ParsedJob(job, given), world_size or 1, hardware, top=1)[0]
    if not best.fits:
        offer = offer_offloading(ParsedJob(job, given), world_size or 1, hardware)
        way_out = f"{offer} Otherwise " if offer else ""
        raise ConfigError(
            f"--auto-parallel found no layout that fits. The closest needs {report.describe_memory(best)}. "
            f"{way_out}`megatron-lite plan` says how many GPUs would do."
        )
    notice = f"--auto-parallel chose {shlex.join(best.flags)}, for a predicted {best.iteration_time:.3g} s a step."
    chosen = with_phases_of(best.job, job)
    if chosen.training.global_batch_size is None and not chosen.training.step_batch_size_schedule:
        chosen.training.global_batch_size = training.micro_batch_size * (world_size or 1)  # As the search took it.
    return replace(chosen, training=replace(chosen.training, auto_parallel=False)), notice
