"""A resumed run names what has changed, compares settings by their meaning, and does what the library was asked."""

import json
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_lite.config import flops_per_token, parse_job
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.errors import ConfigError, UserError
from megatron_lite.models.stored import Metadata
from megatron_lite.resolution.changes import changed_settings, run_settings
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from megatron_lite.training.supervision.stopping import StopRequest
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT

RUN = f"{LLAMA} --num-layers 1 --peak-tflops 1"


def write_dataset(prefix, documents, seed=0, length=17):
    with IndexedDatasetWriter(prefix, 101) as writer:
        for document in np.random.default_rng(seed).integers(101, size=(documents, length)):
            writer.add_document(document)


@pytest.fixture
def blend(tmp_path):
    write_dataset(tmp_path / "web", 400)
    write_dataset(tmp_path / "wiki", 8)
    return f"{RUN} --data-path 0.7 {tmp_path}/web 0.3 {tmp_path}/wiki --save {tmp_path}/run --load {tmp_path}/run"


def test_a_small_dataset_cuts_neither_the_epoch_nor_the_validation(blend, monkeypatch):
    scored, eval_step = [], Engine.eval_step
    monkeypatch.setattr(Engine, "eval_step", lambda self, batch: scored.append(batch.size) or eval_step(self, batch))
    flags = f"{blend} --split 1,1,0 --train-epochs 1 --global-batch-size 8 --micro-batch-size 8"
    engine = train(f"{flags} --eval-interval 1000 --eval-iters 10".split())
    assert engine.consumed_samples == (200 * 17 - 1) // 16 + (4 * 17 - 1) // 16
    assert sum(scored) == 80


@pytest.mark.parametrize(
    ("documents", "seed", "notice"),
    [(400, 0, None), (300, 0, "web has 5,100 tokens in 300 sequence(s), but had 6,800"), (400, 1, "web has other")],
    ids=["same", "shrunk", "rewritten"],
)
def test_a_resume_names_the_dataset_that_changed(blend, tmp_path, capsys, documents, seed, notice):
    train(f"{blend} --train-iters 1".split())
    write_dataset(tmp_path / "web", documents, seed)
    train(f"{blend} --train-iters 2".split())
    lines = [line for line in capsys.readouterr().err.splitlines() if "the dataset " in line]
    assert [notice in line for line in lines] == ([True] if notice else [])


def test_a_resume_notices_a_replaced_tokenizer(tmp_path, capsys):
    tokenizers = pytest.importorskip("tokenizers")

    def run(words, steps):
        model = tokenizers.models.WordLevel({word: n for n, word in enumerate(["?", *words])}, unk_token="?")
        tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
        flags = f"{RUN} --mock-data --tokenizer-model {tmp_path}/tokenizer.json --train-iters {steps}"
        train(f"{flags} --save {tmp_path}/run --load {tmp_path}/run".split())
        return "tokenizer makes other ids" in capsys.readouterr().err

    assert [run(["tide", "moon"], 1), run(["tide", "moon"], 2), run(["moon", "tide"], 3)] == [False, False, True]


def test_one_changed_weight_among_thousands_is_one_short_line():
    def job(weight):
        words = [word for n in range(3000) for word in (weight if n == 1234 else "1", f"/data/part_{n}")]
        return parse_job([*GPT.split(), "--data-path", *words]).job

    (change,) = changed_settings(job("2.5"), Metadata({}, settings=run_settings(job("1"))))
    assert change == "--data-path: 1 -> 2.5 (value 2,469, before /data/part_1234)"


def saved(tmp_path, *flags):
    engine = Engine(jobs.job(*flags))
    engine.train_step(jobs.batch())
    engine.save(tmp_path)
    return engine


def test_the_library_announces_changed_settings_too(tmp_path, capsys):
    saved(tmp_path, LLAMA, NO_DROPOUT)
    Engine.from_checkpoint(tmp_path, ["--lr", "1e-2"], resume=True)
    assert "Changed since the checkpoint: --hidden-dropout: 0.0 -> 0.1" in capsys.readouterr().err


def test_loading_without_the_optimizer_starts_it_afresh(tmp_path):
    used, new = saved(tmp_path, LLAMA), Engine(jobs.job(LLAMA))
    for engine in (used, new):
        engine.load(tmp_path, optimizer=False)
        engine.train_step(jobs.batch(seed=1))
    torch.testing.assert_close(used.weights(), new.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "same", "other"),
    [
        (MOE, "--moe-layer-freq [1]*3 --ffn-hidden-size 40 --moe-router-topk-scaling-factor 1", "--moe-layer-freq 2"),
        (f"{MOE} --moe-layer-freq 2", "--moe-layer-freq [1,0,1]", "--ffn-hidden-size 40"),
        (GPT, "--add-qkv-bias --rotary-base 5", "--num-experts 2"),
        (LLAMA, "--rope-scaling-factor 2 --yarn-beta-fast 4", "--rotary-interleaved"),
    ],
)
def test_architectures_are_compared_by_meaning(tmp_path, model, same, other):
    loss = saved(tmp_path, model).eval_step(jobs.batch()).loss
    assert Engine(jobs.job(model, same, f"--load {tmp_path}")).eval_step(jobs.batch()).loss == loss
    with pytest.raises(ConfigError, match=f"{other.split()[0]} is"):
        Engine(jobs.job(model, other, f"--load {tmp_path}"))


