"""Runs one of the product's commands as a rank on the null GPU, and reads its trace."""

import contextlib
import io
import shlex
from dataclasses import dataclass
from itertools import pairwise

import torch

from null_gpu.events import Event, Readback, Sync
from null_gpu.processes import import_in_server, run_as
from null_gpu.role import run_program
from null_gpu.tracing import trace
from tests.processes import ROOT

import_in_server(["megatron_lite.training", "tests.cuda.commands"])


@dataclass
class Run:
    events: list[Event]
    output: str
    peak_reserved_bytes: int

    @property
    def third_step(self):
        """Its events. The loop reads a step's result once the next is queued, so they lie between the first reads."""
        reads = [index for index, event in enumerate(self.events) if event == Readback("step result")]
        return self.events[reads[0] + 1 : reads[1] + 1]


def waits(events):
    """What each host sync was for: the name of the read that it belongs to, or else None."""
    relevant = [event for event in events if isinstance(event, Sync | Readback)]
    return [
        following.text if isinstance(following, Readback) else None
        for event, following in pairwise([*relevant, None])
        if isinstance(event, Sync)
    ]


def _run_here(command):
    output = io.StringIO()

    def program():
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                run_program(command)
            except SystemExit as ending:
                assert not ending.code, output.getvalue()

    return Run(trace(program), output.getvalue(), torch.cuda.max_memory_reserved())


def pretrain(role, flags):
    return run_as(role, _run_here, [str(ROOT / "pretrain.py"), *shlex.split(flags)])


def megatron_lite(role, arguments):
    return run_as(role, _run_here, ["-m", "megatron_lite", *shlex.split(arguments)])
