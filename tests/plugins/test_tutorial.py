"""The tutorial's own text works."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from megatron_lite.architecture import registry
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.convert.huggingface import families
from tests.jobs import EXAMPLE_PLUGIN, LLAMA

PAGE = (Path(__file__).parents[2] / "docs/own-layers.md").read_text()
PYTHON, SHELL = (re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("python", "sh"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "_registered", {})


def test_the_layer_passes_its_test_trains_generates_and_is_planned():
    Path("convolution.py").write_text(PYTHON[0])
    exec(PYTHON[1], names := {})
    names["test_any_layout_gives_the_same_run"]()
    job, *commands = SHELL[0].splitlines()
    for command in commands:
        assert main(shlex.split(command.replace("$JOB", job.partition("=")[2].strip('"')))[1:]) == 0
    assert Checkpoint("run").tensors["decoder.layers.0.self_attention.kernel"].shape[-1] == 3
    assert registry.find_kind(registry.MIXER, "short_convolution").settings.keys() == {"taps"}


def test_the_family_takes_the_example_out_to_hugging_face_and_back():
    Path("family.py").write_text(PYTHON[-1])
    plugins = f"--plugin {EXAMPLE_PLUGIN} family.py"
    job = f"{LLAMA} --mixer gated_attention --gate-bias 2 --mock-data --train-iters 1 --peak-tflops 1"
    for command in (f"train {job} --save run", "export run hf --format hf", "import hf back"):
        assert main(f"{command} {plugins}".split()) == 0
    run, back = Checkpoint("run"), Checkpoint("back")
    assert back.metadata["architecture"]["gate_bias"] == 2 and "gated_llama" in Path("hf/config.json").read_text()
    assert "decoder.layers.2.self_attention.gate.weight" in back.tensors
    assert all(torch.equal(back.read(name), run.read(name)) for name in back.tensors)
