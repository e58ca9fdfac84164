"""Generated samples, for runs without files."""

from __future__ import annotations

import numpy as np

from megatron_lite.data.sample import Sample, SampleFormat, sample_index
from megatron_lite.errors import ConfigError
from megatron_lite.rng import derive_key

_MEAN_RUN_LENGTH = 8
_DOCUMENTS_PER_SAMPLE = 4
_SHORTEST_MEAN_DOCUMENT = 8


class MockDataset:
    """Short runs of consecutive ids that mostly start low, with an eod token now and then.

    A model learns the skew within a few steps at any vocabulary size, and then learns to count.
    """

    samples_per_epoch: int | None = None

    def __init__(self, form: SampleFormat, key: int) -> None:
        if form.vocab_size < 2:
            raise ConfigError(f"--mock-data needs at least 2 ids, not {form.vocab_size}. Raise --vocab-size.")
        self.form = form
        self.key = key

    def __getitem__(self, index: int) -> Sample:
        length = self.form.seq_length + 1
        eod = self.form.eod
        ordinary_ids = self.form.vocab_size - (eod is not None)
        # numpy fixes the raw stream of a bit generator across releases, but not its distributions.
        bits = np.random.PCG64(derive_key(self.key, sample_index(index))).random_raw((4, length))
        for_start, for_scale, for_run, for_eod = (bits >> np.uint64(1)).astype(np.int64)

        # A uniform id shifted by a uniform number of bits is roughly Zipf-distributed.
        starts = (for_start % ordinary_ids) >> (for_scale % ordinary_ids.bit_length())
        positions = np.arange(length)
        run_begins = np.maximum.accumulate(positions * (for_run % _MEAN_RUN_LENGTH == 0))
        window = (starts[run_begins] + positions - run_begins) % ordinary_ids
        if eod is not None:
            window += window >= eod
            window[for_eod % max(length // _DOCUMENTS_PER_SAMPLE, _SHORTEST_MEAN_DOCUMENT) == 0] = eod
        return self.form.sample(window)
