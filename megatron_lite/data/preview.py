"""A sample as a person reads it: its documents, each as runs of tokens that have one weight in the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron_lite.data.chat.packing import PackedDataset
from megatron_lite.data.sample import Dataset
from megatron_lite.data.tokenizer import Tokenizer

# A token's text depends on those before it: SentencePiece drops the space of a first word.
_CONTEXT_TOKENS = 8


class Run(NamedTuple):
    ids: list[int]
    text: str
    weight: float


class Document(NamedTuple):
    """`source` is a conversation's file and line. The runs are its first input, then each label."""

    source: str | None
    runs: list[Run]


class Preview(NamedTuple):
    """`targets` and `padding` count positions."""

    documents: list[Document]
    targets: int
    padding: int


def preview_sample(dataset: Dataset, index: int, tokenizer: Tokenizer | None) -> Preview:
    """Without a tokenizer, a run's text is its ids."""
    sample = dataset[index]
    tokens = sample["tokens"]
    labels = sample["labels"]
    mask = sample.get("loss_mask", np.ones(len(tokens), np.float32))
    changes = np.flatnonzero(np.diff(sample.get("document_ids", np.zeros(len(tokens))))) + 1
    bounds = [0, *changes.tolist(), len(tokens)]
    sources: list[str | None] = [None] * (len(bounds) - 1)
    if isinstance(dataset, PackedDataset):
        sources = [str(place) for place in dataset.places(index)]  # A document after these is the padding.
    documents = []
    for source, start, stop in zip(sources, bounds, bounds[1:], strict=False):
        ids = [int(tokens[start]), *labels[start:stop].tolist()]
        documents.append(Document(source, _runs(ids, np.concatenate([[0], mask[start:stop]]), tokenizer)))
    return Preview(documents, int(np.count_nonzero(mask)), len(tokens) - bounds[len(sources)])


def _runs(ids: list[int], weights: np.ndarray, tokenizer: Tokenizer | None) -> list[Run]:
    starts = [0, *(np.flatnonzero(np.diff(weights)) + 1).tolist()]
    runs = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        before = ids[max(start - _CONTEXT_TOKENS, 0) : start]
        text = text_of([*before, *ids[start:stop]], tokenizer)[len(text_of(before, tokenizer)) :]
        runs.append(Run(ids[start:stop], text, float(f"{weights[start]:.7g}")))
    return runs


def text_of(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    if tokenizer.eod is None or tokenizer.decode([tokenizer.eod]):
        return tokenizer.decode(ids)
    # This tokenizer has no text for the end of a document, which a reader most wants to see.
    ends = [position for position, token in enumerate(ids) if token == tokenizer.eod]
    starts = [0, *(end + 1 for end in ends)]
    return "<eod>".join(tokenizer.decode(ids[start:end]) for start, end in zip(starts, [*ends, len(ids)], strict=True))
