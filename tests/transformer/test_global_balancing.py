"""`global_aux_loss`: this step's mean scores against loads forecast from the last two steps, all of whole batches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_lite import TransformerConfig
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.kernels.backend import force_backend
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from megatron_lite.transformer import MoELayer, Router
from tests import jobs
from tests.jobs import MOE, NO_DROPOUT, ZERO, layout

MODEL = f"{MOE} {NO_DROPOUT} --num-layers 2 --global-batch-size 8 --micro-batch-size 4"
GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1"
FULL = [16] * 8
RAGGED = [3, 16, 0, 9, 16, 16, 1, 2]


def batch(lengths=FULL, seed=0):
    whole = jobs.batch(size=len(lengths), seed=seed)
    real = np.arange(16) < np.array(lengths)[:, None]
    return {"tokens": whole["tokens"], "labels": np.where(real, whole["labels"], -100)}


def routing_by_definition(model, samples, *, sigmoid):
    """Each layer's f and P, from one plain forward pass over the whole batch."""
    real = torch.from_numpy(samples["labels"] != -100).t()
    found = []

    def record(router, inputs):
        logits = inputs[0][real] @ router.weight.t()
        scores = logits.sigmoid() if sigmoid else logits.exp()
        sent = F.one_hot(logits.topk(2).indices, 4).sum((0, 1)).double()
        found.append((sent / sent.sum(), (scores / scores.sum(-1, keepdim=True)).mean(0)))

    hooks = [module.register_forward_pre_hook(record) for module in model.modules() if isinstance(module, Router)]
    model(torch.from_numpy(samples["tokens"]), None, None)
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize(("score", "lengths"), [("softmax", FULL), ("sigmoid", RAGGED)], ids=["full", "padded"])
def test_the_loss_and_its_gradient_match_the_definition_for_every_micro_batch(score, lengths):
    flags = f"{MODEL} --lr 0 --moe-router-score-function {score}"
    batches = [batch(lengths[::-1], seed=1), batch(FULL, seed=2), batch(lengths, seed=3)]
    plain = Engine(jobs.job(flags, "--micro-batch-size 8"))
    routings = [routing_by_definition(plain.model[0], samples, sigmoid=score == "sigmoid") for samples in batches]
    second_loss = third_loss = 0
    for (f1, _), (f2, p2), (_, p3) in zip(*routings, strict=True):
        second_loss += 4 * (f1 * p2).sum()
        third_loss += 4 * ((2 * f2 - f1) * p3).sum()
    plain.compute_gradients(batches[2])
    third_loss.backward()  # It adds to the engine's gradients of the language-model loss.
    expected = plain.gradients()

    for micro_batch in (1, 2, 8):
        engine = Engine(jobs.job(flags, GLOBAL, f"--micro-batch-size {micro_batch}"))
        logged = [engine.train_step(samples).balancing_loss for samples in batches[:2]]
        logged.append(engine.compute_gradients(batches[2]).balancing_loss)
        assert logged == pytest.approx([1, second_loss.item() / 2, third_loss.item() / 2], abs=1e-12)
        torch.testing.assert_close(engine.gradients(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{layout(cp=2, ep=2)} --recompute-granularity full --num-layers 1 --mtp-num-layers 1", 4),
        (f"{layout(pp=2, ep=2)} {ZERO} --moe-layer-freq [0,1] --pipeline-schedule zero-bubble", 4),
    ],
    ids=["cp2 dp2 mtp", "a dense stage"],
)
def test_ranks_with_and_without_padding_agree_with_one_process(flags, ranks):
    batches = [batch(RAGGED), batch([16] * 7 + [5], seed=1)]
    assert_matches_single_process(
        f"{MODEL} {GLOBAL} {flags} --moe-z-loss-coeff 0.1 --micro-batch-size 2", ranks, batches=batches
    )


