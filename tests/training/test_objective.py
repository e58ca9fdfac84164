"""A user's objective, `Engine.log_probs` and the z-loss: against plain torch, and the same in every layout."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_lite.errors import ConfigError, DataError
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine, Objective, train
from tests import jobs

CAPPED = f"""{jobs.LLAMA} {jobs.NO_DROPOUT} --num-layers 2 --final-logit-softcapping 2 --logit-multiplier 3
    --micro-batch-size 2"""


class Everything(Objective):
    """Not linear in any sum, so a share of a sequence, of a document or of a group gives another gradient."""

    token_fields = ("old",)
    sample_fields = ("advantage",)
    metrics = ("entropy", "per_document")
    group_size = 2
    needs_entropy = True
    temperature = 0.7

    def count(self, batch):
        return len(batch["tokens"]) // 2

    def sums(self, outputs, batch):
        by_sample = (outputs["log_probs"] - batch["old"]).cumsum(1).mean(1) * batch["advantage"]
        by_document = batch.sum_by_document(outputs["log_probs"] + 2 * outputs["entropy"])
        return {
            "loss": (by_sample.view(-1, 2) / 9).logsumexp(1).sum() + by_document.square().sum() / 100,
            "entropy": (outputs["entropy"].sum(), batch["loss_mask"].sum()),
            "per_document": (by_document.sum(), len(by_document)),
        }


def batch_with_fields(size=4, length=16, seed=0):
    random = np.random.default_rng(seed)
    batch = jobs.batch(size, length, seed=seed)
    batch["labels"] = np.where(random.random((size, length)) < 0.4, -100, batch["labels"])
    batch["document_ids"] = (random.random((size, length)) < 0.2).cumsum(1)
    return batch | {"old": random.normal(size=(size, length)), "advantage": random.normal(size=size)}


def whole_logits(flags, batch):
    """What the engine gives a custom loss."""
    seen = []
    engine = Engine(jobs.job(flags), loss=lambda logits, _: seen.append(logits) or logits[..., 0])
    engine.eval_step({key: batch[key] for key in ("tokens", "labels", "document_ids")})
    return torch.cat(seen)[: len(batch["tokens"])]


def gradients_of(engine, batch):
    return engine.compute_gradients(batch), engine.gradients()


def test_an_objective_matches_the_same_loss_on_whole_logits():
    batch = batch_with_fields(length=48)  # So that the head passes over some tokens.
    objective = Everything()
    entropies = []

    def plain(logits, rows):
        logs = (logits / 0.7).log_softmax(-1)
        picked = logs.gather(2, rows["labels"][..., None])[..., 0] * rows["loss_mask"]
        entropy = -(logs.exp() * logs).sum(-1) * rows["loss_mask"]
        entropies.append(entropy[rows["loss_mask"] > 0].detach())
        total = ((picked - rows["old"]).cumsum(1).mean(1) * rows["advantage"][:, 0] / 9).logsumexp(0)
        for values, ids in zip(picked + 2 * entropy, rows["ids"], strict=True):
            total = total + sum(values[ids == n].sum() ** 2 for n in ids.unique()) / 100
        # The engine takes a mean over targets, and the objective one over the two groups.
        return (total / 2 * (batch["labels"] >= 0).sum() / rows["loss_mask"].sum().double()).expand_as(picked)

    per_token = batch | {"ids": batch["document_ids"], "advantage": batch["advantage"][:, None].repeat(48, 1)}
    expected, expected_gradients = gradients_of(Engine(jobs.job(CAPPED), loss=plain), per_token)
    result, gradients = gradients_of(Engine(jobs.job(CAPPED), objective=objective), batch)
    assert (result.loss, result.count, result.tokens) == pytest.approx((expected.loss, 2, expected.tokens), rel=1e-12)
    assert result.metrics["entropy"] == pytest.approx(float(torch.cat(entropies).mean()), rel=1e-12)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [
        (f"{jobs.GPT} --num-layers 1 {jobs.layout(tp=2, cp=2, sp=True)} {jobs.ZERO_3}", 4),
        (f"{jobs.MOE} {jobs.layout(pp=2, ep=2)} --pipeline-schedule zero-bubble-v {jobs.ZERO_2}", 4),
        (f"{CAPPED} {jobs.layout(tp=2)} --lora-rank 2 --lora-target-modules linear_qkv output_layer", 2),
    ],
)
def test_an_objective_is_the_same_in_every_layout(flags, world_size):
    batches = [batch_with_fields(seed=seed) for seed in range(2)]
    assert_matches_single_process(f"{flags} --micro-batch-size 2", world_size, batches=batches, objective=Everything())


def test_the_loss_scale_does_not_reach_an_objectives_gradient():
    def norm(scale):
        job = jobs.job(CAPPED, f"--num-layers 1 --fp16 --loss-scale {scale}", dtype=None)
        return Engine(job, objective=Everything()).train_step(batch_with_fields()).grad_norm

    assert norm(8) == pytest.approx(norm(1), rel=1e-2)


def test_a_batch_that_does_not_divide_is_evaluated_and_scored_once_on_every_rank():
    batch = batch_with_fields(size=6) | {"loss_mask": np.arange(6 * 16).reshape(6, 16) % 3 > 0}

    def measure(layout):
        engine = Engine(jobs.job(CAPPED, layout), objective=Everything())
        result = engine.eval_step(batch)
        return engine.log_probs(batch, temperature=2), [result.loss, result.count, *result.metrics.values()]

    logits = whole_logits(CAPPED, batch) / 2
    expected = -F.cross_entropy(logits.movedim(2, 1), torch.as_tensor(batch["labels"]), reduction="none")
    _, numbers = measure("")
    for log_probs, found in run_ranks(lambda _: measure(jobs.layout(pp=2, cp=2)), 8):
        torch.testing.assert_close(log_probs, expected, rtol=0, atol=1e-12)
        assert found == pytest.approx(numbers, rel=1e-12)


def test_the_z_loss_adds_its_gradient_and_is_reported_apart():
    batch = jobs.batch() | {"loss_mask": np.arange(64).reshape(4, 16) % 3}

    def plain(logits, rows):
        losses = F.cross_entropy(logits.movedim(2, 1), rows["labels"], reduction="none", label_smoothing=0.1)
        return losses + 0.5 * logits.logsumexp(-1) ** 2

    expected, expected_gradients = gradients_of(Engine(jobs.job(CAPPED), loss=plain), batch)
    result, gradients = gradients_of(Engine(jobs.job(CAPPED, "--z-loss-coeff 0.5 --label-smoothing 0.1")), batch)
    assert result.loss + 0.5 * result.metrics["logit_z_loss"] == pytest.approx(expected.loss, rel=1e-12)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-9, atol=1e-11)


def objective_with(**changes):
    return type("Mine", (Everything,), changes)()


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--micro-batch-size 1", {}, "groups of 2 samples in one micro-batch"),
        ("--z-loss-coeff 1", {}, "--z-loss-coeff belongs"),
        ("--label-smoothing 0.1", {}, "--label-smoothing belongs"),
        ("--mtp-num-layers 1", {}, "--mtp-num-layers 0"),
        ("", {"loss": print}, "Pass one of them"),
        ("", {"objective": Everything}, "must be an instance"),
        ("", {"objective": objective_with(metrics="entropy")}, "a tuple of names"),
        ("", {"objective": objective_with(token_fields=("labels",))}, "'labels', but that name is taken"),
        ("", {"objective": objective_with(temperature=0)}, "positive number"),
        ("", {"objective": objective_with(metrics=("entropy",))}, "Name each metric in Mine.metrics"),
        ("", {"objective": objective_with(metrics=(), sums=lambda _, o, b: {"loss": o["entropy"]})}, "shape .2, 16"),
    ],
)
def test_a_mistake_in_an_objective_is_named(flags, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine(jobs.job(CAPPED, flags), **{"objective": Everything()} | options).train_step(batch_with_fields())


def test_a_mistake_in_its_batch_is_named():
    engine = Engine(jobs.job(CAPPED), objective=Everything())
    batch = batch_with_fields()
    with pytest.raises(DataError, match="Nothing reads the batch's 'new'"):
        engine.train_step(batch | {"new": batch["old"]})
    with pytest.raises(DataError, match="reads the batch's 'old', but the batch has none"):
        engine.train_step({key: values for key, values in batch.items() if key != "old"})
    with pytest.raises(DataError, match="groups of 2 samples, but the batch has 3"):
        engine.eval_step(batch_with_fields(size=3))


def test_a_run_takes_samples_with_fields_of_their_own():
    batch = batch_with_fields()
    samples = [{key: values[n] for key, values in batch.items()} for n in range(4)]
    assert train(f"{CAPPED} --train-iters 2", objective=Everything(), train_dataset=samples).iteration == 2
