"""The training samples of a run on indexed files: `order` says where each lies, and this reads it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from megatron_lite.data.build import OpenFiles
from megatron_lite.data.order import DataOrder
from megatron_lite.data.sample import Sample, SampleFormat
from megatron_lite.data.vocabulary import read_checked


@dataclass(frozen=True)
class PhasedDataset:
    """A sample has the length of its own phase, whatever that of `form` is.

    Where it joins pieces, each keeps its true labels, and starts a document.
    """

    order: DataOrder
    files: OpenFiles
    form: SampleFormat
    samples_per_epoch: int | None

    def __getitem__(self, index: int, /) -> Sample:
        number, _, pieces = self.order.locate(index)
        source = self.files.open(self.order.members[number].prefix)
        parts = []
        for piece in pieces:
            window = read_checked(source, range(piece.start, piece.stop + 1), self.form.vocab_size)
            parts.append(replace(self.form, seq_length=len(piece)).sample(window))
        if len(parts) == 1:
            return parts[0]
        if self.form.reset_attention_mask:
            for before, part in pairwise(parts):
                part["document_ids"] += before["document_ids"][-1] + 1
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
