"""Runs one of the product's commands as a rank on the null GPU, and reads its trace."""

import contextlib
import io
import shlex
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch

from null_gpu.events import Event, Readback, Sync, read_trace
from null_gpu.processes import import_in_server, run_as
from null_gpu.role import run_program
from null_gpu.tracing import tracing_into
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


def _run_here(command, trace_file):
    output = io.StringIO()
    with tracing_into(trace_file), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            run_program(command)
        except SystemExit as ending:
            assert not ending.code, output.getvalue()
    return output.getvalue(), torch.cuda.max_memory_reserved()


def _run(role, command):
    # A recipe makes half a million events, which are slow to pickle.
    with tempfile.NamedTemporaryFile() as file:
        output, reserved = run_as(role, _run_here, command, Path(file.name))
        return Run(read_trace(Path(file.name)), output, reserved)


def pretrain(role, flags):
    return _run(role, [str(ROOT / "pretrain.py"), *shlex.split(flags)])


def example(role, name, flags):
    return _run(role, [str(ROOT / "examples" / name), *shlex.split(flags)])


def megatron_lite(role, arguments):
    return _run(role, ["-m", "megatron_lite", *shlex.split(arguments)])
