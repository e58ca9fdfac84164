"""Offloading as a last resort. The search never turns it on, since it does not know the hosts' memory."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

from megatron_lite.config import ParsedJob
from megatron_lite.display import format_bytes
from megatron_lite.errors import ConfigError
from megatron_lite.planner.choices import Settings, flags_of, with_settings
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.search import plan_job


def offer_offloading(parsed: ParsedJob, gpus: int, hardware: Hardware) -> str | None:
    """For a job that fits under no layout: the least offloading with which it does, and what that takes."""
    if hardware.device != "cuda":
        return None
    for settings in _ways_to_offload(parsed):
        trial = replace(parsed, job=with_settings(parsed.job, settings))
        try:
            plan = plan_job(trial, gpus, hardware, top=1)[0]
        except ConfigError:  # No stage has a layer whose activations could leave.
            continue
        if plan.fits:
            return (
                f"It fits with {shlex.join(flags_of(settings))}, in {format_bytes(plan.offloaded_bytes)} of host "
                f"memory a rank, at {plan.iteration_time:.3g} s a step. If your hosts have that much, add it."
            )
    return None


def _ways_to_offload(parsed: ParsedJob) -> Iterator[Settings]:
    job = parsed.job
    state: Settings = {}
    if not job.optimizer.optimizer_cpu_offload and "optimizer_cpu_offload" not in parsed.given:
        state = {"optimizer_cpu_offload": True}
        yield state
    if not job.model.cpu_offloading_num_layers and "cpu_offloading_num_layers" not in parsed.given:
        yield state | {"cpu_offloading_num_layers": job.model.num_layers - 1}
