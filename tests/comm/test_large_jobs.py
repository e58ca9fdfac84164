"""What a rank does at start-up, and asks of torchrun's store, does not grow with the job."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.comm import FakeProcessGroup, ParallelContext
from megatron_lite.comm.session import agree_on_session
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.training.supervision import watchdog


class CountingStore:
    def __init__(self, store):
        self.store = store
        self.calls = Counter()
        self.keys = set()

    def __getattr__(self, name):
        def call(key, *arguments):
            self.calls[name] += 1
            self.keys.update([key] if isinstance(key, str) else key)
            return getattr(self.store, name)(key, *arguments)

        return call


def test_a_rank_looks_up_as_many_groups_in_a_large_job_as_in_a_small_one():
    def look_ups(dp):
        with patch.object(Layout, "peers", autospec=True, side_effect=Layout.peers) as peers:
            ParallelContext.fake(Layout(tp=8, dp=dp, pp=16, ep=8), rank=500).create_instances(2)
        return peers.call_count

    assert look_ups(128) == look_ups(16) < 100


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 3)] * 4))
def test_axes_share_a_group_only_if_they_cut_all_ranks_alike(sizes):
    layout = Layout(*sizes, ep=sizes[2])
    context = ParallelContext.fake(layout, layout.world_size // 2)
    partitions = {}
    for (_, axes), group in context._groups.items():
        assert partitions.setdefault(id(group), layout.partition(axes)) == layout.partition(axes)
        peers = layout.peers(axes, context.rank)
        assert (group.rank(), group.size()) == (peers.index(context.rank), len(peers))


def test_a_session_reaches_every_rank_though_none_talks_to_all():
    size, shared = 100, dist.HashStore()
    stores = [CountingStore(shared) for _ in range(size)]
    with ThreadPoolExecutor(size) as pool:
        names = set(pool.map(lambda rank: agree_on_session(stores[rank], rank, size, 60), range(size)))
    assert len(names) == 1
    assert max(sum(key.startswith("greeting/") for key in store.keys) for store in stores) <= 33


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(ConfigError, match="Rank 1 and 1 more did not join"):
        agree_on_session(dist.HashStore(), 0, 3, 0)


def large_watchdog(size):
    store = CountingStore(dist.HashStore())
    return store, watchdog._Watchdog(store, FakeProcessGroup(0, size), watchdog.Watch(None), 600)


@pytest.mark.parametrize("size", [8, 1024, 16384])
def test_all_watchdogs_together_keep_to_their_rate(size):
    store, dog = large_watchdog(size)
    clock = [0.0]

    def wait(seconds):
        clock[0] += seconds
        return clock[0] > 1000

    with patch.object(dog._over, "wait", wait), patch.object(watchdog, "time", monotonic=lambda: clock[0]):
        dog._watch()
    assert store.calls["set"] > 0
    assert size * store.calls.total() / clock[0] <= 1120


def test_the_posts_of_all_ranks_are_read_in_two_calls():
    store, dog = large_watchdog(1024)
    for rank in range(1024):
        store.store.set(dog._key(str(rank)), json.dumps({"pid": rank}))
    assert [post["pid"] for post in dog._read_posts()] == list(range(1024))
    assert store.calls.total() == 2
