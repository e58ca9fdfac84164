"""DPO on a published model, beside the real TRL."""

import json

import pytest

from benchmarks.dpo_pairs import make_pairs, pairs_by_step, training_samples, write_pairs
from megatron_lite.training import train
from tests.jobs import NO_DROPOUT

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20
SHORT = {"prompt_words": range(1, 3), "reply_words": range(1, 4)}


def test_dpo_follows_trl_for_twenty_steps_and_its_held_out_accuracy_rises(tmp_path, monkeypatch):
    pytest.importorskip("trl", reason="needs TRL: pip install --no-deps trl==1.20.0")
    from benchmarks.dpo_trl import trainer_for

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    pairs = make_pairs(72, **SHORT)
    held_out = [pair for pair in make_pairs(16, seed=1, **SHORT) if pair not in pairs]
    metrics = tmp_path / "metrics.jsonl"
    engine = train(
        f"""--objective dpo --pretrained-checkpoint {MODEL} {NO_DROPOUT} --lr 2e-6 --lr-decay-style constant
        --preference-data-path {write_pairs(tmp_path / "pairs.jsonl", pairs)}
        --preference-valid-data-path {write_pairs(tmp_path / "held_out.jsonl", held_out)}
        --seq-length 32 --micro-batch-size 1 --global-batch-size 1 --train-iters {STEPS}
        --eval-interval 10 --eval-iters 6 --log-interval 1 --metrics-file {metrics}"""
    )
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    ours = [record for record in records if "lm_loss" in record]
    job = engine.job
    batches = pairs_by_step(training_samples(job, engine.tokenizer), steps=STEPS, batch_size=1)
    del engine

    trainer = trainer_for(job, MODEL, batches, tmp_path / "trl")
    trainer.train()
    theirs = [record for record in trainer.state.log_history if "loss" in record]
    assert len(ours) == len(theirs) == STEPS

    names = {"lm_loss": "loss", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    steps = list(zip(ours, theirs, strict=True))
    gaps = {name: max(abs(own[name] - peer[key]) for own, peer in steps) for name, key in names.items()}
    norm_gap = max(abs(own["grad_norm"] / peer["grad_norm"] - 1) for own, peer in steps)
    validations = [(record["valid_accuracy"], record["valid_loss"]) for record in records if "valid_loss" in record]
    print(f"Largest differences: {gaps}, relative in the norm: {norm_gap:.1e}. Held-out accuracy, loss: {validations}")
    assert max(gaps.values()) < 1e-4
    assert norm_gap < 1e-3
    # The untrained model ties on every pair, and any step at all would win about half of them.
    assert validations[-1][0] > 0.9
    assert validations[-1][1] < validations[0][1] < ours[0]["lm_loss"]
