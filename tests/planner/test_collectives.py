from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.planner import load_hardware, predict
from tests import jobs
from tests.jobs import ZERO, layout

H100 = load_hardware("h100-sxm")
LLAMA_8B = "--preset llama3-8b --bf16"


def microseconds(op, nbytes, ranks, stride=1, **changes):
    return 1e6 * replace(H100, **changes).transfer_seconds(op, nbytes, ranks, stride)


def test_a_small_gather_pays_for_each_hop_of_its_ring():
    assert microseconds("all_gather", 0, 8) == pytest.approx(10 + 7 * 0.6)
    assert microseconds("all_gather", 0, 512) == pytest.approx(20 + 448 * 1.0 + 63 * 2.7)
    assert microseconds("all_gather", 0, 512, network_hop_us=75) == pytest.approx(20 + 448 * 1.0 + 63 * 77.7)


def test_a_small_all_reduce_takes_the_tree_so_twice_the_nodes_add_one_level():
    assert microseconds("all_reduce", 0, 1024) - microseconds("all_reduce", 0, 512) == pytest.approx(2 * 5.0)


@pytest.mark.parametrize(("ranks", "stride", "gb_per_s"), [(8, 1, 360), (64, 1, 360), (64, 4, 90), (64, 8, 45)])
def test_a_huge_collective_runs_at_the_speed_of_the_links(ranks, stride, gb_per_s):
    once = 1e6 * (ranks - 1) / ranks * 1000 / gb_per_s
    assert microseconds("reduce_scatter", 1e12, ranks, stride) == pytest.approx(once, rel=1e-3)
    assert microseconds("all_reduce", 1e12, ranks, stride) == pytest.approx(2 * once, rel=1e-3)


@given(
    st.sampled_from(["all_gather", "all_reduce", "all_to_all"]),
    st.integers(0, 36),
    st.integers(3, 12),
    st.sampled_from([1, 2, 8]),
)
def test_more_bytes_or_more_nodes_are_never_faster(op, log_bytes, log_ranks, stride):
    time = microseconds(op, 2**log_bytes, 2**log_ranks, stride)
    assert microseconds(op, 2 ** (log_bytes + 1), 2**log_ranks, stride) > time
    assert microseconds(op, 2**log_bytes, 2 ** (log_ranks + 1), stride) > time


def test_nothing_hides_the_embeddings_traffic():
    job = jobs.job(LLAMA_8B, ZERO, "--global-batch-size 8", dtype=None)
    elements = 128256 * 4096
    wanted = microseconds("reduce_scatter", 4 * elements, 8) + microseconds("all_gather", 2 * elements, 8)
    exposed = predict(job, 8, replace(H100, overlap=1)).seconds_by_cause["DP"]
    assert 1e6 * exposed == pytest.approx(wanted, rel=0.01)


def test_cutting_a_small_collective_into_pieces_loses_across_nodes():
    def tp_seconds(flags):
        job = jobs.job(LLAMA_8B, layout(tp=32, sp=True), "--seq-length 1024", flags, dtype=None)
        return predict(job, 32, H100).seconds_by_cause["TP"]

    assert tp_seconds("--tp-comm-overlap") > 1.5 * tp_seconds("")
