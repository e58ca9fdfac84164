"""Print what a step of a run has read, or will read: each sample's dataset, documents and text.

Without --iteration, it lists the run's phases, and how much of each dataset they have used.
A checkpoint knows the past, and the future that its command planned. With training's flags, in place of a
checkpoint or after it, it shows the run that those would start or resume.

example:
  megatron-lite samples checkpoints/run --iteration 41207
  megatron-lite samples checkpoints/run
  megatron-lite samples --config job.yaml --iteration 1 --json
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_lite.cli.some_flags import CHECKPOINT_HELP
from megatron_lite.config.flags import ParsedJob, Parser, parse_job
from megatron_lite.display import format_table, printable
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify

if TYPE_CHECKING:
    from megatron_lite.resolution.step_samples import RunReader, StepSample

_TOKENIZER_SETTINGS = {"tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size"}
_WEIGHTS_SHOWN = 6


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.usage = "%(prog)s [CHECKPOINT] [TRAINING_FLAGS] [--iteration N] [--json]"
    parser.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help=CHECKPOINT_HELP)
    parser.add_argument("--iteration", type=int, metavar="N", help="The step, numbered as in the log: from 1.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value, with the token ids too.")
    if {"-h", "--help"} & set(argv):  # Before training's many flags are added.
        parser.print_help()
        return 0
    parsed = parse_job(argv, parser)
    iteration = parsed.extras["iteration"]
    if iteration is not None and iteration < 1:
        raise ConfigError(f"--iteration is {iteration}, but steps count from 1, as in the log.")

    reader = _open(parsed)
    facts = _overview(reader) if iteration is None else _step(reader, iteration)
    if iteration is not None and reader.tokenizer is None:
        reader.notices.append("There is no tokenizer, so tokens are shown as ids. For text, give --tokenizer-model.")
    notify(*reader.notices)
    if parsed.extras["json"]:
        print(json.dumps(facts))
    else:
        print(printable("\n".join(_overview_lines(facts) if iteration is None else _step_lines(facts))))
    return 0


def _open(parsed: ParsedJob) -> RunReader:
    checkpoint = parsed.extras["checkpoint"]
    if checkpoint is None and not parsed.given:
        raise ConfigError("Give a checkpoint, or the flags of a run, such as --config job.yaml.")
    if checkpoint is None and parsed.given == {"load"}:
        checkpoint = parsed.job.checkpoint.load

    from megatron_lite.data import build_tokenizer
    from megatron_lite.resolution.step_samples import RunReader

    if checkpoint and parsed.given <= {*_TOKENIZER_SETTINGS, "load"}:
        return RunReader.of_checkpoint(checkpoint, build_tokenizer(parsed.job.data, parsed.job.model.vocab_size))
    if checkpoint:
        parsed.job.checkpoint.load = checkpoint
        parsed.job.checkpoint.finetune = False
    return RunReader.of_flags(parsed)


def _step(reader: RunReader, iteration: int) -> dict[str, Any]:
    def as_json(sample: StepSample) -> dict[str, Any]:
        return vars(sample) | {"documents": [passage._asdict() for passage in sample.documents]}

    stride = reader.history.timeline.stride_after(iteration - 1)
    return {
        "iteration": iteration,
        "past": iteration <= reader.iteration,
        "skipped": stride.skipped,
        "seq_length": stride.seq_length,
        "samples": [as_json(sample) for sample in reader.step(iteration)],
    }


def _step_lines(facts: dict[str, Any]) -> list[str]:
    verb = "read" if facts["past"] else "will read"
    if facts["skipped"]:
        verb = "passes over"
    samples = facts["samples"]
    lines = [f"Iteration {facts['iteration']:,} {verb} {len(samples):,} sample(s) of {facts['seq_length']:,} tokens."]
    for sample in samples:
        origin = "" if sample["dataset"] is None else f": {sample['prefix']}, epoch {sample['epoch'] + 1}"
        lines += ["", f"=== Sample {sample['index']}{origin}"]
        for passage in sample["documents"]:
            if passage["first_token"] is not None:
                lines.append(f"--- Document {passage['document']}, from token {passage['first_token']} of the dataset")
            elif passage["document"]:
                lines.append(f"--- {passage['document']}")
            lines.append(passage["text"])
    return lines


def _overview(reader: RunReader) -> dict[str, Any]:
    timeline = reader.history.timeline
    order = reader.history.order
    phases = []
    for mix in order.mixes:
        total = sum(mix.weights.values())
        weights = {order.members[number].name: mix.weights[number] / total for number in mix.numbers}
        start = {"after_iteration": timeline.steps_within(mix.first_sample), "first_sample": mix.first_sample}
        phases.append({**start, "seq_length": mix.seq_length, "weights": weights})
    consumed = order.consumed(reader.samples)
    datasets = []
    for number, member in enumerate(order.members):
        tokens, epochs = consumed.get(number, (0, 0.0))
        known_epochs = epochs if member.checksum else None
        datasets.append({"name": member.name, "prefix": member.prefix, "tokens": tokens, "epochs": known_epochs})
    progress = {"iteration": reader.iteration, "samples": reader.samples, "tokens": timeline.tokens_in(reader.samples)}
    return {**progress, "phases": phases, "datasets": datasets}


def _overview_lines(facts: dict[str, Any]) -> list[str]:
    lines = [f"By iteration {facts['iteration']:,}: {facts['samples']:,} samples, {facts['tokens']:,} tokens."]
    if not facts["phases"]:
        return lines
    lines.append("")
    for phase in facts["phases"]:
        shares = [f"{weight:.3g} {name}" for name, weight in phase["weights"].items()]
        if len(shares) > _WEIGHTS_SHOWN:
            shares[_WEIGHTS_SHOWN:] = [f"and {len(shares) - _WEIGHTS_SHOWN:,} more"]
        blend = ", ".join(shares) or "data that is not from indexed files"
        lines.append(f"After iteration {phase['after_iteration']:,}, {phase['seq_length']:,} tokens a sample: {blend}")
    rows = [["dataset", "tokens", "epochs"]]
    for dataset in facts["datasets"]:
        epochs = "unknown" if dataset["epochs"] is None else f"{dataset['epochs']:.3f}"
        rows.append([dataset["name"], f"{dataset['tokens']:,}", epochs])
    return [*lines, "", *format_table(rows)]
