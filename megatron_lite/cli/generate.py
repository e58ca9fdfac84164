"""Continue a prompt, and print the continuation as it grows.

The prompt is encoded as transformers encodes it. The text ends at an end-of-document or stop token,
after --max-new-tokens, or at the end of a learned position table. One --seed gives one text, under
any layout.

example:
  megatron-lite generate checkpoints/run --prompt "The capital of France is" --max-new-tokens 20
  torchrun --nproc-per-node 2 -m megatron_lite generate checkpoints/run --prompt "Once upon a time" \\
      --temperature 0.8 --top-p 0.95 --pipeline-model-parallel-size 2
"""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from megatron_lite.cli.model_use import loaded_model, parse_arguments
from megatron_lite.config.flags import Parser
from megatron_lite.notices import notify


def run(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="The text to continue.")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="Default: 64.")
    add("--temperature", type=float, metavar="T", help="0 is greedy. Default: 0, or 1 with --top-p.")
    add("--top-p", type=float, metavar="P", help="Sample among the likeliest tokens that make up P. Default: 1.")
    add("--seed", type=int, default=1234, metavar="N", help="Fixes the sampled text. Default: 1234.")
    add("--no-special-tokens", action="store_true", help="Add no BOS, even if the tokenizer asks for one.")
    args, job = parse_arguments(parser, argv)

    from megatron_lite.checkpoint import Checkpoint
    from megatron_lite.convert.progress import plain_warnings
    from megatron_lite.convert.special_tokens import SpecialTokens
    from megatron_lite.convert.stored_model import StoredModel
    from megatron_lite.inference import Sampling, generate, room_after
    from megatron_lite.inference.text import choose_tokenizer, encode_prompt, stream_text

    temperature = float(args.top_p is not None) if args.temperature is None else args.temperature
    sampling = Sampling(temperature, 1.0 if args.top_p is None else args.top_p, args.seed)
    with plain_warnings():
        checkpoint = Checkpoint(args.checkpoint)
    with plain_warnings(show=False):  # Loading the model tells what is left out.
        stored = StoredModel(checkpoint, leave_out=job.checkpoint.leave_out)
    stored.tokenizer = tokenizer = choose_tokenizer(stored.checkpoint, job.data)
    prompt = encode_prompt(tokenizer, args.prompt, special_tokens=not args.no_special_tokens)
    room = room_after(prompt, args.max_new_tokens, stored.config)
    stops = set(SpecialTokens.of(stored).stops)
    tokens: list[int] = []

    def before_stop(new: Iterable[int]) -> Iterator[int]:
        for token in new:
            tokens.append(token)
            if token not in stops:
                yield token

    with loaded_model(stored.checkpoint, job, args.dtype) as model:
        new = generate(model, prompt, room, sampling, stop_tokens=stops, vocab_size=tokenizer.vocab_size)
        pieces = stream_text(tokenizer, prompt, before_stop(new))
        speaks = model.context.rank == 0
        text = _print_as_it_grows(pieces) if speaks and not args.json else "".join(pieces)
        if stops & set(tokens):
            reason = "stop"
        else:
            reason = "length" if room == args.max_new_tokens else "position_table"
        if speaks and args.json:
            print(json.dumps({"text": text, "tokens": tokens, "stop_reason": reason}), flush=True)
        if speaks and reason == "position_table":
            notify(f"Stopped after {room} tokens, at the end of the model's position table.")
    return 0


def _print_as_it_grows(pieces: Iterable[str]) -> str:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    text = ""
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
            text += piece
        print(flush=True)
    except BrokenPipeError:
        # The reader has had enough. Python flushes once more as it exits, and must not fail then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    return text
