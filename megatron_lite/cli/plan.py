"""Rank the layouts of a job by predicted step time, without running it. It takes the training flags.

Every flag that is given is held fixed. Plans that do not fit in memory come last.

example:
  megatron-lite plan --preset llama3-70b --bf16 --global-batch-size 512 --gpus 256 --hardware h100-sxm
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.config.flags import ParsedJob, Parser, parse_job
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify

if TYPE_CHECKING:
    from megatron_lite.planner import Plan


def _add_own_flags(parser: Parser) -> Parser:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="The number of ranks.")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="Plans to show. Default: 10.")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="Draw the best plan, as .png, .svg or .pdf.")
    parser.add_argument("--json", action="store_true", help="Print the plans as one JSON list.")
    return parser


def run(parser: Parser, argv: Sequence[str]) -> int:
    parsed = parse_job(argv, _add_own_flags(parser))
    gpus, top, picture, as_json = (parsed.extras[name] for name in ("gpus", "top", "picture", "json"))
    if not parsed.job.training.hardware:
        raise ConfigError("Give --hardware: h100-sxm, a100-80gb, or a file that `megatron-lite measure` wrote.")
    if picture and (picture.suffix.lower() not in (".png", ".svg", ".pdf") or not picture.parent.is_dir()):
        raise ConfigError(f"--picture {picture} must be a .png, .svg or .pdf file in a folder that exists.")
    own = _add_own_flags(Parser())
    for flag in ("--hardware", "--world-size"):
        own.add_argument(flag)
    for flag in ("--auto-parallel", "--dry-run"):
        own.add_argument(flag, action="store_true")
    job_flags = own.parse_known_args(argv)[1]

    from megatron_lite.planner import load_hardware, plan_job, report
    from megatron_lite.resolution.globs import check_globs
    from megatron_lite.resolution.resolve import resolve_model

    hardware = load_hardware(parsed.job.training.hardware)
    parsed.job.training.dry_run = True
    setup = resolve_model(parsed)
    parsed = replace(parsed, job=setup.job)
    idle_groups = check_globs(setup.job, head=())  # The command that it prints has no custom head.
    plans = [replace(plan, flags=(*job_flags, *plan.flags)) for plan in plan_job(parsed, gpus, hardware, top=top)]
    if picture:
        report.draw(plans[0], picture)
    notify(*setup.notices, *idle_groups, *_remarks(parsed, plans[0], gpus))
    if as_json:
        print(json.dumps([plan.as_json() for plan in plans]))
        return 0
    print("\n".join([f"Predictions for {gpus:,} x {hardware.name}:", *report.table(plans), ""]))
    if plans[0].fits:
        print(f"The first takes {report.describe_memory(plans[0])}.\n\n{_command(plans[0], gpus)}")
        print("\nAdd the run's data, length and learning rate, if those flags are not among these.")
    return 0


def _remarks(parsed: ParsedJob, best: Plan, gpus: int) -> list[str]:
    from megatron_lite.planner import report
    from megatron_lite.planner.offloading import offer_offloading
    from megatron_lite.planner.search import gpus_that_would_do

    remarks = []
    if parsed.job.training.phases:
        remarks.append(f"These plans suit all phases. The figures are for --seq-length {best.job.training.seq_length}.")
    if not {"global_batch_size", "step_batch_size_schedule"} & parsed.given:
        remarks.append(f"Without --global-batch-size, these plans are for {best.job.training.global_batch_size:,}.")
    if best.hardware.device == "cuda" and "16" not in parsed.job.model.dtype_name:
        remarks.append("These plans are for fp32. Add --bf16 to plan for mixed precision.")
    if best.hardware.device == "cuda" and parsed.job.model.fp8 and not best.hardware.fp8_tflops:
        remarks.append(
            f"{best.hardware.name} has no FP8 speed, so its products count as 16-bit ones. A GPU before Ada refuses "
            "--fp8-format: drop it, or give fp8_tflops in a hardware file."
        )
    if not best.fits:
        enough = gpus_that_would_do(parsed, gpus, best.hardware)
        advice = f"{enough:,} GPUs would do." if enough else "More GPUs would not do, with these flags and this batch."
        remarks.append(f"Nothing fits on {gpus:,} GPU(s). The closest needs {report.describe_memory(best)}. {advice}")
        if offer := offer_offloading(parsed, gpus, best.hardware):
            remarks.append(offer)
    return remarks


def _command(plan: Plan, gpus: int) -> str:
    local = max(size for size in range(1, plan.hardware.ranks_per_node + 1) if gpus % size == 0)
    nodes = f"--nnodes {gpus // local} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR " if gpus > local else ""
    return f"torchrun {nodes}--nproc-per-node {local} -m megatron_lite train {shlex.join(plan.flags)}"
