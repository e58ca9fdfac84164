import math

import pytest

from benchmarks.optimizers import RATES, best_rate, tokens_to_reach


@pytest.mark.parametrize("best", RATES)
def test_the_sweep_walks_to_the_bottom_of_a_valley(best):
    assert best_rate(lambda rate: abs(math.log(rate / best))) == best


def test_tokens_are_counted_to_the_first_crossing():
    curve = [(0, 5.0), (100, 3.0), (200, 3.5), (300, 2.0)]
    assert [tokens_to_reach(curve, target) for target in (4.0, 3.25, 2.0, 1.0)] == [50, 88, 300, None]
