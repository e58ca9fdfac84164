import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data import BlendedDataset


@dataclass
class Sized:
    samples_per_epoch: int | None = None


def counts_after(blend, samples):
    """Yields how much of each dataset is used after each sample, and checks that none is skipped."""
    counts = [0] * len(blend.datasets)
    for index in range(samples):
        dataset, inner = blend.locate(index)
        assert inner == counts[dataset]
        counts[dataset] += 1
        yield list(counts)


@given(st.lists(st.integers(1, 1000) | st.floats(1e-9, 1e9), min_size=1, max_size=12))
def test_every_prefix_takes_consecutive_samples_in_proportion(weights):
    blend = BlendedDataset([Sized()] * len(weights), weights)
    counts = np.array(list(counts_after(blend, 200)))
    exact = np.outer(np.arange(1, 201), weights) / sum(weights)
    assert np.abs(counts - exact).max() <= math.ceil(math.log2(len(weights))) / 2 + 1e-9


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9))
def test_blending_by_size_visits_everything_once_per_epoch(sizes):
    blend = BlendedDataset([Sized(size) for size in sizes], sizes)
    assert blend.samples_per_epoch == sum(sizes)
    history = list(counts_after(blend, 2 * sum(sizes)))
    assert history[sum(sizes) - 1] == sizes
    assert history[-1] == [2 * size for size in sizes]


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=7))
def test_a_weighted_epoch_is_as_long_as_the_datasets_and_may_repeat_some(members):
    sizes, weights = zip(*members, strict=True)
    blend = BlendedDataset([Sized(size) for size in sizes], weights)
    assert blend.samples_per_epoch == sum(sizes)
    *_, last, one_more = counts_after(blend, blend.samples_before_repeat + 1)
    assert np.all(np.array(last) <= sizes)
    assert np.any(np.array(one_more) > sizes)


def test_endless_datasets_never_end_an_epoch():
    assert BlendedDataset([Sized(), Sized()], [1, 1]).samples_per_epoch is None
    assert BlendedDataset([Sized(5), Sized()], [1, 1]).samples_per_epoch is None


def test_a_sample_far_into_a_run_is_found_exactly():
    blend = BlendedDataset([Sized()] * 3000, [Fraction(1, 3000)] * 3000)
    found = sorted(blend.locate(np.int64(3000 * 10**15 + step)) for step in range(3000))
    assert found == [(dataset, 10**15) for dataset in range(3000)]


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1]])
def test_each_dataset_needs_a_positive_weight(weights):
    with pytest.raises(ValueError, match="positive weight"):
        BlendedDataset([Sized(), Sized()], weights)
