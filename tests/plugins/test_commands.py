"""A plug-in from outside the package, through each command that builds a model."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from megatron_lite import plugin
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.convert.export import export_formats
from megatron_lite.inference import InferenceModel, Sampling, generate
from megatron_lite.testing import run_ranks
from megatron_lite.testing.selfcheck import selfcheck
from megatron_lite.training import train
from tests.jobs import EXAMPLE_PLUGIN, LLAMA, PLUGINS, ZERO, layout
from tests.processes import read_metrics

RUN = f"{LLAMA} --vocab-size 257 --tokenizer-model bytes --mock-data --log-interval 1 --peak-tflops 1 --train-iters 4"
GATED = "--mixer gated_attention --gate-bias 1.5"
MIXED = f"{PLUGINS} --mixer convolution gated_attention attention --feed-forward bilinear mlp mlp --conv-taps 4"


def in_a_new_process(words, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), *sys.path])}
    command = [sys.executable, "-m", "megatron_lite", *words.split()]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)


def train_on(ranks, flags):
    run_ranks(lambda _: train(flags.split()), ranks)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The example, copied out of the repository, has trained two steps of four there."""
    folder = tmp_path_factory.mktemp("outside")
    shutil.copy(EXAMPLE_PLUGIN, folder / "mine.py")
    train_on(4, f"{RUN} --plugin {folder}/mine.py {GATED} {layout(tp=2, cp=2)} --exit-interval 2 --save {folder}/run")
    return folder


def test_the_example_is_short_and_imports_only_public_names():
    text = EXAMPLE_PLUGIN.read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    (ours,) = [node for node in imports if node.module.startswith("megatron_lite")]
    assert len(text.splitlines()) < 50
    assert ours.module == "megatron_lite.plugin" and {name.name for name in ours.names} <= set(plugin.__all__)


def test_it_resumes_in_another_layout_and_process_as_the_same_run(run, tmp_path):
    train_on(1, f"{RUN} --plugin {run}/mine.py {GATED} --metrics-file {tmp_path}/unbroken")
    # The checkpoint has the kind and its settings.
    resume = f"train {RUN} --plugin mine.py --use-checkpoint-args --load run --metrics-file {tmp_path}/resumed"
    done = in_a_new_process(resume, run)
    assert done.returncode == 0, done.stderr
    train_on(4, f"{RUN} {PLUGINS} {GATED} {layout(pp=2)} {ZERO} --load {run}/run --metrics-file {tmp_path}/pipeline")
    expected = [record["lm_loss"] for record in read_metrics(tmp_path / "unbroken")][2:]
    for name in ("resumed", "pipeline"):
        assert [record["lm_loss"] for record in read_metrics(tmp_path / name)] == pytest.approx(expected, rel=1e-5)


def test_its_checkpoint_names_the_kind_and_no_code(run):
    metadata = Checkpoint(run / "run").metadata
    assert metadata["architecture"]["mixer"] == ["gated_attention"] and metadata["architecture"]["gate_bias"] == 1.5
    assert "mine" not in json.dumps(metadata)


def test_without_the_plug_in_the_checkpoint_is_refused_with_what_to_pass(run):
    done = in_a_new_process("generate run --prompt a", run)
    assert done.returncode == 2 and "'gated_attention'" in done.stderr and "Pass --plugin" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_installed_entry_point_needs_no_flag(run, tmp_path):
    shutil.copy(EXAMPLE_PLUGIN, tmp_path / "my_layers.py")
    (info := tmp_path / "my_layers-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my_layers\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[megatron_lite.plugins]\nmine = my_layers\n")
    done = in_a_new_process("inspect run", run, path=tmp_path)
    assert done.returncode == 0 and "--mixer=gated_attention" in done.stdout and "--gate-bias=1.5" in done.stdout


def test_a_change_of_the_plug_in_s_setting_is_refused_on_resume(run, capsys):
    assert main(f"train {RUN} {PLUGINS} --mixer gated_attention --load {run}/run".split()) == 2
    assert "--gate-bias is 0.0 here but 1.5 there" in capsys.readouterr().err


@pytest.mark.parametrize("writer", [*export_formats(), "quantize"])
def test_a_format_that_cannot_express_it_refuses_it_by_name(run, tmp_path, capsys, writer):
    (tmp_path / "text").write_text("some words " * 2000)
    options = f"--scheme w8a8 --calibration-text {tmp_path}/text" if writer == "quantize" else f"--format {writer}"
    command = "quantize" if writer == "quantize" else "export"
    assert main(f"{command} --plugin {run}/mine.py {run}/run {tmp_path}/out {options}".split()) == 2
    error = capsys.readouterr().err
    assert "gated_attention" in error or (writer == "peft" and "no adapters" in error), error
    assert not (tmp_path / "out").exists()


def test_it_is_planned_and_dry_run_with_its_own_weights(run, capsys):
    def parameters(flags):
        assert main(f"train {RUN} {flags} --dry-run {layout(tp=2, pp=2)}".split()) == 0
        return int(capsys.readouterr().out.splitlines()[1].split()[0].replace(",", ""))

    def plan(flags):
        words = f"plan --preset llama3-8b --vocab-size 128256 --global-batch-size 8 --gpus 8 --json {layout(tp=8)}"
        assert main(f"{words} --hardware h100-sxm {flags}".split()) == 0
        return json.loads(capsys.readouterr().out)[0]

    flags = f"--plugin {run}/mine.py {GATED}"
    assert parameters(flags) - parameters("") == 3 * 16 * 16
    assert plan(flags)["iteration_time"] > plan("")["iteration_time"]


@pytest.mark.parametrize("flags", ["", layout(tp=2, pp=2)], ids=["alone", "tp pp"])
def test_generation_with_a_cache_gives_the_text_of_whole_passes(tmp_path, flags):
    model = f"{RUN} {MIXED} --window-size 3,0 --window-attn-skip-freq 2 --attn-logit-softcapping 2"
    train_on(1, f"{model} --train-iters 1 --init-method-std 0.5 --save {tmp_path}")
    whole, text = InferenceModel(tmp_path, dtype="float64").chunk, [5, 6, 7]
    for _ in range(9):
        text.append(int(whole(torch.tensor([text]))[0, -1].argmax()))

    def continued(world):
        from megatron_lite import parallel_state

        parallel_state.initialize_model_parallel(*((2, 2) if flags else (1, 1)))
        return list(generate(InferenceModel(tmp_path, dtype="float64"), text[:3], 9, Sampling(temperature=0)))

    assert run_ranks(continued, 4 if flags else 1)[0] == text[3:] and len(set(text)) > 5


def test_selfcheck_shrinks_a_large_model_and_keeps_each_of_its_kinds():
    mixers = ["attention"] * 30 + ["convolution", "value_norm"]
    flags = f"--preset llama3-8b --vocab-size 999 {PLUGINS} --mixer {' '.join(mixers)} {layout(tp=2, sp=True)}"
    plain = f"--preset llama3-8b --vocab-size 999 {layout(tp=2, sp=True)}"
    mixed, alike = (run_ranks(lambda w, f=f: selfcheck(f.split(), w, print), 2)[0] for f in (flags, plain))
    assert mixed.shrunk and not mixed.failures and mixed.parameters > alike.parameters
