"""The replay of a trace, and the prices that it uses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cuda.activities import HostWait, Launch, Record, Transfer, Wait, Work
from benchmarks.cuda.cost_model import CostModel
from benchmarks.cuda.replay import Replay, steady_step


class ByteASecond(CostModel):
    """Keeps times whole, and so exact."""

    def launch_seconds(self, launch):
        return launch.work.nbytes

    def transfer_seconds(self, transfer):
        return transfer.sent


def kernel(stream, seconds):
    return Launch(stream, "kernel", Work("memory", seconds))


def transfer(stream, seconds, ports=0):
    return Transfer(stream, seconds, seconds, ports)


def play(activities, host_seconds=0):
    return Replay(ByteASecond(), host_seconds).play(activities)


def test_a_transfer_that_is_waited_for_at_once_is_exposed():
    times = play([kernel(0, 2), Record(0, 1), Wait(1, 1), transfer(1, 4), Record(1, 2), Wait(0, 2), kernel(0, 3)])
    assert times == (9, 5, 4)
    assert times.exposed_share == 1


def test_compute_before_the_wait_hides_its_length_of_the_transfer():
    times = play([kernel(0, 2), Record(0, 1), Wait(1, 1), transfer(1, 4), Record(1, 2), kernel(0, 3), Wait(0, 2)])
    assert times.total == 6
    assert times.exposed_share == 0.25


def test_a_wait_is_for_the_record_before_it_and_not_for_later_work():
    assert play([transfer(1, 2), Record(1, 7), transfer(1, 5), Wait(0, 7), Record(1, 7), kernel(0, 6)]).total == 8


def test_a_kernel_that_waits_on_one_stream_does_not_hold_up_another():
    blocked = [transfer(1, 4), Record(1, 1), Wait(2, 1), kernel(2, 1)]
    assert play([*blocked, kernel(0, 4)]).total == 5
    assert play([*blocked, kernel(0, 6)]).total == 7


def test_transfers_share_a_link_but_not_with_the_network():
    assert play([transfer(1, 3), transfer(2, 4)]).total == 7
    assert play([transfer(1, 3), transfer(2, 4, ports=1)]).total == 4


@pytest.mark.parametrize(
    ("wait", "total"), [(HostWait(), 15), (HostWait(stream=1), 15), (HostWait(event=1), 12), (HostWait(stream=2), 10)]
)
def test_the_host_issues_nothing_while_it_waits(wait, total):
    assert play([transfer(1, 2), Record(1, 1), transfer(1, 3), wait, kernel(0, 10)]).total == total


def test_a_host_wait_exposes_the_host_time_after_it():
    assert play([kernel(0, 5), kernel(0, 5)], host_seconds=1).total == 11
    assert play([kernel(0, 5), HostWait(), kernel(0, 5)], host_seconds=1).total == 12


def test_a_slow_host_sets_the_pace():
    step = [kernel(0, 1)] * 4
    assert steady_step(step, step, ByteASecond(), host_seconds=12).total == 12


def test_a_transfer_at_the_end_of_a_step_may_hide_behind_the_next():
    step = [kernel(0, 5), Wait(0, 2), kernel(0, 1), Record(0, 1), Wait(1, 1), transfer(1, 4), Record(1, 2)]
    assert play(step).total == 10
    assert steady_step(step, step, ByteASecond()) == (6, 6, 4)


STREAM = st.integers(0, 3)
EVENT = st.integers(0, 2)
SECONDS = st.integers(1, 9)
TRACES = st.lists(
    st.one_of(
        st.builds(kernel, STREAM, SECONDS),
        st.builds(transfer, STREAM, SECONDS, st.integers(0, 1)),
        st.builds(Record, STREAM, EVENT),
        st.builds(Wait, STREAM, EVENT),
        st.builds(HostWait, stream=STREAM, event=st.none()),
    ),
    max_size=40,
)


def total_by_ticks(activities, host_seconds):
    """The same rules, by giving each piece of work the first free seconds of its resource, one at a time."""
    host, streams, events, busy = 0, [0] * 4, [0] * 3, set()
    for activity in activities:
        if isinstance(activity, Record):
            events[activity.event] = streams[activity.stream]
        elif isinstance(activity, Wait):
            streams[activity.stream] = max(streams[activity.stream], events[activity.event])
        elif isinstance(activity, HostWait):
            host = max(host, streams[activity.stream])
        else:
            host += host_seconds
            now = max(host, streams[activity.stream])
            resource = getattr(activity, "ports", "compute")
            for _ in range(activity.work.nbytes if resource == "compute" else activity.sent):
                while (resource, now) in busy:
                    now += 1
                busy.add((resource, now))
            streams[activity.stream] = now + 1
    return max(host, *streams)


@given(TRACES, st.integers(0, 3))
def test_any_trace_takes_as_long_as_when_played_tick_by_tick(activities, host_seconds):
    assert play(activities, host_seconds).total == total_by_ticks(activities, host_seconds)


@given(TRACES)
def test_any_trace_takes_between_its_compute_and_all_its_work(activities):
    times = play(activities)
    assert times.compute <= times.total <= times.compute + times.traffic


def test_a_launch_is_priced_by_its_bytes_its_flops_and_its_kind():
    def microseconds(work):
        return CostModel().launch_seconds(Launch(0, "kernel", work)) * 1e6

    assert microseconds(None) == pytest.approx(2)
    assert microseconds(Work("memory", 2.7e9)) == pytest.approx(1002)
    assert microseconds(Work("gemm", 2.7e9, 0.7 * 989e9)) == pytest.approx(2002)
    assert microseconds(Work("fp32_gemm", 0, 0.7 * 67e9)) == pytest.approx(1002)
    assert microseconds(Work("cudnn_attention", 0, 0.48 * 989e9)) == pytest.approx(1002)
    assert microseconds(Work("flash_attention", 0, 0.48 * 989e9)) == pytest.approx(1502)


@pytest.mark.parametrize(("ports", "microseconds"), [(0, 1010), (1, 8020), (4, 2020), (16, 1020)])
def test_a_transfer_is_priced_by_its_slowest_link(ports, microseconds):
    assert CostModel().transfer_seconds(Transfer(0, 1, 360e6, ports)) * 1e6 == pytest.approx(microseconds)
