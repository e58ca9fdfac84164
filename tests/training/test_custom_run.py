"""`train` with a user's datasets, loss, head and callbacks."""

import numpy as np
import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, list_checkpoints
from megatron_lite.comm import ParallelContext
from megatron_lite.config import DataConfig
from megatron_lite.data import build_tokenizer
from megatron_lite.errors import ConfigError, UserError
from megatron_lite.layout import Layout
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests.jobs import GPT, job, layout
from tests.processes import read_metrics

RUN = f"{GPT} --num-layers 2 --log-interval 1 --peak-tflops 1"


def samples(count, seed=0, length=16):
    ids = np.random.default_rng(seed).integers(101, size=(count, length + 1))
    return [{"tokens": row[:-1], "labels": row[1:]} for row in ids]


def column(path, key):
    return [record[key] for record in read_metrics(path) if key in record]


class Spied(list):
    def __init__(self, items):
        super().__init__(items)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def value_head(config):
    return torch.nn.Linear(config.hidden_size, 1)


def squared_error(values, batch):
    return (values[..., 0] - batch["labels"] / 101) ** 2


def test_a_run_that_one_rank_stops_resumes_in_another_layout_to_the_unbroken_losses(tmp_path):
    own = {"train_dataset": samples(10), "loss": squared_error, "head": value_head}
    flags = f"{RUN} --train-epochs 2"
    train(job(flags, f"--metrics-file {tmp_path}/unbroken"), **own)

    def stop_at_two(run, _):
        if run.engine.iteration == 2 and run.engine.context.rank == 1:
            run.stop("enough")

    flags += f" --metrics-file {tmp_path}/broken --save {tmp_path}/run --load {tmp_path}/run"
    assert run_ranks(lambda _: train(job(flags, layout(pp=2)), after_step=stop_at_two, **own).iteration, 4) == [2] * 4
    assert Checkpoint(tmp_path / "run").iteration == 2
    run_ranks(lambda _: train(job(flags, layout(tp=2)), **own), 2)
    expected = column(tmp_path / "unbroken", "lm_loss")
    assert len(expected) == 5
    assert column(tmp_path / "broken", "lm_loss") == pytest.approx(expected, rel=1e-9)


def test_each_epoch_reads_every_sample_once_in_a_new_order_and_validation_is_the_engines_loss():
    dataset = Spied(samples(12))
    held_out = samples(6, seed=1)
    seen = []
    engine = train(
        job(RUN, "--train-epochs 2 --eval-interval 6"),
        train_dataset=dataset,
        valid_dataset=held_out,
        test_dataset=held_out[:3],
        after_evaluation=lambda _, split, loss: seen.append((split, loss)),
    )
    first, second = dataset.read[-24:-12], dataset.read[-12:]
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second and first != sorted(first)
    assert seen == [
        ("validation", pytest.approx(engine.eval_step(held_out).loss, rel=1e-12)),
        ("test", pytest.approx(engine.eval_step(held_out[:3]).loss, rel=1e-12)),
    ]


def test_metrics_from_any_rank_are_logged_and_a_stop_after_an_evaluation_takes_no_further_step(tmp_path, capsys):
    def after_step(run, _):
        run.log(rank=torch.tensor(run.engine.context.rank))
        if run.engine.context.rank == 0:
            run.log(step=run.engine.iteration)

    def after_evaluation(run, _, loss):
        run.log(twice=2 * loss)
        run.stop()

    config = job(RUN, f"--mock-data --train-iters 9 --log-interval 2 --metrics-file {tmp_path}/m")
    config.training.eval_interval = 3
    config.training.eval_iters = 1
    run_ranks(lambda _: train(config, after_step=after_step, after_evaluation=after_evaluation), 2)
    assert column(tmp_path / "m", "step") == [1.5, 3]
    assert column(tmp_path / "m", "rank") == [0.5, 0.5]
    assert column(tmp_path / "m", "twice") == [2 * loss for loss in column(tmp_path / "m", "valid_loss")]
    printed = capsys.readouterr()
    assert "| step: 1.500000E+00 |" in printed.out and "metrics at iteration 3 | twice: " in printed.out
    assert "Stopping after iteration 3: a callback asked for it." in printed.err


@pytest.mark.parametrize("flags", ["", "--async-save"])
def test_after_save_sees_each_checkpoint_whole_and_old_ones_are_still_pruned(tmp_path, flags):
    seen = []
    config = job(RUN, f"--mock-data --train-iters 5 --save-interval 2 --keep-last 1 --save {tmp_path}", flags)
    train(config, after_save=lambda _, path: seen.append(Checkpoint(path).iteration))
    assert seen == [2, 4, 5]
    assert list(list_checkpoints(tmp_path)) == [5]


def test_a_given_context_sets_the_layout_and_a_given_tokenizer_the_vocabulary(tmp_path):
    tokenizer = build_tokenizer(DataConfig(tokenizer_model="bytes"), None)
    config = job(RUN, f"--mock-data --train-iters 1 --save {tmp_path}")
    config.model.vocab_size = None

    def rank(world):
        return train(config, context=ParallelContext(Layout.fit(2, tp=2), world), tokenizer=tokenizer).job.model

    model = run_ranks(rank, 2)[0]
    assert (model.tensor_model_parallel_size, model.vocab_size) == (2, tokenizer.vocab_size)
    assert Engine.from_checkpoint(tmp_path).tokenizer.encode("abc") == tokenizer.encode("abc")


def test_ranks_that_made_different_samples_are_refused():
    with pytest.raises(ConfigError, match=r"`train_dataset` is .* on rank 1\. Build the whole dataset on every rank"):
        run_ranks(lambda world: train(job(RUN, "--train-iters 1"), train_dataset=samples(4, seed=world.rank())), 2)


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ("", {"train_dataset": iter([])}, "must be able to read sample i"),
        ("", {"train_dataset": torch.utils.data.DataLoader(samples(2))}, r"Give its `\.dataset`"),
        ("", {"train_dataset": []}, "is empty"),
        ("", {"train_dataset": [{"input_ids": [1]}]}, "first sample of `train_dataset`.*needs 'tokens'"),
        ("", {"train_dataset": samples(2, length=8)}, "give --seq-length 8"),
        ("--eod-mask-loss", {"train_dataset": samples(2)}, "--eod-mask-loss has no effect on `train_dataset`"),
        ("--mock-data", {"valid_dataset": samples(2)}, "Give --eval-interval"),
        ("--mock-data", {"head": value_head}, "Pass `loss` too"),
        ("--mock-data", {"after_save": lambda path: None}, r"function of \(run, path\), but takes \(path\)"),
        ("--mock-data", {"after_step": [print]}, "but is a list"),
        ("--mock-data", {"after_step": lambda run, _: run.log(lm_loss=1)}, "logs 'lm_loss' itself"),
        ("--mock-data", {"after_step": lambda run, _: run.log(mine=np.ones(2))}, "must be one number"),
    ],
)
def test_a_mistake_gets_its_cause_and_a_way_out(flags, arguments, message):
    with pytest.raises(UserError, match=message):
        train(job(RUN, "--train-iters 1", flags), **arguments)
