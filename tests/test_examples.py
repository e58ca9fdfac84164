"""Each example runs as it is, on a tiny model. pytest collects examples/test_my_layer.py itself."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.training import Engine
from tests.processes import ROOT, launch


def run_script(name, model, out):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MODEL": str(model), "OUT": str(out), "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "examples" / name, "--lr", "3e-3", "--train-epochs", "1"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"lm loss value: (\S+)", done.stdout)]


def test_the_chat_example_and_then_the_lora_example_lower_the_held_out_loss(tmp_path):
    pytest.importorskip("transformers")
    Engine("--preset llama-tiny --num-layers 1 --tokenizer-model bytes").save(tmp_path / "base")
    chat = run_script("chat_finetune.sh", tmp_path / "base", tmp_path / "chat")
    lora = run_script("lora.sh", tmp_path / "chat/hf", tmp_path / "lora")
    assert chat[0] > chat[-1] > lora[-1]
    assert (tmp_path / "lora/adapter/adapter_model.safetensors").exists()


def test_the_custom_loop_learns_and_saves_across_a_pipeline(tmp_path):
    printed = launch(
        2, "examples/custom_loop.py --pipeline-model-parallel-size 2 --num-layers 2 --save", tmp_path
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", printed)]
    assert losses[-1] < losses[0] / 4
    assert Checkpoint(tmp_path).iteration == len(losses) == 20


def test_the_custom_run_stops_early_and_saves(tmp_path):
    flags = ["--num-layers", "1", "--peak-tflops", "1", "--save", str(tmp_path)]
    with mock.patch.object(sys, "argv", ["custom_run.py", *flags]):
        runpy.run_path(str(ROOT / "examples/custom_run.py"))
    assert 0 < Checkpoint(tmp_path).iteration < 96


def test_grpo_raises_its_reward(capsys):
    with mock.patch.object(sys, "argv", ["grpo.py", "--num-layers", "1", "--train-iters", "20", "--lr", "5e-3"]):
        runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    first, last = map(float, re.findall(r"reward (\S+),", capsys.readouterr().out))
    assert last > 2 * first


def test_the_flag_reference_is_current():
    # In a process of its own, since other tests load plug-ins, which add flags.
    reference = launch(None, "-m megatron_lite.config.reference").stdout
    assert (ROOT / "docs/flags.md").read_text() == reference, "regenerate it: its first lines say how"


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
