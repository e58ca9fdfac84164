"""Run an unmodified script as one rank of a job, on a GPU that records kernels and does not run them.

example:
  python -m null_gpu --rank 31 --world-size 32 --others-mib 3072 \\
      pretrain.py --config examples/llama3_8b.yaml --mock-data --exit-interval 2
"""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from null_gpu import build, library
from null_gpu.role import Role, playing, run_program


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m null_gpu",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--rank", type=int, help="the rank to play (default: 0)")
    add("--world-size", type=int, help="the ranks of the job (default: one process, not under torchrun)")
    add("--others-mib", type=int, help="device memory to set aside for the CUDA context and NCCL (default: 0)")
    add("--no-oom", action="store_true", help="let the allocator exceed the device's memory")
    add("--skew", type=float, help="the spread of the experts' loads, as a fraction of their mean (default: 0)")
    add("--load", type=float, help="this rank's experts get so many times their share of tokens (default: 1)")
    add("--fail-communicator", type=int, metavar="N", help="fail the creation of the Nth NCCL communicator")
    add("--resident-gib", type=float, help="end the process when it holds this much RAM (default: 3)")
    add("--trace", type=Path, default=None, metavar="FILE", help="write every event there, as a line of JSON")
    add("-m", dest="is_module", action="store_true", default=False, help="run a module instead of a script")
    add("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    command = options.pop("command")
    trace_file = options.pop("trace")
    if not command:
        parser.error("give a script, or -m and a module")
    if options.pop("is_module"):
        command = ["-m", *command]
    elif not Path(command[0]).exists():
        parser.error(f"there is no script {command[0]}")
    role = Role(**options)

    if not library.is_loaded():
        # A library can be preloaded only when a process starts.
        variables = build.environment()
        if os.environ.get("LD_PRELOAD") == variables["LD_PRELOAD"]:
            raise build.NullGpuError("The library was built but does not load. Set TMPDIR to a folder that allows it.")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
    with playing(role), ExitStack() as stack:
        if trace_file is not None:
            library.start_trace(trace_file)
            stack.callback(library.stop_trace)
        run_program(command)


if __name__ == "__main__":
    try:
        main()
    except build.NullGpuError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
