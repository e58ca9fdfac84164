"""Train a small Llama on the Python standard library's own documentation and source, on two ranks.

It needs no GPU, no data and no download, and ends with a sample and a Hugging Face export.
Further flags go to `train`.

example:
  megatron-lite demo --folder runs/demo --tensor-model-parallel-size 2
"""

from __future__ import annotations

import importlib.util
import json
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_lite.cli.main import main
from megatron_lite.config.flags import Parser
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify
from megatron_lite.paths import local_path

_FLAGS = """--preset llama-tiny --tokenizer-type ByteTokenizer --split 97,3 --micro-batch-size 8
    --global-batch-size 16 --use-distributed-optimizer --train-iters 500 --lr 3e-3 --min-lr 3e-4
    --adam-beta2 0.95 --lr-decay-style cosine --lr-warmup-iters 15 --log-interval 20 --eval-interval 250
    --eval-iters 4"""
_PROMPT = "def read(self"


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("--folder", type=Path, help="Where the run goes. Default: a new folder under runs/.")
    parser.add_argument("--ranks", type=int, default=2, help="Processes to train on. Default: 2.")
    arguments, extra = parser.parse_known_args(argv)
    if arguments.ranks < 1:
        raise ConfigError(f"--ranks is {arguments.ranks}, but it must be at least 1.")
    folder = _new_folder(arguments.folder)

    import torch

    corpus = folder / "stdlib"
    metrics = folder / "metrics.jsonl"
    checkpoints = folder / "checkpoints"
    notify(f"Wrote {_write_corpus(corpus):,} bytes of Python's library as tokens to {corpus}.bin.")
    flags = [*_FLAGS.split(), "--data-path", str(corpus), "--metrics-file", str(metrics)]
    flags += ["--tensorboard-dir", str(folder / "tensorboard"), "--save", str(checkpoints), "--load", str(checkpoints)]
    if torch.cuda.device_count() < arguments.ranks:
        flags += ["--distributed-backend", "gloo"]
    launch = ["--standalone", "--nproc-per-node", str(arguments.ranks), "-m", "megatron_lite", "train", *flags, *extra]
    notify(f"$ torchrun {shlex.join(launch)}")
    if code := subprocess.call([sys.executable, "-m", "torch.distributed.run", *launch]):
        return code

    lines = metrics.read_text().splitlines() if metrics.exists() else []
    records = [record for record in map(json.loads, lines) if "lm_loss" in record]
    if not records:  # Such as after --dry-run.
        notify("The run logged no loss, so the demo ends here.")
        return 0
    first, last = records[0]["lm_loss"], records[-1]["lm_loss"]
    print(f"\nThe loss fell from {first:.2f} to {last:.2f}, by {1 - last / first:.0%}. Saved in {checkpoints}.")
    print(f"\nA sample:\n{_PROMPT}", end="", flush=True)
    main(["generate", str(checkpoints), "--prompt", _PROMPT, "--max-new-tokens", "200", "--temperature", "0.6"])
    export = folder / f"hf-{records[-1]['iteration']}"
    print()
    if not export.exists() and (code := main(["export", str(checkpoints), str(export), "--format", "hf"])):
        return code
    _load_with_transformers(export)
    _suggest(folder, records[-1]["iteration"])
    return 0


def _load_with_transformers(folder: Path) -> None:
    if importlib.util.find_spec("transformers") is None:
        return
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    print(f"transformers loads it as a {type(model).__name__} of {model.num_parameters():,} parameters.")


def _suggest(folder: Path, iteration: int) -> None:
    tools = Path(sys.executable).parent
    tools = tools.relative_to(Path.cwd()) if tools.is_relative_to(Path.cwd()) else tools
    command = shlex.quote(str(tools / "megatron-lite"))
    run = shlex.quote(str(folder))
    print(
        f"\nSee the curves:\n  {shlex.quote(str(tools / 'tensorboard'))} --logdir {run}/tensorboard\n"
        "Resume this run under another layout:\n"
        f"  {command} demo --folder {run} --train-iters {iteration + 50} --pipeline-model-parallel-size 2\n"
        "Plan a 70B job for 256 GPUs, right here:\n"
        f"  {command} plan --preset llama3-70b --bf16 --global-batch-size 512 --gpus 256 --hardware h100-sxm"
    )


def _new_folder(chosen: Path | None) -> Path:
    if chosen:
        local_path(chosen, "--folder")
    try:
        (chosen or Path("runs")).mkdir(parents=True, exist_ok=True)
        return chosen or Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)
    except OSError as error:
        raise ConfigError(f"Cannot make {error.filename}: {error.strerror}. Choose another --folder.") from None


def _documents() -> Iterator[bytes]:
    from pydoc_data.topics import topics

    yield from (text.encode() for _, text in sorted(topics.items()))
    yield from (path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def _write_corpus(prefix: Path) -> int:
    from megatron_lite.data import ByteTokenizer, IndexedDataset, IndexedDatasetWriter

    tokenizer = ByteTokenizer()
    with IndexedDatasetWriter(prefix, tokenizer.vocab_size) as writer:
        for document in _documents():
            writer.add_document([*tokenizer.encode(document.decode(errors="replace")), tokenizer.eod])
    return IndexedDataset(prefix).num_tokens
