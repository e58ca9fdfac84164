"""--spike-factor."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.checkpoint import list_checkpoints
from megatron_lite.engine.result import StepResult
from megatron_lite.engine.spike_guard import SpikeGuard
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests import jobs
from tests.processes import read_metrics

GUARD = "--spike-factor 5 --spike-window 3"
MODEL = jobs.job(jobs.GPT).model


def verdicts(norms, *, factor=3.0, window=20):
    guard = SpikeGuard(factor, window, torch.device("cpu"))
    result = StepResult.zeros(MODEL, 1, 1, torch.device("cpu"))
    norms = torch.tensor(norms, dtype=torch.float64)
    return [step for step, norm in enumerate(norms) if guard.judge(norm, result, not_finite=~norm.isfinite())]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 0.5, 1, 2, 7, 1e6, np.inf, np.nan]), min_size=30, max_size=60), st.integers(1, 25))
def test_a_spike_is_a_norm_above_a_multiple_of_the_windows_90th_percentile(norms, window):
    seen, expected = [], []
    for step, norm in enumerate(norms):
        if 0 < norm < np.inf:
            if len(seen) >= window and norm > 3 * sorted(seen[-window:], reverse=True)[window // 10]:
                expected.append(step)
            seen.append(norm)
    assert verdicts(norms, window=window) == expected


def test_one_spike_hides_no_other_and_a_norm_that_has_moved_is_soon_accepted():
    assert verdicts([1] * 20 + [1e9, 1, 1, 4, 1]) == [20, 23]
    assert verdicts([1] * 20 + [100] * 60) == [20, 21, 22]
    assert len(verdicts([1] * 20 + [100, 1, 1, 1] * 30)) == 3


def test_a_shorter_window_takes_over_the_newest_norms():
    guard = SpikeGuard(3.0, 2, torch.device("cpu"))
    assert guard.restore([9.0, 1.0, 2.0]) == 0
    assert guard.to_json() == [1.0, 2.0]


def loss_with_a_gain(logits, batch):
    return logits.logsumexp(-1) * batch["gain"]


def steps(engine, gains):
    results = []
    for gain in gains:
        batch = jobs.batch(seed=engine.iteration) | {"gain": np.full((4, 16), gain, dtype=np.float64)}
        result = engine.compute_gradients(batch)
        assert result.spike_limit is None  # Reading it early must not hide the verdict.
        engine.apply_gradients(result)
        results.append(result)
    return results


def test_a_spike_changes_nothing_and_is_found_alike_after_a_resume_in_another_layout(tmp_path):
    model = f"{jobs.MOE} --num-layers 2 --moe-router-enable-expert-bias --moe-router-score-function sigmoid {GUARD}"
    alone = Engine(jobs.job(model), loss=loss_with_a_gain)
    steps(alone, [1, 1, 1])
    alone.save(tmp_path)
    before = alone.weights()
    (spike,) = steps(alone, [100])
    torch.testing.assert_close(alone.weights(), before, rtol=0, atol=0)
    assert spike.skipped and spike.grad_norm > spike.spike_limit and alone.optimizer.steps == 3
    assert not steps(alone, [1])[0].skipped

    def rank(_):
        config = jobs.job(model, jobs.layout(pp=2, ep=2), jobs.ZERO_3, f"--load {tmp_path}")
        engine = Engine(config, loss=loss_with_a_gain)
        return [result.spike_limit for result in steps(engine, [100, 1])], engine.weights()

    for limits, weights in run_ranks(rank, 4):
        assert limits == [pytest.approx(spike.spike_limit, rel=1e-9), None]
        torch.testing.assert_close(weights, alone.weights(), rtol=1e-9, atol=1e-9)


def test_a_spike_is_no_overflow_to_the_loss_scale():
    flags = f"--num-layers 1 {GUARD} --fp16 --initial-loss-scale 4 --hysteresis 1"
    results = steps(Engine(jobs.job(jobs.GPT, flags, dtype=None), loss=loss_with_a_gain), [1, 1, 1, 100, 1])
    assert results[3].spike_limit and results[4].loss_scale == 4


def test_a_run_reports_a_spike_and_neither_stops_nor_puts_off_its_save(tmp_path, capsys):
    gains = iter([1, 1, 1, 100, 1])
    flags = f"""{jobs.GPT} {GUARD} --num-layers 1 --micro-batch-size 4 --mock-data --train-iters 5 --peak-tflops 1
        --max-skipped-steps 1 --save-interval 4 --save {tmp_path}/run --metrics-file {tmp_path}/metrics"""
    train(flags, loss=lambda logits, _: logits.logsumexp(-1) * next(gains))
    assert "skipped iteration 4 as a spike" in capsys.readouterr().err
    (record,) = read_metrics(tmp_path / "metrics")
    assert record["spike_iterations"] == record["skipped_iterations"] == 1
    assert list(list_checkpoints(tmp_path / "run")) == [4, 5]