def test_evaluation_a_skipped_step_and_one_of_padding_leave_the_loads_alone():
    engine = Engine(jobs.job(MODEL, GLOBAL, "--lr 0 --micro-batch-size 8"))
    engine.train_step(batch())
    expected = engine.compute_gradients(batch(seed=1)).balancing_loss
    assert expected != pytest.approx(1, abs=1e-4)

    engine.eval_step(batch(seed=2))
    engine.train_step(batch([0] * 8))
    overflowed = engine.compute_gradients(batch(seed=3))
    overflowed.add("gradient_squares", torch.inf)
    engine.apply_gradients(overflowed)
    assert overflowed.skipped
    assert engine.compute_gradients(batch(seed=1)).balancing_loss == expected


def test_it_evens_the_loads_out():
    def worst_load(flags):
        engine = Engine(jobs.job(MODEL, "--num-layers 1 --micro-batch-size 32 --global-batch-size 32 --lr 3e-3", flags))
        results = [engine.train_step(jobs.batch(size=32, vocabulary=60, seed=step)) for step in range(30)]
        return np.mean([max(result.expert_loads[0]) for result in results[-10:]]) / 256

    assert worst_load(GLOBAL) < 1.3 < 1.6 < worst_load("")


def test_triton_agrees_with_torch():
    pytest.importorskip("triton")
    found = []
    for backend in ("triton", "torch"):
        engine = Engine(jobs.job(MODEL, GLOBAL, "--num-layers 1 --micro-batch-size 2", dtype="float32"))
        engine.train_step(batch([16, 16]))
        with force_backend(backend):
            found.append((engine.compute_gradients(batch([3, 16])).balancing_loss, engine.gradients()))
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint after two steps, and the loss and gradients of the next."""
    engine = Engine(jobs.job(MODEL, GLOBAL))
    engine.train_step(batch())
    engine.train_step(batch(seed=2))
    path = engine.save(tmp_path_factory.mktemp("global"))
    return path, next_step(engine)


def next_step(engine):
    return engine.compute_gradients(batch(seed=1)).balancing_loss, engine.gradients()


def test_a_resumed_run_has_the_loads_in_any_layout(saved):
    path, expected = saved
    torch.testing.assert_close(next_step(Engine(jobs.job(MODEL, GLOBAL, f"--load {path}"))), expected, rtol=0, atol=0)
    for found in jobs.on_engines(jobs.job(MODEL, GLOBAL, f"--load {path}", layout(pp=2, ep=2)), next_step):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("flag", ["--finetune", "--no-load-optim"])
def test_the_loads_are_dropped_with_the_optimizers_state(saved, flag):
    assert next_step(Engine(jobs.job(MODEL, GLOBAL, f"--load {saved[0]} {flag}")))[0] == pytest.approx(1, abs=1e-12)


def test_a_run_may_change_to_this_loss_and_away_from_it(saved, tmp_path, capsys):
    without = Engine(jobs.job(MODEL, f"--load {saved[0]}"))
    assert "expert loads are not loaded" in "".join(capsys.readouterr())
    again = Engine(jobs.job(MODEL, GLOBAL, f"--load {without.save(tmp_path)}"))
    assert "has no expert loads" in "".join(capsys.readouterr())
    assert next_step(again)[0] == pytest.approx(1, abs=1e-12)


def test_the_loads_are_no_part_of_the_model(saved):
    assert StoredModel(saved[0]).shapes.keys() == Engine(jobs.job(MODEL)).weights().keys()


@pytest.mark.parametrize("loads", [7, [], [[[1] * 4] * 2], [[[1, -1, 1, 1]] * 2] * 2, [[["1"] * 4] * 2] * 2])
def test_malformed_loads_are_refused(saved, loads):
    source = WeightSource.of_checkpoint(saved[0])
    source.metadata.optimizer["expert_loads"] = loads
    with pytest.raises(CheckpointError, match=r"not counts of the shape \[2, 2, 4\]"):
        Engine(jobs.job(MODEL, GLOBAL)).load(source)


def test_a_layer_outside_the_engine_refuses_to_train_without_the_loads():
    losses = {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.1}
    layer = MoELayer(TransformerConfig(1, 8, 2, num_moe_experts=4, use_cpu_initialization=True, **losses))
    with pytest.raises(ConfigError, match="only an Engine keeps"):
        layer(torch.zeros(3, 1, 8))
    assert layer.eval()(torch.zeros(3, 1, 8))[0].shape == (3, 1, 8)
