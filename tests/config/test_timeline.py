import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import BatchSchedule, parse_job, validate_job
from megatron_lite.config.counts import parse_batch_steps, parse_count
from megatron_lite.config.timeline import plan_steps
from megatron_lite.errors import ConfigError

MODEL = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --vocab-size 9 --seq-length 8"


def job_of(flags, schedule=None):
    return parse_job([*f"{MODEL} {flags}".split(), *(["--step-batch-size-schedule", schedule] if schedule else [])]).job


def sizes_of(job, steps):
    timeline, _ = plan_steps(job, 1)
    return [len(timeline.samples_after(iteration)) for iteration in range(steps)]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(st.integers(1, 900), st.integers(1, 6), max_size=4), st.integers(1, 120))
def test_a_schedule_gives_the_batches_and_the_length_of_megatron_lm(later, total):
    steps = {0: 2, **later}
    job = job_of(f"--train-samples {total}", " ".join(f"{tokens}:{size}" for tokens, size in steps.items()))
    expected = []
    while sum(expected) < total:
        expected.append(steps[max(tokens for tokens in steps if sum(expected) >= tokens // 8)])
    assert sizes_of(job, len(expected)) == expected
    assert BatchSchedule(job.training, 1).last_iteration() == len(expected)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 5), st.integers(0, 60))
def test_a_ramp_rises_evenly_over_its_samples(start, step, rises, samples):
    job = job_of(f"--global-batch-size {start + step * rises} --rampup-batch-size {start} {step} {samples}")
    expected = []
    for _ in range(40):
        done = sum(expected)
        expected.append(start + step * (rises if done >= samples else done * rises // samples))
    assert sizes_of(job, 40) == expected
    assert BatchSchedule(job.training, 1).steps_within(sum(expected) - 1, 0) == 39


def test_counts_are_exact():
    assert [parse_count(text) for text in ("7", "1e3", "0.1k", "1_000M", "4.1T")] == [7, 1000, 100, 10**9, 41 * 10**11]
    assert parse_batch_steps("250B:1.5K, 0:768") == ((0, 768), (250 * 10**9, 1500))


@pytest.mark.parametrize(
    ("schedule", "flags", "message"),
    [
        ("8:2", "", "must give the first batch"),
        ("0:2 8", "", "expected TOKENS:BATCH"),
        ("0:2 1G:4", "", "'1G' is not a whole number"),
        ("0:2 0:4", "", "start at the same token"),
        ("0:0", "", "at least one sample"),
        ("0:2 64:4", "--global-batch-size 8", "so --global-batch-size 8 cannot"),
        ("0:2 64:4", "--rampup-batch-size 2 2 8", "both grow the batch"),
        ("0:2 64:3 128:4", "--micro-batch-size 2", "batch of 3 is not a multiple"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(job_of(flags, schedule), 1)


def test_batches_that_a_resumed_run_has_left_behind_need_not_suit_its_ranks():
    job = job_of("", "0:1 64:4")
    job.training.resumed_samples = 8
    assert validate_job(job, 4).dp == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("phases: {after-iteration: 2}", "line 1: phases is a list"),
        ("phases:\n- seq-length: 4", "line 2: a phase needs one start"),
        ("phases:\n- {after-iteration: 2, after-tokens: 9, seq-length: 4}", "needs one start"),
        ("phases:\n- {after-tokens: soon, seq-length: 4}", "'soon' is not a whole number"),
        ("phases:\n- {after-iteration: 2, seq-length: long}", "line 2: seq-length cannot be 'long'"),
        ("phases:\n- {after-iteration: 2, seq-length: }", "gives seq-length no value"),
    ],
)
def test_a_malformed_plan_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        job_of(f"--config {tmp_path}/job.yaml")
