"""Samples cut from a stream of tokens, in a new shuffled order each epoch."""

from __future__ import annotations

from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.sample import Sample, SampleFormat, sample_index
from megatron_lite.data.vocabulary import read_checked
from megatron_lite.errors import DataError
from megatron_lite.rng import derive_key
from megatron_lite.rng.permutation import permute


def count_windows(num_tokens: int, seq_length: int) -> int:
    """Neighbouring windows share one token: the last label of one is the first input of the next."""
    return max(num_tokens - 1, 0) // seq_length


def window_start(tokens: range, seq_length: int, key: int, *, epoch: int, place: int) -> int:
    """The first token of the window that an epoch's shuffle puts at `place`."""
    window = permute(place, count_windows(len(tokens), seq_length), derive_key(key, epoch))
    return tokens.start + window * seq_length


class WindowDataset:
    """Windows of `seq_length + 1` tokens at stride `seq_length` over the range `tokens` of `source`.

    Each epoch visits every window once, in an order that depends only on `key` and the epoch's number.
    """

    def __init__(self, source: IndexedDataset, tokens: range, form: SampleFormat, key: int) -> None:
        self.source = source
        self.tokens = tokens
        self.form = form
        self.key = key
        self.samples_per_epoch = count_windows(len(tokens), form.seq_length)
        if self.samples_per_epoch == 0:
            raise DataError(
                f"{source.bin_path} gives {len(tokens):,} tokens, but one sample needs "
                f"{form.seq_length + 1:,}. Add text, or lower --seq-length."
            )

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(sample_index(index), self.samples_per_epoch)
        start = window_start(self.tokens, self.form.seq_length, self.key, epoch=epoch, place=place)
        tokens = range(start, start + self.form.seq_length + 1)
        return self.form.sample(read_checked(self.source, tokens, self.form.vocab_size))
