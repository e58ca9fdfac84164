"""Turn a Hugging Face model or a Megatron-LM checkpoint into a checkpoint, which any layout can load.

SOURCE is a name on the Hugging Face hub, a model's folder, or a folder that Megatron-LM or
Megatron-Bridge saved. The Hugging Face families include GPT-2, Llama, Mistral, Qwen, Gemma, DeepSeek-V3
and gpt-oss; docs/huggingface.md lists them all, and a --plugin can add one. Weights keep their dtype,
and are copied piece by piece. Code that comes with a model is never run. A tensor or setting that the
model has no place for is refused by name.

example:
  megatron-lite import HuggingFaceTB/SmolLM2-135M checkpoints/smol
  megatron-lite generate checkpoints/smol --prompt "The capital of France is"
"""

from __future__ import annotations

from collections.abc import Sequence

from megatron_lite.cli.leave_out import add_leave_out_flag
from megatron_lite.config.flags import Parser


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("source", metavar="SOURCE", help="A Hugging Face name or folder, or a Megatron-LM folder.")
    parser.add_argument("dest", metavar="DEST", help="A new or empty folder, which may be a URL.")
    parser.add_argument("--tokenizer-model", metavar="NAME", help="A tokenizer to store instead of the source's own.")
    parser.add_argument("--config", metavar="FILE.yaml", help="Megatron-LM: model flags that its args lack.")
    add_leave_out_flag(parser, "tensors or settings")
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON value.")
    args = parser.parse_args(argv)

    from megatron_lite.convert.importing import import_checkpoint
    from megatron_lite.convert.progress import Usage, plain_warnings

    usage = Usage()
    with plain_warnings():
        path = import_checkpoint(
            args.source,
            args.dest,
            tokenizer=args.tokenizer_model,
            settings=args.config,
            progress=True,
            leave_out=args.leave_out,
        )
    usage.print_result(f"Imported {args.source} as {path}.", {"path": str(path)}, as_json=args.json)
    return 0
