from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.errors import ConfigError
from megatron_lite.schedule import SCHEDULES, Compute, Costs, Pass, generate, simulate

ranks = st.integers(1, 16)
times = st.integers(1, 9)


@given(st.sampled_from(list(SCHEDULES)), ranks, st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_each_stage_runs_each_pass_once_in_microbatch_order(name, pp, microbatches, chunks, forward_only):
    kind = SCHEDULES[name]
    chunks = 1 if pp == 1 else chunks if kind.any_chunks else kind.chunks
    for rank, actions in enumerate(generate(name, pp, microbatches, chunks, forward_only)):
        assert {action.stage for action in actions} == set(kind.placement.stages_of(rank, pp, chunks))
        for stage in kind.placement.stages_of(rank, pp, chunks):
            forwards, *halves = (
                [action.microbatch for action in actions if action.stage == stage and action.kind in kinds]
                for kinds in (
                    [Pass.FORWARD],
                    [Pass.BACKWARD, Pass.BACKWARD_INPUT],
                    [Pass.BACKWARD, Pass.BACKWARD_WEIGHT],
                )
            )
            assert forwards == list(range(microbatches))
            assert halves == [[] if forward_only else forwards] * 2


@given(st.sampled_from(["1f1b", "gpipe"]), ranks, st.integers(1, 40), times, times, times)
def test_1f1b_and_gpipe_idle_for_all_but_one_stage_of_a_microbatch(name, pp, microbatches, f, b, w):
    assert set(simulate(generate(name, pp, microbatches), Costs(f, b, w)).idle) == {(pp - 1) * (f + b + w)}


@given(st.integers(2, 16), st.integers(0, 35), st.integers(1, 4), times, times, times)
def test_interleaving_divides_the_bubble_by_the_chunks(pp, extra, chunks, f, b, w):
    timeline = simulate(generate("interleaved", pp, pp + extra, chunks), Costs(f / chunks, b / chunks, w / chunks))
    assert timeline.idle == pytest.approx([(pp - 1) * (f + b + w) / chunks] * pp)


@given(ranks, st.integers(0, 35), times, times, times)
def test_zero_bubble_fills_idle_time_with_weight_passes(pp, extra, f, b, w):
    w = min(f, b, w)  # The formula is for weight passes short enough to fit the gaps.
    assert set(simulate(generate("zero-bubble", pp, pp + extra), Costs(f, b, w)).idle) == {(pp - 1) * (f + b - w)}


@pytest.mark.parametrize("pp", range(1, 17))
def test_zero_bubble_idles_a_third_as_long_as_1f1b_in_the_same_memory(pp):
    for microbatches in (pp, pp + 1, 2 * pp - 1, 4 * pp):
        ours, plain = (simulate(generate(name, pp, microbatches)) for name in ("zero-bubble", "1f1b"))
        assert 3 * max(ours.idle) <= max(plain.idle)
        assert max(ours.peak_activations) == max(plain.peak_activations) == pp


@pytest.mark.parametrize("pp", range(2, 17))
def test_the_v_idles_only_for_the_fill_in_the_memory_of_1f1b(pp):
    for microbatches in (2 * pp - 1, 2 * pp, 3 * pp + 1):
        timeline = simulate(generate("zero-bubble-v", pp, microbatches, 2))
        assert set(timeline.idle) == {pp - 1}
        # A chunk is half of a rank's layers.
        assert max(timeline.peak_activations) / 2 == max(simulate(generate("1f1b", pp, microbatches)).peak_activations)


@pytest.mark.parametrize("pp", [2, 5])
def test_an_evaluation_on_the_v_has_no_more_microbatches_under_way_than_ranks(pp):
    first_rank = simulate(generate("zero-bubble-v", pp, 20, 2, forward_only=True)).spans[0]
    under_way = accumulate(1 if span.action.stage == 0 else -1 for span in first_rank)
    assert max(under_way) == pp


@given(st.integers(2, 16), st.integers(1, 30))
def test_the_v_is_never_slower_than_1f1b_with_few_microbatches_or_without_backward(pp, microbatches):
    for forward_only in (False, True):
        v = simulate(generate("zero-bubble-v", pp, microbatches, 2, forward_only))
        assert v.makespan <= simulate(generate("1f1b", pp, microbatches, 1, forward_only), Costs(2, 2, 2)).makespan


@given(st.sampled_from(list(SCHEDULES)), st.integers(2, 16), st.integers(1, 3))
def test_a_schedule_declares_what_it_holds_and_how_long_it_idles(name, pp, rounds):
    kind, microbatches = SCHEDULES[name], (rounds + 1) * pp
    timeline = simulate(generate(name, pp, microbatches, kind.chunks))
    assert timeline.peak_activations == tuple(kind.live(rank, pp, microbatches, kind.chunks) for rank in range(pp))
    stages = pp * kind.chunks
    waiting = timeline.peak_memory([0] * stages, deferred=[1] * stages)
    assert waiting[1:] == tuple(kind.most_deferred(rank) if kind.defers_weights else 0 for rank in range(1, pp))
    if kind.bubble is not None:
        assert max(timeline.idle) == pytest.approx(3 * (pp - 1) * kind.bubble)


def test_zero_bubble_defers_nothing_on_one_rank():
    passes = [Compute(kind, 0, index) for index in range(3) for kind in (Pass.FORWARD, Pass.BACKWARD)]
    assert generate("zero-bubble", 1, 3) == [passes]


@pytest.mark.parametrize(
    ("job", "peaks"),
    [
        (("gpipe", 4, 12), (12, 12, 12, 12)),
        (("1f1b", 4, 12), (4, 3, 2, 1)),
        (("1f1b", 4, 2), (2, 2, 2, 1)),
        (("zero-bubble", 4, 12), (4, 4, 4, 4)),
        (("interleaved", 4, 12, 2), (11, 9, 7, 5)),
        (("interleaved", 4, 12, 2, True), (1, 1, 1, 1)),
    ],
)
def test_each_schedule_holds_the_activations_it_should(job, peaks):
    assert simulate(generate(*job)).peak_activations == peaks


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        (("zb", 2, 4), "--pipeline-schedule zb .* zero-bubble"),
        (("1f1b", 2, 4, 2), "--pipeline-schedule interleaved"),
        (("zero-bubble", 2, 4, 2, True), "--pipeline-schedule interleaved"),
        (("interleaved", 1, 4, 2), "--pipeline-model-parallel-size"),
        (("zero-bubble-v", 2, 4, 3), "runs 2 model chunks"),
        (("1f1b", 0, 4), "at least one stage"),
        (("1f1b", 2, 0), "at least one micro-batch"),
        (("interleaved", 2, 4, 0), "at least one chunk"),
    ],
)
def test_an_impossible_schedule_is_refused_with_advice(job, advice):
    with pytest.raises(ConfigError, match=advice):
        generate(*job)


