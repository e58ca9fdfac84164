"""A checkpoint with multi-token prediction: resumed, fine-tuned, evaluated, and written in other formats."""

import os

import pytest
import torch

from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.inference import InferenceModel, evaluate
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.test_nothing_dropped import WRITERS, save_with, use
from tests.jobs import LLAMA, ZERO, batch, layout

MODEL = f"{LLAMA} --num-layers 1 --mtp-num-layers 2"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of two pipeline stages after one step, its weights, and those after one more."""
    folder = tmp_path_factory.mktemp("mtp")

    def run(engine):
        engine.train_step(batch())
        path, weights = engine.save(folder), engine.weights()
        engine.train_step(batch(seed=1))
        return path, weights, engine.weights()

    return jobs.on_engines(jobs.job(MODEL, layout(pp=2)), run)[0]


def test_it_resumes_in_another_layout_and_only_with_every_depth(saved):
    path, _, expected = saved

    def resume(_):
        engine = Engine(jobs.job(MODEL, layout(tp=2, sp=True), ZERO, f"--load {path}"))
        engine.train_step(batch(seed=1))
        return engine.weights()

    assert_close(run_ranks(resume, 2)[0], expected)
    with pytest.raises(ConfigError, match="--mtp-num-layers is 1 here but 2 there"):
        Engine(jobs.job(MODEL, f"--load {path} --mtp-num-layers 1"))


@pytest.mark.parametrize(("depths", "dropped"), [(0, 26), (1, 13)])
def test_fine_tuning_may_drop_depths_and_lists_their_tensors(saved, depths, dropped, capsys):
    path, stored, _ = saved
    weights = Engine(jobs.job(f"--pretrained-checkpoint {path} --seq-length 16 --mtp-num-layers {depths}")).weights()
    notice = f"so {dropped} tensors of multi-token prediction in {path} are left out: mtp.layers.{depths}."
    assert notice in "".join(capsys.readouterr())
    assert len(weights) == len(stored) - dropped
    assert_close(weights, {name: stored[name] for name in weights})


def test_fine_tuning_may_add_a_depth_and_lists_its_tensors(saved, capsys):
    path, stored, _ = saved
    start = f"--pretrained-checkpoint {path} --seq-length 16 --init-method-std 0.2 --mtp-num-layers 3"
    with pytest.raises(ConfigError, match=r"give --add-weights 'mtp\.\*'"):
        Engine(jobs.job(start))
    weights = Engine(jobs.job(start, "--add-weights mtp.*")).weights()
    assert "13 new tensor(s)" in "".join(capsys.readouterr())
    assert_close(weights, Engine(jobs.job(MODEL, "--mtp-num-layers 3")).weights() | stored)


def test_inference_does_not_load_it(saved):
    path, _, _ = saved
    model = InferenceModel(path, dtype="float64")
    assert model.chunk.mtp is None
    tokens = list(range(17))
    engine = Engine(jobs.job(MODEL, f"--load {path}"))
    expected = engine.eval_step({"tokens": [tokens[:-1]], "labels": [tokens[1:]]}).loss
    assert evaluate(model, tokens, 16).loss == pytest.approx(expected, rel=1e-12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", [writer for writer in WRITERS if writer != "quantize"])
def test_a_format_with_no_place_for_it_refuses_it_unless_it_is_left_out(writer, tmp_path):
    source = save_with(tmp_path / "saved", mtp_num_layers=1)
    with pytest.raises(CheckpointError, match=r"multi-token prediction: mtp\.layers\.0\..*--leave-out 'mtp\.\*'"):
        use(writer, source, tmp_path / writer)
    assert os.listdir(tmp_path) == ["saved"]
    with pytest.warns(UserWarning, match=r"Left out, as --leave-out asks: mtp\.layers\.0\."):
        use(writer, source, tmp_path / writer, leave_out=["mtp.*"])
    assert (tmp_path / writer).exists()


def test_quantisation_says_that_it_leaves_it_out(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)
    report = use("quantize", save_with(tmp_path / "saved", mtp_num_layers=1), tmp_path / "out")
    assert any("no multi-token prediction, and lacks mtp.layers.0." in note for note in report.notes)
