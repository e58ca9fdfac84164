"""Write a checkpoint's model in another program's format.

  hf         a folder for transformers, vLLM, SGLang and current lmdeploy
  peft       a LoRA run's adapter alone, for PEFT; every other format merges it
  turbomind  the per-rank weight folder of lmdeploy's TurboMind engine
  gguf       one file for llama.cpp
  megatron   a checkpoint that megatron-core loads

A model that the format cannot express is refused before anything is written. Where a program that
reads the format will compute something else, a note names it.

example:
  megatron-lite export checkpoints/run exported --format hf --dtype bfloat16
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from megatron_lite.cli.leave_out import add_leave_out_flag
from megatron_lite.cli.some_flags import CHECKPOINT_HELP
from megatron_lite.config.flags import Parser


def run(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("source", metavar="CKPT", help=CHECKPOINT_HELP)
    add("dest", metavar="DEST", help="A new or empty folder; for gguf, a new file. It may be a URL.")
    add("--format", required=True, help="hf, peft, turbomind, gguf or megatron.")
    add("--dtype", type=str.lower, help="float32, float16 or bfloat16; for gguf also q8_0.")
    add("--tensor-model-parallel-size", type=int, metavar="N", help="Ranks to split the weights for.")
    add("--turbomind-layout", type=str.upper, choices=("A", "B"), help="turbomind: which folder layout. Default: A.")
    add("--max-shard-size", type=_size, metavar="SIZE", help="hf: the weights in one file. Default: 5GB.")
    add_leave_out_flag(parser)
    add("--json", action="store_true", help="Print the result as one JSON value.")
    args = parser.parse_args(argv)

    from megatron_lite.convert.export import export_checkpoint
    from megatron_lite.convert.export_options import ExportOptions
    from megatron_lite.convert.progress import Usage, plain_warnings

    usage = Usage()
    options = ExportOptions(
        dtype=args.dtype,
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        turbomind_layout=args.turbomind_layout,
        max_shard_bytes=args.max_shard_size,
    )
    with plain_warnings():
        path = export_checkpoint(args.source, args.dest, args.format, options, progress=True, leave_out=args.leave_out)
    facts = {"path": str(path), "format": args.format}
    usage.print_result(f"Exported {args.source} as {path} ({args.format}).", facts, as_json=args.json)
    return 0


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