@pytest.fixture
def torch_schedules():
    """torch keeps its action lists private, so another release may not offer them."""
    module = pytest.importorskip("torch.distributed.pipelining.schedules")
    if not (
        hasattr(module.Schedule1F1B, "_get_pipeline_order")
        and hasattr(module.ScheduleInterleaved1F1B, "_calculate_single_rank_operations")
    ):
        pytest.skip("this torch does not list its schedules' actions")
    return module


def from_torch(actions):
    kinds = {"FORWARD": Pass.FORWARD, "FULL_BACKWARD": Pass.BACKWARD}
    return [
        Compute(kinds[action.computation_type.name], action.stage_index, action.microbatch_index)
        for action in actions
        if action and action.computation_type.name in kinds
    ]


@pytest.mark.parametrize(("pp", "microbatches"), [(2, 2), (4, 4), (4, 11), (8, 32)])
def test_1f1b_agrees_with_torch(torch_schedules, pp, microbatches):
    theirs = torch_schedules.Schedule1F1B._get_pipeline_order(
        SimpleNamespace(_num_stages=pp, _n_microbatches=microbatches)
    )
    # torch's listing numbers the last rank's forwards from 1, unlike the order that it runs.
    assert generate("1f1b", pp, microbatches)[:-1] == [from_torch(theirs[rank]) for rank in range(pp - 1)]


@pytest.mark.parametrize("chunks", [2, 3])
@pytest.mark.parametrize(("pp", "microbatches"), [(2, 2), (2, 6), (4, 3), (4, 7), (4, 10), (8, 32)])
def test_interleaved_agrees_with_torch(torch_schedules, pp, microbatches, chunks):
    job = SimpleNamespace(
        n_local_stages=chunks,
        pp_group_size=pp,
        _n_microbatches=microbatches,
        microbatches_per_round=microbatches // max(1, microbatches // pp),
    )
    list_actions = torch_schedules.ScheduleInterleaved1F1B._calculate_single_rank_operations
    theirs = [from_torch(list_actions(job, rank)) for rank in range(pp)]
    assert generate("interleaved", pp, microbatches, chunks) == theirs
