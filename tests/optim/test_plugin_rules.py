import math
import runpy

import pytest
import torch

from megatron_lite.cli.main import main
from megatron_lite.config.update_rules import PLUGIN_RULES
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.plugin import UpdateRule, register_update_rule
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import LLAMA, ZERO, ZERO_3, layout

MODEL = f"{LLAMA} --num-layers 2"


@pytest.fixture(autouse=True)
def rules_are_forgotten():
    yield
    PLUGIN_RULES.clear()


class Factored(UpdateRule):
    """Divides by the running size of each row. Its state has other shapes than the weight."""

    whole_matrices = True

    def state_shapes(self, shape):
        return {"rows": (shape[0], 1), "total": ()}

    def direction(self, gradient, state, step):
        state["rows"].add_(gradient.square().mean(2, keepdim=True))
        state["total"].add_(gradient.square().mean((1, 2)))
        return gradient / ((state["rows"] + state["total"].view(-1, 1, 1)) / step).sqrt()


def load_lion():
    runpy.run_path(jobs.EXAMPLE_PLUGIN.with_name("lion.py"))


def test_the_example_rule_is_lion_and_passes_over_a_skipped_step():
    load_lion()
    engine = Engine(jobs.job(MODEL, "--optimizer lion --adam-beta2 0.99 --clip-grad 0 --weight-decay 0.1"))
    weights = engine.weights()
    averages = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for seed in range(3):
        result = engine.compute_gradients(jobs.batch(seed=seed))
        if seed == 1:
            result.on_device("gradient_squares").fill_(math.inf)
        for name, gradient in engine.gradients().items() if seed != 1 else ():
            weight = weights[name]
            weight -= 0.01 * ((0.9 * averages[name] + 0.1 * gradient).sign() + 0.1 * (weight.dim() > 1) * weight)
            averages[name] = 0.99 * averages[name] + 0.01 * gradient
        engine.apply_gradients(result)
    torch.testing.assert_close(engine.weights(), weights, rtol=0, atol=1e-14)


def test_a_rule_on_whole_matrices_runs_and_resumes_in_any_layout(tmp_path):
    register_update_rule("factored")(Factored)
    flags = f"{MODEL} --optimizer factored"
    assert_matches_single_process(f"{flags} {layout(tp=2)} {ZERO_3}", 4, steps=2)

    def go_on(engine):
        engine.train_step(jobs.batch(seed=1))
        return engine.weights()

    engine = Engine(jobs.job(flags))
    engine.train_step(jobs.batch())
    engine.save(tmp_path)
    resumed = jobs.on_engines(jobs.job(flags, ZERO, f"--load {tmp_path}"), go_on, 2)[0]
    torch.testing.assert_close(resumed, go_on(engine), rtol=0, atol=1e-10)


def test_only_the_state_needs_the_plugin(tmp_path):
    load_lion()
    engine = Engine(jobs.job(MODEL, "--optimizer lion"))
    engine.train_step(jobs.batch())
    run = engine.save(tmp_path / "run").parent
    PLUGIN_RULES.clear()
    with pytest.raises(CheckpointError, match=r"state of lion.*--plugin"):
        Engine(jobs.job(MODEL, f"--load {run}"))
    assert not main(["reshard", str(run), str(tmp_path / "cut"), "--tensor-model-parallel-size", "2"])
    fresh = Engine(jobs.job(MODEL, f"--load {tmp_path / 'cut'} --no-load-optim"))
    torch.testing.assert_close(fresh.weights(), engine.weights(), rtol=0, atol=0)


def test_a_rule_that_cannot_work_is_refused_when_it_is_registered():
    class Flat(Factored):
        whole_matrices = False

    for name, rule, message in [
        ("muon", Factored, "already"),
        ("My Rule", Factored, "cannot be named"),
        ("flat", Flat, "whole_matrices = True"),
        ("empty", UpdateRule, "define direction"),
    ]:
        with pytest.raises(ConfigError, match=message):
            register_update_rule(name)(rule)