def test_a_finished_ramp_up_does_not_stop_a_resume_on_more_ranks(tmp_path):
    flags = f"{RUN} --mock-data --rampup-batch-size 1 1 6 --train-samples 30 --save {tmp_path} --load {tmp_path}"
    with pytest.raises(ConfigError, match="START 1"):
        run_ranks(lambda _: train(flags.split()), 4)
    train(f"{flags} --exit-interval 5".split())
    assert run_ranks(lambda _: train(flags.split()).consumed_samples, 4)[0] > 26


def test_a_function_that_only_has_an_activations_name_is_refused():
    def gelu(x):
        return x

    job = jobs.job(GPT)
    job.model.activation_func = gelu
    with pytest.raises(ConfigError, match="never be called"):
        Engine(job)
    job.model.activation_func = F.gelu
    assert Engine(job).job.model.activation == "gelu"


@pytest.mark.parametrize("flag", ["--save", "--load", "--metrics-file"])
def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="URL"):
        train(f"{RUN} --mock-data --train-iters 1 {flag} nowhere://bucket/run".split())
    with pytest.raises(UserError, match="URL"):
        Engine(jobs.job(LLAMA)).save("nowhere://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_batch_may_hold_bf16_and_an_engine_any_vote():
    def loss(logits, batch):
        assert batch["advantage"].dtype == torch.bfloat16
        return logits[..., 0] * batch["advantage"]

    def step(world):
        engine = Engine(jobs.job(MOE), loss=loss)
        engine.votes |= {"loss": lambda: True, "converged": lambda: world.rank() == 1}
        ones = torch.ones(4, 16, dtype=torch.bfloat16)
        result = engine.train_step(jobs.batch() | {"advantage": ones, "loss_mask": ones})
        return result.votes("converged"), result.votes("loss"), sum(result.expert_loads[2]), result.tokens

    assert run_ranks(step, 2) == [(1, 2, 4 * 16 * 2, 4 * 16)] * 2


def test_a_library_run_gives_sigterm_back():
    before, stop = signal.getsignal(signal.SIGTERM), StopRequest(None)
    with stop.listening():
        signal.raise_signal(signal.SIGTERM)
    assert stop.signalled()
    assert signal.getsignal(signal.SIGTERM) == before


def test_flops_count_neither_hidden_keys_nor_frozen_weights():
    def flops(*flags):
        return flops_per_token(jobs.job(LLAMA, *flags).model, 1024)

    sizes = [(16, 32), (16, 16), (16, 48), (24, 16)]
    weights, attention = 3 * sum(a * b for a, b in sizes) + 16 * 101, 3 * 6 * 1024 * 16
    assert flops() == 6 * weights + attention
    assert flops("--lora-rank 2") == 4 * weights + attention + 3 * 6 * 2 * sum(map(sum, sizes))
    visible = np.minimum(np.arange(1024) + 0.5, 128).mean()
    assert flops("--window-size 127,0") == 6 * weights + 3 * 12 * visible * 16


def test_a_no_break_space_in_yaml_is_named(tmp_path):
    (tmp_path / "job.yaml").write_text("num-layers: 2\nlr:\u00a01e-3\nseed: 1\n")
    with pytest.raises(ConfigError, match=r"line 2 has a no-break space \(U\+00A0\)"):
        parse_job(["--config", str(tmp_path / "job.yaml")])


def test_a_reader_can_tell_which_steps_count_after_a_roll_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = f"""{RUN} --mock-data --log-interval 1 --save-interval 1 --save {tmp_path}/run --train-iters 4
        --metrics-file {tmp_path}/metrics --tensorboard-dir {tmp_path}/board --eval-interval 4 --eval-iters 1"""
    train(f"{flags} --exit-interval 1".split())
    train(f"{flags} --exit-interval 3 --load {tmp_path}/run".split())
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in events.Scalars("lm loss vs samples")] == [4, 8, 12]
    train(f"{flags} --load {tmp_path}/run/iter_0000001".split())

    assert [event.step for event in events.Reload().Scalars("lm loss")] == [1, 2, 3, 4]
    counted = []
    for record in map(json.loads, (tmp_path / "metrics").read_text().splitlines()):
        if "resumed_from" in record:
            counted = [earlier for earlier in counted if earlier["iteration"] <= record["resumed_from"]]
        counted.append(record)
    assert [record["iteration"] for record in counted if "lm_loss" in record] == [1, 2, 3, 4]
    assert counted[-1].keys() == {"iteration", "test_loss", "consumed_samples"}
