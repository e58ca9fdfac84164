"""What a dataset is, and how a window of tokens becomes a sample."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

Sample = dict[str, np.ndarray]


class Dataset(Protocol):
    """An endless, stateless series of samples, safe to read from any thread.

    Every array has the shape [seq_length]:

        tokens, labels    int64
        loss_mask         float32; optional. Each label's weight in the mean loss.
        position_ids      int64; optional
        document_ids      int64, non-decreasing; optional. Attention never crosses a change.
    """

    @property
    def samples_per_epoch(self) -> int | None:
        """How many samples, from the first, hold no repeat. None if they never repeat."""

    def __getitem__(self, index: int, /) -> Sample:
        """Sample `index`, for any index from 0 up."""


def sample_index(index: int) -> int:
    """`index` as a Python integer, which cannot overflow as numpy's can."""
    index = operator.index(index)
    if index < 0:
        raise IndexError(f"sample {index} does not exist: a dataset has no end to count back from")
    return index


@dataclass(frozen=True)
class SampleFormat:
    """The length and vocabulary of samples, and which marks of document boundaries they carry."""

    seq_length: int
    vocab_size: int
    eod: int | None = None
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    as_pair: bool = field(default=False, kw_only=True)
    """For made-up data: the two halves of a sample stand for a chosen and a rejected text."""

    def sample(self, window: np.ndarray) -> Sample:
        """The sample of `seq_length + 1` tokens. An eod token belongs to the document that it ends."""
        tokens = window[:-1].astype(np.int64)
        sample: Sample = {"tokens": tokens, "labels": window[1:].astype(np.int64)}
        if self.eod_mask_loss:
            sample["loss_mask"] = (tokens != self.eod).astype(np.float32)
        if self.reset_position_ids or self.reset_attention_mask:
            starts_document = np.concatenate([[False], tokens[:-1] == self.eod])
            if self.reset_position_ids:
                positions = np.arange(len(tokens), dtype=np.int64)
                sample["position_ids"] = positions - np.maximum.accumulate(positions * starts_document)
            if self.reset_attention_mask:
                sample["document_ids"] = np.cumsum(starts_document, dtype=np.int64)
        if self.as_pair:
            places = np.arange(len(tokens), dtype=np.int64)
            half = len(tokens) // 2
            sample["document_ids"] = (places >= half).astype(np.int64)
            sample["position_ids"] = places - half * sample["document_ids"]
            sample["loss_mask"] = (sample["position_ids"] >= half // 2).astype(np.float32)  # After a prompt.
        return sample
