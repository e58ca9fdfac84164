"""Set us beside torchtitan, transformers, PEFT and megatron-core on the null GPU. GPU times are a model.

examples:
  python -m benchmarks.cuda --json results.json
  python -m benchmarks.cuda --jobs tp8 --contenders ours megatron-core --only host
  python -m benchmarks.cuda --jobs moe --contenders ours --other-checkout ../before
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cuda import report
from benchmarks.cuda.cost_model import CostModel
from benchmarks.cuda.jobs import JOBS, Job
from benchmarks.cuda.measure import Settings, measure_job
from null_gpu import build


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cuda", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = list(dict.fromkeys(contender.name for job in JOBS.values() for contender in job.contenders))
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, metavar="JOB", help=f"default: {' '.join(JOBS)}")
    add("--contenders", nargs="+", choices=names, default=names, metavar="NAME", help=f"default: {' '.join(names)}")
    add("--only", choices=["host", "counts"], help="memory and host time; or everything that needs no timing")
    add("--seconds", type=float, default=20, help="how long to time each job (default: 20)")
    add("--other-checkout", type=Path, metavar="DIR", help="run each form of ours from that checkout too")
    add("--parallel", type=int, default=2, metavar="N", help="contenders to start or record at once (default: 2)")
    add("--timeout", type=float, default=900, help="seconds to wait for a contender (default: 900)")
    add("--json", type=Path, metavar="FILE", help="write every figure there, after each job")
    return parser


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("seconds", "parallel", "timeout"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a number above 0")
    if options.other_checkout and not (options.other_checkout / "megatron_lite" / "readback.py").is_file():
        parser.error(f"{options.other_checkout} is no checkout that runs on the null GPU: it needs its readback.py")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, which {options.json} is not")


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Job]:
    jobs = {}
    for name in options.jobs or JOBS:
        contenders = [contender for contender in JOBS[name].contenders if contender.name in options.contenders]
        if options.other_checkout:
            contenders += [
                dataclasses.replace(
                    contender, name=f"other-{contender.name}", checkout=options.other_checkout.resolve()
                )
                for contender in contenders
                if contender.module == "ours"
            ]
        if contenders:
            jobs[name] = dataclasses.replace(JOBS[name], contenders=tuple(contenders))
        elif options.jobs:
            names = ", ".join(contender.name for contender in JOBS[name].contenders)
            parser.error(f"{name} has none of these contenders. Choose from: {names}")
    return jobs


def _show_progress(start: float, job: str, text: str) -> None:
    print(f"[{time.monotonic() - start:4.0f} s] {job}: {text}", file=sys.stderr, flush=True)


def _exit_in_order(number: int, _: object) -> None:
    """So that the contenders' processes are ended too. `timeout` sends its signal twice, which would cut that short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if any contender could not be measured."""
    parser = _parser()
    options = parser.parse_args(arguments)
    _check(parser, options)
    jobs = _choose(parser, options)
    try:
        build.environment()
    except build.NullGpuError as error:
        parser.error(str(error))

    model = CostModel()
    results: dict[str, Any] = {}
    start = time.monotonic()
    print(report.legend(model), flush=True)
    for number, (name, job) in enumerate(jobs.items(), 1):
        settings = Settings(
            host_seconds=0 if options.only == "counts" else options.seconds,
            counts=options.only != "host",
            parallel=options.parallel,
            timeout_seconds=options.timeout,
            progress=partial(_show_progress, start, f"{name} ({number} of {len(jobs)})"),
        )
        settings.progress("starting; the first run also compiles, which takes minutes")
        results[name] = measure_job(job, settings, model)
        print(f"\n{report.job_report(name, results[name])}", flush=True)
        if options.json:
            document = {"cost_model": dataclasses.asdict(model), "jobs": results}
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    failed = any("error" in result for job in results.values() for result in job["contenders"].values())
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _exit_in_order)
    sys.exit(main())
