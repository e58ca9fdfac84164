"""Write the mean of several checkpoints of one model, in one process and without a GPU.

The result has the latest one's progress and tokenizer, and no optimizer state. Export it, evaluate it, or
fine-tune it with --pretrained-checkpoint.

example:
  megatron-lite average runs/base/iter_0008000 runs/base/iter_0009000 runs/base/iter_0010000 runs/mean
"""

from __future__ import annotations

from collections.abc import Sequence

from megatron_lite.cli.some_flags import CHECKPOINT_HELP
from megatron_lite.config.flags import Parser


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.usage = "%(prog)s CKPT CKPT... DEST [--weights W W...]"
    add = parser.add_argument
    add("sources", metavar="CKPT", nargs="+", help=CHECKPOINT_HELP)
    add("dest", metavar="DEST", help="A new or empty folder, which may be a URL.")
    add("--weights", type=float, nargs="+", metavar="W", help="One for each CKPT, in any scale. Default: equal.")
    add("--json", action="store_true", help="Print the result as one JSON value.")
    args = parser.parse_args(argv)

    from megatron_lite.convert.average import average_checkpoints
    from megatron_lite.convert.progress import Usage, plain_warnings

    usage = Usage()
    with plain_warnings():
        path = average_checkpoints(args.sources, args.dest, weights=args.weights, progress=True)
    facts = {"path": str(path), "checkpoints": len(args.sources)}
    usage.print_result(f"Wrote {path}, the mean of {len(args.sources)} checkpoints.", facts, as_json=args.json)
    return 0
