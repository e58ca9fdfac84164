"""Engines that hold weights only, and LoRA's base model as a reference."""

import pytest
import torch

from megatron_lite.errors import ConfigError, DataError
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, from_flags
from tests.jobs import GPT, LLAMA, MOE, ZERO_3, batch, job, layout, on_engines


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), (f"{layout(pp=2)} {ZERO_3}", 4)])
def test_a_frozen_engine_holds_only_weights_and_computes_the_same(flags, ranks, tmp_path):
    trained = Engine(job(MOE))
    trained.train_step(batch())
    trained.save(tmp_path)
    whole = sum(weight.nbytes for weight in trained.weights().values())

    def rank(_):
        frozen = Engine(job(MOE, flags, f"--load {tmp_path}"), trainable=False)
        with pytest.raises(ConfigError, match="weights only"):
            frozen.train_step(batch())
        return frozen.eval_step(batch()).loss, frozen.state.bytes_held()

    for loss, (weights, gradients, optimizer) in run_ranks(rank, ranks):
        assert loss == pytest.approx(trained.eval_step(batch()).loss, rel=1e-12)
        assert (gradients, optimizer) == (0, 0)
        assert weights < 1.5 * whole / ranks


@pytest.mark.parametrize("flags", ["", f"{layout(tp=2, sp=True)} {ZERO_3}"])
def test_with_its_adapters_off_a_model_is_the_one_it_started_from(flags):
    def run(engine):
        start = engine.eval_step(batch()).loss
        engine.train_step(batch())
        names = engine.weights().keys()
        with engine.adapters_off():
            assert engine.weights().keys() == names
            assert engine.eval_step(batch()).loss == pytest.approx(start, rel=1e-12)
            with pytest.raises(ConfigError, match="adapters off"):
                engine.train_step(batch())
        assert engine.eval_step(batch()).loss < start - 1e-3
        engine.train_step(batch())

    targets = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2 router output_layer"
    on_engines(job(MOE, "--num-layers 1 --lora-rank 2", targets, flags), run, 4 if flags else 1)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --lora-train-embeddings"])
def test_adapters_off_is_refused_where_it_would_not_give_the_base_model(flags):
    with pytest.raises(ConfigError, match="trainable=False"), Engine(job(LLAMA, flags)).adapters_off():
        pass


def test_only_the_last_engine_to_close_leaves_the_job(monkeypatch):
    left = []
    monkeypatch.setattr(from_flags, "shutdown_world", lambda: left.append(True))
    monkeypatch.setattr(from_flags, "_open_engines", set())
    policy = Engine(job(GPT))
    reference = Engine(job(GPT), trainable=False, context=policy.context)
    reference.close()
    reference.close()
    assert not left
    assert torch.isfinite(torch.tensor(policy.train_step(batch()).loss))
    policy.close()
    assert left == [True]


def test_a_reference_scores_a_batch_that_has_another_engines_fields():
    reference = Engine(job(GPT, "--num-layers 1"), trainable=False)
    expected = reference.log_probs(batch())
    fuller = batch() | {"advantage": torch.ones(4), "old_log_probs": expected, "loss_mask": torch.zeros(4, 16)}
    assert torch.equal(reference.log_probs(fuller), expected)
    samples = [{key: values[n] for key, values in fuller.items()} for n in range(4)]
    assert torch.equal(reference.log_probs(samples), expected)
    for key in ("attention_mask", "position_id", "documents"):
        with pytest.raises(DataError, match=f"Nothing reads the batch's '{key}'"):
            reference.log_probs(batch() | {key: torch.ones(4, 16)})


def test_a_custom_head_has_no_log_probabilities():
    engine = Engine(job(GPT, "--num-layers 1"), head=lambda _: torch.nn.Linear(16, 1), loss=lambda out, _: out[..., 0])
    with pytest.raises(ConfigError, match="predicts no tokens"):
        engine.log_probs(batch())
