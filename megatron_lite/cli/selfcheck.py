"""Compare the gradients of two steps under your layout, on your cluster, with one process.

Give it the flags of your training job. It runs in fp32 and deterministic mode on random tokens, and
shrinks a model that one process cannot run. It reads no data and writes nothing. Exit code 1 means
that the gradients differ.

example:
  torchrun --nproc-per-node 8 -m megatron_lite selfcheck --preset llama3-8b \\
      --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_lite.cli.world import joined_world
from megatron_lite.config.flags import Parser, parse_job
from megatron_lite.notices import notify

if TYPE_CHECKING:
    from megatron_lite.testing.selfcheck import Verdict


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("--json", action="store_true", help="Print the verdict as one JSON value.")
    parsed = parse_job(argv, parser)

    from megatron_lite.engine.hardware import tune_process
    from megatron_lite.testing.selfcheck import TOLERANCE, selfcheck

    tune_process(deterministic=True)
    with joined_world(parsed.job) as world:
        speaks = world.rank() == 0
        verdict = selfcheck(parsed, world, notify if speaks else lambda _: None)
        if speaks:
            print(_as_json(verdict, TOLERANCE) if parsed.extras["json"] else _as_text(verdict, TOLERANCE), flush=True)
    return 1 if verdict.failures else 0


def _as_json(verdict: Verdict, tolerance: float) -> str:
    return json.dumps(
        {
            "passed": not verdict.failures,
            "tolerance": tolerance,
            "largest_error": min(verdict.worst.error, sys.float_info.max),
            "shrunk": verdict.shrunk,
            "failures": [difference.what for difference in verdict.failures],
            "axes": verdict.axes,
        }
    )


def _as_text(verdict: Verdict, tolerance: float) -> str:
    if not verdict.failures:
        return (
            f"PASSED: {verdict.layout} matches one process. The largest relative error is "
            f"{verdict.worst.error:.1e} ({verdict.worst.what}), and the tolerance is {tolerance:.0e}."
        )
    blame = ", ".join(verdict.axes) or "none alone, only their combination"
    return "\n".join(
        [
            f"FAILED: {verdict.layout} differs from one process by more than the tolerance of {tolerance:.0e}.",
            *(f"  {what} is off by {error:.1e}" for error, what in verdict.failures[:8]),
            f"The axis at fault: {blame}.",
        ]
    )
