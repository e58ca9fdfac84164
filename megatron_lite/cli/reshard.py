"""Rewrite a checkpoint with one file per rank of another layout, in one process and without a GPU.

Weights, optimizer state, progress and tokenizer all come along, bit for bit. Any layout can load any
checkpoint as it is; after this, the files are those that the new layout would have saved.

example:
  megatron-lite reshard checkpoints/run checkpoints/tp4 --tensor-model-parallel-size 4 \\
      --pipeline-model-parallel-size 2 --world-size 16 --use-distributed-optimizer
"""

from __future__ import annotations

from collections.abc import Sequence

from megatron_lite.cli.some_flags import CHECKPOINT_HELP, parse_some_flags
from megatron_lite.config.flags import Parser


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.usage = "%(prog)s CKPT DEST LAYOUT-FLAGS"
    add = parser.add_argument
    add("source", metavar="CKPT", help=CHECKPOINT_HELP)
    add("dest", metavar="DEST", help="A new or empty folder, which may be a URL.")
    add("--world-size", type=int, metavar="N", help="Ranks, data parallelism included. Default: as few as will do.")
    add("--json", action="store_true", help="Print the result as one JSON value.")
    refusal = "is not a layout flag, and reshard changes nothing else. Leave it out; --help lists the layout flags."
    args, job = parse_some_flags(parser, argv, lambda setting: setting.details.kind == "layout", refusal)

    from megatron_lite.convert import reshard_checkpoint
    from megatron_lite.convert.progress import Usage, plain_warnings

    usage = Usage()
    with plain_warnings():
        path = reshard_checkpoint(args.source, args.dest, job, args.world_size, progress=True)
    layout = job.model.layout(args.world_size)
    sizes = ", ".join(f"{axis.upper()} {layout.size(axis)}" for axis in ("tp", "pp", "cp", "dp", "ep"))
    facts = {"path": str(path), "world_size": layout.world_size}
    usage.print_result(f"Wrote {path} for {layout.world_size} rank(s): {sizes}.", facts, as_json=args.json)
    return 0
