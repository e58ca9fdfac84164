"""Quantise a checkpoint for inference, as a compressed-tensors folder for transformers and vLLM.

  w8a8         int8 weights by channel, and int8 activations by token
  w8a8-static  the same, with one fixed scale for each activation
  w4a16        int4 weights in groups; `export --format turbomind` takes the result too
  fp8          E4M3 weights by channel, and activations by token

Under torchrun, all the ranks split each layer. The result is the same for any number of them.

example:
  megatron-lite quantize checkpoints/run run-int8 --scheme w8a8 --calibration-text wiki.valid.txt
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.cli.leave_out import add_leave_out_flag
from megatron_lite.cli.some_flags import CHECKPOINT_HELP, parse_some_flags
from megatron_lite.cli.world import joined_world
from megatron_lite.config import JobConfig
from megatron_lite.config.flags import Parser
from megatron_lite.errors import ConfigError

if TYPE_CHECKING:
    from megatron_lite.comm import Group
    from megatron_lite.quantization.report import Report

_SETTINGS = {"tensor_model_parallel_size", "distributed_backend", "distributed_timeout_minutes"}
_SETTINGS |= {"tokenizer_model", "tokenizer_type", "vocab_file", "merge_file"}


def run(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("source", metavar="CKPT", help=CHECKPOINT_HELP)
    add("dest", metavar="DEST", help="A new or empty folder.")
    add("--scheme", required=True, type=str.lower, choices=("w8a8", "w8a8-static", "w4a16", "fp8"))
    add("--calibration-text", required=True, type=Path, metavar="FILE", help="Plain text like the model's inputs.")
    add("--calibration-tokens", type=int, default=16384, metavar="N", help="How much of it to use. Default: 16384.")
    add("--eval-text", type=Path, metavar="FILE", help="For the report. Default: the end of the calibration text.")
    add("--eval-tokens", type=int, default=4096, metavar="N", help="How much of that to score. Default: 4096.")
    add("--seq-length", type=int, metavar="N", help="Tokens in a window. Default: 512, or the model's length.")
    add("--encoding", metavar="NAME", help="The texts'. Default: as a byte-order mark says, otherwise UTF-8.")
    add(
        "--group-size", type=int, metavar="N", help="w4a16: 128, 64 or 32. Default: the largest that divides the model."
    )
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="Of all that stays float. Default: the model's.")
    add("--no-smooth", dest="smooth", action="store_false", help="Move no scales from activations to weights.")
    add("--no-shift", dest="shift", action="store_false", help="Move no offsets from activations to biases.")
    add_leave_out_flag(parser)
    add("--json", action="store_true", help="Print the report as one JSON value.")
    refusal = "is a training flag that quantize has no use for. Leave it out."
    args, job = parse_some_flags(parser, argv, lambda setting: setting.name in _SETTINGS, refusal)

    from megatron_lite.convert.destination import check_destination
    from megatron_lite.convert.progress import Usage
    from megatron_lite.engine.hardware import use_expandable_segments

    usage = Usage(return_large_blocks=False)
    check_destination(args.dest)
    use_expandable_segments()
    with joined_world(job) as world:
        report = _quantize(args, job, world)
        if world.rank() == 0 and args.json:
            print(json.dumps({"path": args.dest, **report.as_json(), **usage.as_json()}), flush=True)
        elif world.rank() == 0:
            print(f"{report.as_text()}\nWrote {args.dest}. {usage.report()}", flush=True)
    return 0


def _quantize(args: argparse.Namespace, job: JobConfig, world: Group) -> Report:
    from megatron_lite.comm import ParallelContext
    from megatron_lite.convert.progress import plain_warnings
    from megatron_lite.convert.stored_model import StoredModel
    from megatron_lite.inference.text import choose_tokenizer, read_text
    from megatron_lite.layout import Layout
    from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint

    if (asked := job.model.tensor_model_parallel_size) not in (1, world.size()):
        raise ConfigError(
            f"--tensor-model-parallel-size is {asked}, but the job has {world.size()} rank(s), and all of them split "
            f"each layer. Use torchrun --nproc-per-node {asked}."
        )
    with plain_warnings(show=world.rank() == 0):
        stored = StoredModel(args.source, leave_out=args.leave_out)
    tokenizer = choose_tokenizer(stored.checkpoint, job.data)
    tokens = tokenizer.encode(read_text(args.calibration_text.expanduser(), args.encoding, "--calibration-text"))
    scored = None
    if args.eval_text:
        scored = tokenizer.encode(read_text(args.eval_text.expanduser(), args.encoding, "--eval-text"))
    context = ParallelContext(Layout(tp=world.size(), etp=world.size()), world)
    options = QuantizeOptions(**{name: getattr(args, name) for name in QuantizeOptions.__dataclass_fields__})
    return quantize_checkpoint(stored, args.dest, tokens, options, eval_tokens=scored, context=context, progress=True)
