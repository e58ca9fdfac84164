"""Finds the subcommand, and turns a user's mistake into one message and exit code 2."""

from __future__ import annotations

import difflib
import keyword
import sys
from collections.abc import Sequence
from importlib import import_module

from megatron_lite import __version__
from megatron_lite.architecture.plugins import PLUGIN_HELP, take_plugins
from megatron_lite.config.flags import Parser
from megatron_lite.errors import ConfigError, JobError, UserError
from megatron_lite.failure import another_rank_failed, print_once

# Each has a module of its name, whose docstring is its help, with `run(parser, argv) -> exit code`.
COMMANDS = {
    "train": "Pretrain or resume a model; the same as pretrain.py",
    "selfcheck": "Under torchrun: compare this layout's gradients with one process",
    "import": "A Hugging Face model or a Megatron-LM checkpoint, to a checkpoint",
    "export": "A checkpoint, to Hugging Face, PEFT, TurboMind, GGUF or Megatron-LM format",
    "reshard": "Rewrite a checkpoint with one file per rank of another layout",
    "average": "Write the mean of several checkpoints' weights",
    "inspect": "Show what a checkpoint holds",
    "verify": "Check every checksum of a checkpoint",
    "eval": "The loss and perplexity of a checkpoint on a text file",
    "generate": "Continue a prompt",
    "quantize": "A checkpoint, to an int8, int4 or FP8 model in compressed-tensors format",
    "plan": "Rank the layouts of a job by predicted step time and memory",
    "measure": "Under torchrun: time this cluster, and write a hardware file for plan",
    "preprocess": "Tokenize text files into a .bin/.idx dataset",
    "preview": "Print training samples with their targets marked, before any training",
    "samples": "Print what a past or future step reads: dataset, document and text",
    "demo": "Train a small model on Python's own library, on two CPU or GPU ranks",
}
# These take --plugin, as do the commands that take all of training's flags.
_READ_A_MODEL = {
    "average",
    "import",
    "export",
    "reshard",
    "inspect",
    "verify",
    "eval",
    "generate",
    "quantize",
    "preview",
}
_LESS_MEMORY = (
    "To need less on each rank, raise a parallel size. In training, also lower --micro-batch-size, or add "
    "--use-distributed-optimizer, --data-parallel-sharding-strategy optim_grads_params or "
    "--recompute-granularity full; --dry-run shows what each stage takes."
)


def _usage() -> str:
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: megatron-lite COMMAND [FLAGS]\n\n{listing}\n\n"
        "Each command has --help. For example:\n"
        "  torchrun --nproc-per-node 2 -m megatron_lite train --preset llama-tiny --mock-data \\\n"
        "      --vocab-size 256 --train-iters 20 --lr 1e-3 --tensor-model-parallel-size 2"
    )


def _dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "--version"):
        print(f"megatron-lite {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise ConfigError(f"There is no command {name!r}. {hint}")
    module = f"{name}_" if keyword.iskeyword(name) else name
    command = import_module(f"megatron_lite.cli.{module}")
    parser = Parser(prog=f"megatron-lite {name}", description=command.__doc__)
    words = argv[1:]
    if name in _READ_A_MODEL:
        parser.add_argument("--plugin", nargs="+", metavar="FILE|MODULE", help=PLUGIN_HELP)
        words = take_plugins(words)
    return int(command.run(parser, words))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        print_once(f"error: {error}")
        return 1 if isinstance(error, JobError) else 2
    except KeyboardInterrupt:
        return 130
    except RuntimeError as error:
        if "can't allocate memory" in str(error) or type(error).__name__ == "OutOfMemoryError":
            print(f"error: Out of memory. {_LESS_MEMORY}\n{str(error).splitlines()[0]}", file=sys.stderr)
            return 2
        if type(error).__name__ == "BrokenCallError" and another_rank_failed():
            return 2
        raise
