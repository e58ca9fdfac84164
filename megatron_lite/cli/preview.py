"""Print samples as training would get them, with the tokens that take a loss between [[ and ]].

It takes training's data flags, reads and checks the data as training does, and gives the same notices.
With the same --seed, sample N is the one that a run of one phase reads after N others. A weight other than 1 follows
its targets, as in [[High at noon.]]x0.5.

example:
  megatron-lite preview --sft-data-path chats.jsonl --seq-length 512 --sample 0 1 \\
      --tokenizer-model HuggingFaceTB/SmolLM2-135M-Instruct
  megatron-lite preview --data-path data/web_text_document --seq-length 128 --from valid --tokenizer-model bytes
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_lite.cli.some_flags import parse_some_flags
from megatron_lite.config import parse_job
from megatron_lite.config.flags import Parser
from megatron_lite.config.settings import Setting
from megatron_lite.display import printable
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify

if TYPE_CHECKING:
    from megatron_lite.data.preview import Preview, Run

_OTHER_SETTINGS = {"config", "seq_length", "seed", "vocab_size", "pretrained_checkpoint", "load"}
_WAYS_TO_A_SPLIT = {
    "valid": "Give it a larger share of --split, or give --valid-data-path or --sft-valid-data-path",
    "test": "Give it a larger share of --split, or give --test-data-path",
}
_ANY_VOCABULARY = 2**31


def _shapes_samples(setting: Setting) -> bool:
    return setting.section == "data" or setting.name in _OTHER_SETTINGS


def run(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    parser.usage = "%(prog)s DATA_FLAGS --seq-length N [--sample N...] [--from train|valid|test] [--json]"
    add("--sample", type=int, nargs="+", action="extend", metavar="N", help="Which samples, from 0. Default: 0.")
    add("--from", dest="part", choices=("train", "valid", "test"), default="train", help="Default: train.")
    add("--json", action="store_true", help="Print the samples, their ids and the notices as one JSON value.")
    refusal = f"changes no sample, so {parser.prog} has no use for it. Leave it out."
    arguments, job = parse_some_flags(parser, argv, _shapes_samples, refusal)
    indices = arguments.sample or [0]
    if min(indices) < 0:
        raise ConfigError(f"--sample is {min(indices)}, but samples count from 0.")
    if not job.training.seq_length:
        raise ConfigError("A sample needs a length. Give the --seq-length of the run.")

    from megatron_lite.data import build_datasets
    from megatron_lite.data.preview import preview_sample
    from megatron_lite.resolution.resolve import resolve_model

    setup = resolve_model(parse_job(arguments.job_flags))
    tokenizer = setup.tokenizer
    notices = list(setup.notices)
    if job.data.mock_data and not setup.job.model.vocab_size:
        raise ConfigError("--mock-data needs a vocabulary. Give --vocab-size or --tokenizer-model.")
    splits = build_datasets(
        setup.job.data,
        seq_length=job.training.seq_length,
        vocab_size=setup.job.model.vocab_size or _ANY_VOCABULARY,
        eod=tokenizer.eod if tokenizer else None,
        seed=job.training.seed,
        tokenizer=tokenizer,
        notify=notices.append,
    )
    if tokenizer is None:
        notices.append("There is no tokenizer, so tokens are shown as ids. For text, give --tokenizer-model.")
    notify(*notices)
    dataset = getattr(splits, arguments.part)
    if dataset is None:
        raise ConfigError(f"--from {arguments.part}: that part has no sample. {_WAYS_TO_A_SPLIT[arguments.part]}.")

    previews = [(index, preview_sample(dataset, index, tokenizer)) for index in indices]
    if arguments.json:
        samples = [_as_json(index, preview) for index, preview in previews]
        facts = {"from": arguments.part, "samples_per_epoch": dataset.samples_per_epoch, "notices": notices}
        print(json.dumps({**facts, "samples": samples}))
    else:
        text = "\n\n".join(_as_text(index, preview) for index, preview in previews)
        print(printable(text))
    return 0


def _as_json(index: int, preview: Preview) -> dict[str, Any]:
    documents = [{"source": source, "runs": [run._asdict() for run in runs]} for source, runs in preview.documents]
    return {"index": index, "targets": preview.targets, "padding": preview.padding, "documents": documents}


def _as_text(index: int, preview: Preview) -> str:
    lines = [f"=== Sample {index}: {preview.targets:,} target(s), {preview.padding:,} token(s) of padding"]
    for number, (source, runs) in enumerate(preview.documents, start=1):
        if source or len(preview.documents) > 1:
            lines.append(f"--- {source or f'Document {number}'}")
        lines.append("".join(map(_marked, runs)))
    return "\n".join(lines)


def _marked(run: Run) -> str:
    if not run.weight:
        return run.text
    return f"[[{run.text}]]" if run.weight == 1 else f"[[{run.text}]]x{run.weight:g}"
