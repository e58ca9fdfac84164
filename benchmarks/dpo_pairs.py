"""Pairs made by program, and the steps that a DPO job takes through them."""

from __future__ import annotations

import json
import random
from pathlib import Path

from megatron_lite.config import JobConfig
from megatron_lite.data import Tokenizer, build_datasets
from megatron_lite.data.chat.packing import PackedDataset

_THINGS = ("cat", "dog", "boat", "tree", "door", "lamp", "bird", "road", "book", "cup", "hat", "key", "bell", "fish")
_COLOURS = ("red", "blue", "green", "black", "white", "brown", "yellow", "grey")


def make_pairs(count: int, *, prompt_words: range, reply_words: range, seed: int = 0) -> list[dict[str, str]]:
    """The chosen reply lists colours, and the rejected one things. Each word is a token of SmolLM2's.

    They are strings, which TRL and we tokenize alike. In a chat TRL also scores the template's last line end.
    """
    generator = random.Random(seed)

    def words(choices: tuple[str, ...], lengths: range) -> str:
        return "".join(f" {word}" for word in generator.choices(choices, k=generator.choice(lengths)))

    return [
        {
            "prompt": f"Continue{words(_THINGS + _COLOURS, prompt_words)}:",
            "chosen": words(_COLOURS, reply_words),
            "rejected": words(_THINGS, reply_words),
        }
        for _ in range(count)
    ]


def write_pairs(path: Path, pairs: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def training_samples(job: JobConfig, tokenizer: Tokenizer) -> PackedDataset:
    """As `train` builds them."""
    splits = build_datasets(
        job.data,
        seq_length=job.training.seq_length,
        vocab_size=job.model.vocab_size,
        eod=tokenizer.eod,
        seed=job.training.seed,
        tokenizer=tokenizer,
    )
    return splits.train


def pairs_by_step(samples: PackedDataset, *, steps: int, batch_size: int) -> list[list[int]]:
    """For each step, its pairs' numbers in the file, from 0."""
    found = []
    for step in range(steps):
        numbers = range(step * batch_size, (step + 1) * batch_size)
        found.append([place.number - 1 for number in numbers for place in samples.places(number)[::2]])
    return found
