"""The command `average`."""

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.convert import average
from megatron_lite.training import Engine
from tests import jobs

MODEL = f"{jobs.LLAMA} --num-layers 1"


def trained(folder, *flags, steps=1, **arguments):
    engine = Engine(" ".join([MODEL, *flags]), **arguments)
    for _ in range(steps):
        engine.train_step(jobs.batch())
    return str(engine.save(folder))


def test_it_is_the_weighted_mean_whatever_the_layouts_and_is_read_in_pieces(tmp_path, monkeypatch):
    def step_and_save(engine):
        engine.train_step(jobs.batch())
        return str(engine.save(tmp_path / "split"))

    experts = "--num-experts 2 --moe-router-enable-expert-bias --moe-router-score-function sigmoid"
    config = jobs.job(MODEL, experts, jobs.layout(tp=2, ep=2, etp=1), dtype=None)
    paths = [trained(tmp_path / "alone", experts, steps=3), jobs.on_engines(config, step_and_save, 2)[0]]
    monkeypatch.setattr(average, "_READ_SIZE", 100)
    assert main(["average", *paths, str(tmp_path / "mean"), "--weights", "1", "3"]) == 0

    mean, late, early = map(Checkpoint, [tmp_path / "mean", *paths])
    assert mean.iteration == 3 and mean.metadata["optimizer"] is None
    assert set(mean.tensors) == {name for name in late.tensors if not name.startswith("optimizer.")}
    assert max(chunk.box.numel for info in mean.tensors.values() for chunk in info.chunks) <= 100
    tuned = Engine(f"--pretrained-checkpoint {tmp_path}/mean --seq-length 16 --lr 1e-3").weights()
    for name in mean.tensors:
        expected = 0.25 * late.read(name).double() + 0.75 * early.read(name).double()
        assert torch.equal(tuned[name], expected.float()), name


def test_a_custom_head_is_averaged_and_its_counter_is_the_latest(tmp_path, capsys):
    def head(config):
        return torch.nn.Sequential(torch.nn.Linear(config.hidden_size, 16), torch.nn.BatchNorm1d(16))

    parts = {"head": head, "loss": lambda outputs, _: outputs[..., 0]}
    paths = [trained(tmp_path / "run", steps=steps, **parts) for steps in (1, 2)]
    assert main(["average", *paths, str(tmp_path / "mean")]) == 0
    assert "not floats: head.1.num_batches_tracked" in capsys.readouterr().err
    mean, early, late = map(Checkpoint, [tmp_path / "mean", *paths])
    assert mean.read("head.1.num_batches_tracked") == late.read("head.1.num_batches_tracked") > 0
    torch.testing.assert_close(
        mean.read("head.0.weight"), (early.read("head.0.weight") + late.read("head.0.weight")) / 2
    )
    assert main(["average", paths[0], trained(tmp_path / "plain"), str(tmp_path / "mixed")]) == 2
    assert "differ in the tensors head.0.bias" in capsys.readouterr().err


def test_weights_that_were_trained_on_other_ids_are_refused(tmp_path, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    paths = []
    for first, second in ("ab", "ba"):
        words = tokenizers.models.WordLevel({"<|endoftext|>": 0, first: 1, second: 2}, unk_token="<|endoftext|>")
        tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
        paths.append(trained(tmp_path / first, f"--tokenizer-model {tmp_path}/tokenizer.json", steps=0))
    assert main(["average", *paths, str(tmp_path / "mean")]) == 2
    assert "tokenizers make other ids" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("other", "words", "message"),
    [
        ("--norm-epsilon 1e-3", "A B", "they differ in --norm-epsilon"),
        ("--lora-rank 2", "A B", "LoRA adapters"),
        ("", "A", "two or more"),
        ("", "A B A", "given twice"),
        ("", "--weights 1 --json A B", "1 number(s) for 2"),
        ("", "--weights 1 nan --json A B", "positive, finite"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(tmp_path, capsys, other, words, message):
    paths = {"A": trained(tmp_path / "a", steps=0), "B": trained(tmp_path / "b", other, steps=0)}
    assert main(["average", *(paths.get(word, word) for word in words.split()), str(tmp_path / "mean")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "mean").exists()
