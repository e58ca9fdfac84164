"""Check every byte of a checkpoint against its checksums.

The exit code is 0 if it is whole, 1 if it is damaged, and 2 if there is no checkpoint to check. In a
--save folder only the newest counts: a whole older one does not make up for it.

example:
  megatron-lite verify checkpoints/run
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

from megatron_lite.cli.some_flags import CHECKPOINT_HELP
from megatron_lite.config.flags import Parser
from megatron_lite.display import format_bytes


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("--json", action="store_true", help="Print the verdict as one JSON value.")
    args = parser.parse_args(argv)

    from megatron_lite.checkpoint import DamagedCheckpointError
    from megatron_lite.convert import verify_checkpoint
    from megatron_lite.convert.progress import Usage

    usage = Usage()
    try:
        checkpoint = verify_checkpoint(args.checkpoint, progress=True)
    except DamagedCheckpointError as damage:
        print(f"error: {damage}", file=sys.stderr)
        if args.json:
            print(json.dumps({"ok": False, "error": str(damage), **usage.as_json()}))
        return 1
    contents = f"{len(checkpoint.tensors):,} tensors, {format_bytes(checkpoint.nbytes)}"
    facts = {"ok": True, "path": str(checkpoint.path), "bytes": checkpoint.nbytes}
    usage.print_result(f"OK: every checksum of {checkpoint.path} holds ({contents}).", facts, as_json=args.json)
    return 0
