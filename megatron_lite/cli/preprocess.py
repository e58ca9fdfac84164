"""Tokenize text into Megatron-LM's indexed format: PREFIX_text_document.bin and .idx.

It reads JSON Lines, JSON arrays, plain text and Parquet, compressed or not, in constant memory. The
output is the same for any number of workers, and appears only when it is whole.

example:
  megatron-lite preprocess --input corpus/ 'more/*.jsonl.zst' --output-prefix data/web \\
      --tokenizer-model HuggingFaceTB/SmolLM2-135M --append-eod
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from megatron_lite.architecture.option import options_of
from megatron_lite.config.data import TOKENIZER_TYPES, DataConfig
from megatron_lite.config.flags import Parser
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify
from megatron_lite.process import usable_cores

if TYPE_CHECKING:
    from megatron_lite.data import Tokenizer
    from megatron_lite.data.preprocess import Summary

_TOKENIZER_FIELDS = ("tokenizer_model", "tokenizer_type", "vocab_file", "merge_file")
# Megatron-LM's flags that change nothing in the output. Each maps to whether it takes a value.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("--partitions", "--log-interval", "--chunk-size", "--dataset-impl", "--lang"), True),
    **dict.fromkeys(("--keep-sequential-samples", "--keep-newlines", "--legacy-tokenizer"), False),
    "--tokenizer-hf-use-fast": False,
}
# One reading process feeds about this many, and each holds a copy of the tokenizer.
_MOST_DEFAULT_WORKERS = 32


def _add_flags(parser: Parser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s --input PATH... --output-prefix PREFIX --tokenizer-model NAME [FLAGS]"
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help="Files, folders and globs.")
    add("--output-prefix", required=True, metavar="PREFIX", help="Writes PREFIX_KEY_document.bin and .idx.")
    for name in _TOKENIZER_FIELDS:
        choices = TOKENIZER_TYPES if name == "tokenizer_type" else None
        add("--" + name.replace("_", "-"), choices=choices, metavar="VALUE", help=options_of(DataConfig)[name].help)
    add("--vocab-size", type=int, metavar="N", help="For NullTokenizer: ids are below N, and N ends a document.")
    add("--append-eod", action="store_true", help="End each document with the end-of-document token.")
    add("--prepend-bos", action="store_true", help="Start each document with the tokenizer's start token.")
    add(
        "--tokenizer-hf-include-special-tokens",
        dest="special_tokens",
        action="store_true",
        default=None,
        help="Put around each document what Hugging Face's tokenizer would, as Megatron-LM now does by default.",
    )
    add(
        "--tokenizer-hf-no-include-special-tokens",
        dest="special_tokens",
        action="store_false",
        default=None,
        help=argparse.SUPPRESS,
    )
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="One dataset for each. Default: text.")
    add("--workers", type=int, metavar="N", help=f"Default: one for each core, up to {_MOST_DEFAULT_WORKERS}.")
    add("--input-format", choices=("auto", "json", "text"), default="auto", help="Default: by name and content.")
    add(
        "--text-unit",
        choices=("file", "paragraph", "line"),
        default="file",
        help="What one document of plain text is. Default: file.",
    )
    add("--skip-bad-lines", action="store_true", help="Skip and count broken records, in place of stopping.")
    add("--overwrite", action="store_true", help="Replace the output if it exists.")
    add("--json", action="store_true", help="Print the counts as one JSON value.")
    add("--split-sentences", action="store_true", help=argparse.SUPPRESS)
    for flag, takes_value in _WITHOUT_EFFECT.items():
        add(flag, dest=flag, action="store" if takes_value else "store_true", help=argparse.SUPPRESS)


def run(parser: Parser, argv: Sequence[str]) -> int:
    _add_flags(parser)
    arguments = parser.parse_args(argv)
    if arguments.split_sentences:
        raise ConfigError(
            "--split-sentences is not supported: GPT training does not use it. Remove it, or give each text as a "
            "list of its sentences."
        )
    if arguments.workers is not None and arguments.workers < 1:
        raise ConfigError(f"--workers is {arguments.workers}, but it must be at least 1.")
    if ignored := [flag for flag in _WITHOUT_EFFECT if vars(arguments)[flag]]:
        notify(f"These flags are accepted but have no effect here: {' '.join(ignored)}.")
    try:
        _tokenize(arguments)
    except KeyboardInterrupt:
        notify("Interrupted by Ctrl-C. Unfinished files are removed, so run the command again from the start.")
        raise
    return 0


def _tokenize(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from megatron_lite.data.preprocess import preprocess
    from megatron_lite.data.preprocess.job import output_prefixes
    from megatron_lite.data.records import ReadOptions, find_files
    from megatron_lite.data.records.files import total_size
    from megatron_lite.storage.termination import sigterm_raises

    files = find_files(arguments.input, "--input", notify=notify)
    output_prefixes(arguments.output_prefix, arguments.json_keys, arguments.overwrite)  # Before any download.
    tokenizer = _tokenizer(arguments)
    if arguments.special_tokens is None and not arguments.prepend_bos and (start := tokenizer.usual_ends()[0]):
        notify(f"This tokenizer usually starts a text with {tokenizer.decode(start)}. To have that, add --prepend-bos.")
    size = total_size(files)
    cores = usable_cores()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # So that --workers is the number of cores used.
    # A batch job's log gets a bar too, but seldom.
    interval = 0.1 if sys.stderr.isatty() else 30
    bar = tqdm(total=size or None, unit="B", unit_scale=True, desc="Tokenizing", mininterval=interval, delay=interval)
    with sigterm_raises(), bar:
        summary = preprocess(
            files,
            arguments.output_prefix,
            tokenizer,
            keys=arguments.json_keys,
            options=ReadOptions(arguments.input_format, arguments.text_unit),
            append_eod=arguments.append_eod,
            prepend_bos=arguments.prepend_bos,
            special_tokens=bool(arguments.special_tokens),
            workers=arguments.workers or min(cores, _MOST_DEFAULT_WORKERS),
            skip_bad_lines=arguments.skip_bad_lines,
            overwrite=arguments.overwrite,
            progress=bar.update,
        )
    if summary.skipped:
        notify("\n  ".join([f"Skipped {summary.skipped:,} bad record(s), starting with:", *summary.first_skipped]))
    facts = {**asdict(summary), "files": len(files), "vocab_size": tokenizer.vocab_size, "eod": tokenizer.eod}
    print(json.dumps(facts) if arguments.json else _as_text(summary))


def _tokenizer(arguments: argparse.Namespace) -> Tokenizer:
    from megatron_lite.data.tokenizer import build_tokenizer

    config = DataConfig(**{name: vars(arguments)[name] for name in _TOKENIZER_FIELDS})
    if tokenizer := build_tokenizer(config, arguments.vocab_size):
        return tokenizer
    raise ConfigError("There is no tokenizer. Give --tokenizer-model: a Hugging Face name or folder, a file, or bytes.")


def _as_text(summary: Summary) -> str:
    lines = []
    for output in summary.outputs:
        empty = f" ({output.empty_documents:,} empty)" if output.empty_documents else ""
        lines.append(
            f"Wrote {output.tokens:,} tokens in {output.documents:,} document(s){empty} to {output.prefix}.bin."
        )
    return "\n".join([*lines, f"Train on it with --data-path {shlex.quote(summary.outputs[0].prefix)}"])
