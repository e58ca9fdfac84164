"""A weighted mix of datasets in which any sample is found without looking at the ones before it.

The datasets are the leaves of a balanced binary tree. Of the first n samples that reach a node, its left
side gets round(n * left weight / total weight). That count rises by 0 or 1 from each n to the next, which
says both where sample n goes and which number it has there. Each level rounds by at most half a sample,
so after any number of samples a dataset is within ceil(log2(datasets)) / 2 of its exact share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from megatron_lite.data.sample import Dataset, Sample, sample_index


def whole_weights(weights: Sequence[Fraction | float]) -> list[int]:
    """The smallest integers in the same proportion. They keep the rounding exact at any sample number."""
    exact = [Fraction(weight) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    scaled = [weight.numerator * (scale // weight.denominator) for weight in exact]
    common = math.gcd(*scaled) or 1
    return [weight // common for weight in scaled]


class Shares:
    """That tree, for positive whole `weights`."""

    def __init__(self, weights: Sequence[int]) -> None:
        self._count = len(weights)
        self._weight_before = [0, *accumulate(weights)]

    def locate(self, index: int) -> tuple[int, int]:
        """Which dataset gives sample `index`, and how many it has given before."""
        first, stop = 0, self._count
        while stop - first > 1:
            middle, left, total = self.node(first, stop)
            taken, remainder = divmod(2 * index * left + total, 2 * total)
            if remainder + 2 * left >= 2 * total:
                stop, index = middle, taken
            else:
                first, index = middle, index - taken
        return first, index

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each dataset gives."""
        return self._counts(samples, 0, self._count)

    def _counts(self, samples: int, first: int, stop: int) -> list[int]:
        if stop - first == 1:
            return [samples]
        middle, left, total = self.node(first, stop)
        taken = (2 * samples * left + total) // (2 * total)
        return self._counts(taken, first, middle) + self._counts(samples - taken, middle, stop)

    def node(self, first: int, stop: int) -> tuple[int, int, int]:
        """For datasets [first, stop): where the right side starts, the left side's weight and the total."""
        middle = (first + stop) // 2
        base = self._weight_before[first]
        return middle, self._weight_before[middle] - base, self._weight_before[stop] - base


class BlendedDataset:
    """Takes samples 0, 1, 2... of each dataset, at rates in proportion to the positive `weights`.

    With weights in proportion to the datasets' sizes, an epoch holds every sample of every dataset once. With
    other weights it is as long, so some datasets repeat within it, and others do not end.

    Attributes:
        samples_per_epoch: As many as the datasets hold. None if one of them has no end.
        samples_before_repeat: Where the first dataset would repeat.
    """

    def __init__(self, datasets: Sequence[Dataset], weights: Sequence[Fraction | float]) -> None:
        if not datasets or len(datasets) != len(weights) or min(weights) <= 0:
            raise ValueError("a blend needs at least one dataset, and one positive weight for each")
        self.datasets = tuple(datasets)
        self._shares = Shares(whole_weights(weights))
        sizes = [dataset.samples_per_epoch for dataset in datasets]
        self.samples_per_epoch = None if None in sizes else sum(filter(None, sizes))
        self.samples_before_repeat = self._samples_before_repeat(0, len(datasets))

    def __getitem__(self, index: int) -> Sample:
        dataset, index = self.locate(index)
        return self.datasets[dataset][index]

    def locate(self, index: int) -> tuple[int, int]:
        """Which dataset gives sample `index`, and the sample's index in that dataset."""
        return self._shares.locate(sample_index(index))

    def _samples_before_repeat(self, first: int, stop: int) -> int | None:
        if stop - first == 1:
            return self.datasets[first].samples_per_epoch
        middle, left, total = self._shares.node(first, stop)
        # The largest n for which a side's rounded share fits in it. A tie rounds towards the left.
        limits = []
        if (size := self._samples_before_repeat(first, middle)) is not None:
            limits.append(((2 * size + 1) * total - 1) // (2 * left))
        if (size := self._samples_before_repeat(middle, stop)) is not None:
            limits.append((2 * size + 1) * total // (2 * (total - left)))
        return min(limits, default=None)
