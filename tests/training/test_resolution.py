"""A job is resolved once. After that, only a user's script changes any of it."""

import copy
from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from megatron_lite.config import as_parsed
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.training import Engine, launch, train
from tests.jobs import GPT, batch, job


def values(config):
    return {section: dict(vars(settings)) for section, settings in config.sections().items()}


def test_a_resolved_job_refuses_changes_but_its_copies_do_not():
    parsed = as_parsed(GPT)
    before = values(parsed.job)
    resolved = resolve_job(parsed, 2, choose_layout=choose_layout)
    assert values(parsed.job) == before
    for owner, name in [(resolved, "resume"), (resolved.job, "model"), (resolved.job.model, "vocab_size")]:
        with pytest.raises(FrozenInstanceError):
            setattr(owner, name, None)
    for model in (copy.deepcopy(resolved.job).model, replace(resolved.job.model)):
        assert model == resolved.job.model == model
        model.hidden_size = 32
        assert (model.ffn_hidden_size, resolved.job.model.ffn_hidden_size) == (128, 64)


def test_a_whole_run_leaves_its_settings_as_they_were_resolved(tmp_path, monkeypatch):
    seen = []

    def spy(*arguments, resolve=launch.resolve_on_ranks, **options):
        resolved = resolve(*arguments, **options)
        seen.append((resolved.job, copy.deepcopy(values(resolved.job))))
        return resolved

    monkeypatch.setattr(launch, "resolve_on_ranks", spy)
    Engine(GPT).save(tmp_path / "base")
    flags = f"""{GPT} --pretrained-checkpoint {tmp_path}/base --lora-rank 2 --save {tmp_path}/run --load {tmp_path}/run
        --auto-parallel --hardware h100-sxm --eval-interval 1 --peak-tflops 1"""
    data = [{key: rows[index] for key, rows in batch().items()} for index in range(4)]
    for epochs in (1, 2):  # A start, and a resume.
        engine = train(f"{flags} --train-epochs {epochs}", train_dataset=data, valid_dataset=data)
        resolved, at_first = seen.pop()
        assert values(engine.job) == values(resolved) == at_first
        assert engine.iteration == resolved.training.train_iters == epochs


def test_a_script_can_still_change_an_engines_settings_between_steps():
    changed = Engine(job(GPT, "--optimizer sgd"))
    changed.job.optimizer.clip_grad = 1e-3
    flagged = Engine(job(GPT, "--optimizer sgd --clip-grad 1e-3"))
    for engine in (changed, flagged):
        engine.train_step(batch())
    torch.testing.assert_close(changed.weights(), flagged.weights(), rtol=0, atol=0)
