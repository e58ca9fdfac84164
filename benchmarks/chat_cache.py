"""Time and peak memory of a start on many conversations, with a cold cache and with a warm one.

    python -m benchmarks.chat_cache --chats 100000 1000000

Each start is a new process. It opens the data as a run does, and reads 100 samples. Imports are left out.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from megatron_lite.process import peak_resident_bytes

_WORDS = "the tide is high at noon and low by dusk so boats leave early when wind allows".split()  # noqa: SIM905


def write_chats(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            texts = [" ".join(draw.choices(_WORDS, k=draw.randint(5, most))) for most in (40, 120)]
            turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
            file.write(json.dumps({"messages": turns}) + "\n")


def start(path: Path, cache: Path, tokenizer_model: str) -> tuple[float, float]:
    """Seconds, and the MiB that the peak rose by."""
    from megatron_lite.config import DataConfig
    from megatron_lite.data import build_datasets, build_tokenizer, with_chat_template

    config = DataConfig(sft_data_path=(str(path),), split="98,2", data_cache_path=str(cache))
    tokenizer, _ = with_chat_template(build_tokenizer(DataConfig(tokenizer_model=tokenizer_model), 0), "chatml")
    before = peak_resident_bytes()
    began = time.perf_counter()
    splits = build_datasets(
        config, seq_length=4096, vocab_size=tokenizer.vocab_size, eod=tokenizer.eod, seed=1, tokenizer=tokenizer
    )
    for index in range(100):
        splits.train[index]
    return time.perf_counter() - began, (peak_resident_bytes() - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer-model", default="bytes")
    parser.add_argument("--folder", type=Path, help="Keeps the files and the cache, so that a second run is all warm.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        for count in arguments.chats:
            path = folder / f"chats_{count}.jsonl"
            if not path.exists():
                write_chats(path, count)
            for name in ("first", "second", "third"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, mebibytes = pool.submit(start, path, folder / "cache", arguments.tokenizer_model).result()
                size = path.stat().st_size / 1e6
                print(f"{count:>9,} chats ({size:,.0f} MB), {name} start: {seconds:.2f} s, +{mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
