"""The most launches and NCCL calls that a step of each job may make. They are kept in budgets.yaml.

After a change that is meant to alter them, measure them again, for all jobs or for those named:

    .venv-cuda/bin/python -m tests.cuda.budgets [JOB ...]
"""

import math
import sys
from itertools import groupby
from pathlib import Path

import yaml

from null_gpu.events import Launch, count, of_type
from tests.cuda.jobs import JOBS

_FILE = Path(__file__).with_suffix(".yaml")
_HEADING = "# For one step on one rank. Written by `python -m tests.cuda.budgets`.\n"
# torch's releases differ a little in the kernels that an operator takes.
_ROOM_FOR_LAUNCHES = 1.03


def read_budgets():
    return yaml.safe_load(_FILE.read_text())


def write_budgets(budgets):
    current = {name: budgets[name] for name in JOBS if name in budgets}
    _FILE.write_text(_HEADING + yaml.safe_dump(current, sort_keys=False, default_flow_style=None))


def launches_in(events):
    """A foreach operator counts once. How many kernels it is cut into is torch's choice: on 2.11, six times as many."""
    total = 0
    for name, run in groupby(of_type(events, Launch), key=lambda launch: getattr(launch, "name", "")):
        total += 1 if "multi_tensor_apply_kernel" in name else len(list(run))
    return total


def budget_for(step):
    return {"launches": math.ceil(launches_in(step) * _ROOM_FOR_LAUNCHES), "nccl_calls": count(step).nccl_calls}


def main(names):
    if unknown := [name for name in names if name not in JOBS]:
        sys.exit(f"There is no job {unknown[0]}. The jobs are: {', '.join(JOBS)}.")
    budgets = read_budgets()
    for name in names or JOBS:
        measured = budget_for(JOBS[name].run().third_step)
        print(f"{name}: {budgets.get(name)} -> {measured}", flush=True)
        budgets[name] = measured
        write_budgets(budgets)


if __name__ == "__main__":
    main(sys.argv[1:])
