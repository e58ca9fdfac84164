"""The order of data through random changes of blend and length, in numbers alone."""

from collections import defaultdict
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data.blended import Shares, whole_weights
from megatron_lite.data.order import DataOrder, Member, Mix, Position

SIZES = (97, 230, 41, 64)
MEMBERS = [Member(str(n), str(n), "", range(10, 10 + size), range(0)) for n, size in enumerate(SIZES)]
weights = st.dictionaries(st.integers(0, 3), st.integers(1, 9), min_size=1)
plans = st.lists(st.tuples(weights, st.sampled_from([3, 4, 8, 12, 16]), st.integers(1, 25)), min_size=1, max_size=6)


def order_of(plan):
    order, samples = DataOrder(MEMBERS), 0
    for blend, length, count in plan:
        order.append(Mix(first_sample=samples, seq_length=length, seed=5, weights=blend))
        samples += count
    return order, samples


@settings(derandomize=True, max_examples=150, deadline=None)
@given(plans)
def test_no_token_comes_twice_in_an_epoch_and_less_than_two_samples_are_missed(plan):
    order, samples = order_of(plan)
    read = defaultdict(list)
    for index in range(samples):
        number, epoch, pieces = order.locate(index)
        assert sum(map(len, pieces)) == order.mix_of(index).seq_length
        assert (number, epoch + 1) not in read
        read[number, epoch] += [token for piece in pieces for token in piece]
    longest = max(length for _, length, _ in plan)
    for (number, epoch), tokens in read.items():
        assert len(set(tokens)) == len(tokens)
        assert set(tokens) <= set(MEMBERS[number].tokens[:-1])
        if (number, epoch + 1) in read:  # The file's tail, as in any epoch, and what was left of the last sample.
            assert SIZES[number] - 1 - len(tokens) <= 2 * (longest - 1)
    for number, (tokens, epochs) in order.consumed(samples).items():
        assert tokens == sum(len(found) for (n, _), found in read.items() if n == number)
        latest = max((epoch for n, epoch in read if n == number), default=0)
        assert latest <= epochs <= latest + 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(plans)
def test_at_one_length_each_dataset_gives_the_samples_that_it_would_alone(plan):
    order, samples = order_of([(blend, 4, count) for blend, _, count in plan])
    draws = [order.locate(index) for index in range(samples)]
    for number in range(len(SIZES)):
        own = [draw for draw in draws if draw.number == number]
        alone, _ = order_of([({number: 1}, 4, 1)])
        assert own == [alone.locate(index) for index in range(len(own))]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(0, 80))
def test_counts_are_those_of_the_samples_one_by_one(sizes, samples):
    shares = Shares(sizes)
    found = [shares.locate(index)[0] for index in range(samples)]
    assert shares.counts(samples) == [found.count(number) for number in range(len(sizes))]


def test_a_restart_gives_up_the_epoch_for_whole_windows():
    order, samples = order_of([({1: 1}, 4, 5)])
    order.append(Mix(first_sample=samples, seq_length=16, seed=5, weights={1: 1}, restarts=frozenset({1})))
    assert {(draw.epoch, len(draw.pieces)) for draw in map(order.locate, range(5, 15))} == {(1, 1)}
    assert not Position(0, 4, 20).gives_whole_samples(16)
    assert Position(0, 16, 32).gives_whole_samples(4)


def test_weights_in_one_proportion_are_one_blend():
    assert whole_weights([Fraction(3, 10), Fraction(7, 10), 0]) == whole_weights([6, 14, 0]) == [3, 7, 0]
