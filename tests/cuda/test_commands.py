"""All that surrounds the steps: reports, validation, saving, resuming, fine-tuning, `eval` and `generate`.

A save needs the files of every rank, so only jobs of one rank save here. Any rank of any layout can load.
"""

import json
import os
import re
import shlex
import subprocess
from collections import Counter

import pytest

from megatron_lite.checkpoint import Checkpoint, list_checkpoints
from null_gpu.events import Copy, Gemm, NcclCall, Readback, of_type
from null_gpu.role import Role
from tests.cuda.commands import example, megatron_lite, pretrain, waits
from tests.cuda.jobs import CP, EP, PP, SP, TP, ZERO
from tests.processes import ROOT

TINY = "--preset llama-tiny --tokenizer-model bytes --bf16 --mock-data --lr 1e-3 --global-batch-size 4"
EXPERTS = "--num-experts 4 --moe-layer-freq 2"
ALONE = Role(world_size=1)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Of iteration 2, by the model's further flags."""
    folders = {flags: tmp_path_factory.mktemp("checkpoint") for flags in ("", EXPERTS)}
    for flags, folder in folders.items():
        pretrain(ALONE, f"{TINY} {flags} --train-iters 5 --exit-interval 2 --save {folder}")
    return folders


def after_the_first_step(run):
    return run.events[run.events.index(Readback("step result")) + 1 :]


def test_between_reports_the_loop_waits_only_for_step_results():
    short, long = (
        Counter(waits(after_the_first_step(pretrain(Role(rank=3, world_size=4), f"{TINY} {SP} {PP} {length}"))))
        for length in ("--train-iters 4", "--train-iters 14")
    )
    assert long - short == {"step result": 10}


def test_the_spike_guard_adds_no_wait_and_norms_by_layer_only_on_their_steps(tmp_path):
    flags = f"{TINY} {ZERO} --optimizer-cpu-offload --spike-factor 5 --log-norms-interval 4"
    short, long = (
        Counter(waits(after_the_first_step(pretrain(Role(rank=1, world_size=2), f"{flags} --train-iters {length}"))))
        for length in (4, 7)
    )
    assert short["norms by layer"] == 1 and long - short == {"step result": 3}
    assert Readback("gradient norms") in pretrain(ALONE, f"{flags} --train-iters 1 --save {tmp_path}").events


def test_a_run_with_its_own_data_and_callbacks_waits_once_more_for_each_callback():
    run = example(Role(rank=1, world_size=2), "custom_run.py", "--num-layers 1 --train-epochs 1 --bf16")
    assert Counter(waits(run.events))["stop requests"] == 6 + 2  # Steps, and validations.
    assert "clipped_share" in run.output


def test_a_planned_phase_and_a_skipped_step_run(tmp_path):
    phase = "{after-iteration: 2, seq-length: 512, global-batch-size: 8, rotary-base: 1e6, window-size: 63}"
    (tmp_path / "plan.yaml").write_text(f"phases: [{phase}]")
    flags = f"{TINY} {SP} {PP} --config {tmp_path}/plan.yaml --train-iters 5 --iterations-to-skip 4 --log-interval 1"
    run = pretrain(Role(rank=3, world_size=4), flags)
    assert re.findall(r"iteration +(\d+)/", run.output) == ["1", "2", "3", "5"]
    assert re.findall(r"global batch size: +(\d+)", run.output)[2:] == ["8", "8"]


def test_every_report_and_check_runs(tmp_path):
    flags = f"""{TINY} {EXPERTS} {SP} {EP} {ZERO} --train-iters 4 --log-interval 2 --log-params-norm --log-straggler
        --log-throughput --check-weight-hash-across-dp-replicas-interval 2 --eval-interval 2 --eval-iters 2
        --rampup-batch-size 2 2 4 --metrics-file {tmp_path}/metrics.jsonl"""
    run = pretrain(Role(rank=3, world_size=4), flags)
    assert {"weight norm", "busy seconds", "replica digests", "peak memory"} <= set(waits(run.events))
    assert re.findall(r"validation loss at (.*?) \|", run.output) == [
        "iteration 2",
        "iteration 4",
        "iteration 4 on test set",
    ]
    assert (tmp_path / "metrics.jsonl").read_text()


def test_an_async_save_copies_to_pinned_memory_and_resumes(tmp_path):
    flags = f"{TINY} {ZERO} --train-iters 6 --async-save --save-interval 2 --save {tmp_path} --load {tmp_path}"
    run = pretrain(ALONE, f"{flags} --exit-interval 3")
    assert sorted(list_checkpoints(tmp_path)) == [2, 3]
    stored = sum(file.stat().st_size for file in (tmp_path / "iter_0000002").glob("*.safetensors"))
    copies = [copy for copy in of_type(run.events, Copy) if copy.direction == "to_host" and not copy.pageable]
    assert sum(copy.bytes for copy in copies) > 0.99 * stored  # The rest is the file's header.

    assert "Resumed from" in pretrain(ALONE, flags).output
    assert Checkpoint(tmp_path).iteration == 6


def test_an_fp16_run_resumes_with_its_loss_scale(tmp_path):
    flags = f"{TINY.replace('--bf16', '--fp16')} --train-iters 4 --save {tmp_path} --load {tmp_path}"
    assert Readback("loss scale") in pretrain(Role(), f"{flags} --exit-interval 2").events
    assert "Resumed from" in pretrain(Role(), flags).output
    assert sorted(list_checkpoints(tmp_path)) == [2, 4]


@pytest.mark.parametrize(
    ("model", "layout", "world_size"),
    [("", f"{SP} {PP} {ZERO}", 8), ("", CP, 2), (EXPERTS, f"{EP} {ZERO}", 4)],
    ids=["tp-pp-dp", "cp", "ep"],
)
def test_a_run_resumes_in_another_layout(checkpoints, model, layout, world_size):
    role = Role(rank=world_size - 1, world_size=world_size)
    run = pretrain(role, f"{TINY} {model} {layout} --train-iters 5 --log-interval 1 --load {checkpoints[model]}")
    assert "Resumed from" in run.output
    assert run.output.count("lm loss") == 3


INFERENCE_LAYOUTS = pytest.mark.parametrize(
    ("model", "layout", "world_size"),
    [("", "", None), ("", f"{TP} {PP}", 4), (EXPERTS, EP, 2)],
    ids=["one-gpu", "tp-pp", "ep"],
)


@INFERENCE_LAYOUTS
def test_eval_scores_a_text(checkpoints, tmp_path, model, layout, world_size):
    (tmp_path / "text").write_text("x" * (8 * 128 + 1))
    arguments = f"eval {checkpoints[model]} --text {tmp_path}/text --seq-length 128 --json {layout}"
    run = megatron_lite(Role(world_size=world_size), arguments)
    assert json.loads(run.output.splitlines()[-1])["tokens"] == 8 * 128
    assert "bfloat16" in {gemm.input_dtype for gemm in of_type(run.events, Gemm)}
    assert bool(of_type(run.events, NcclCall)) == bool(layout)


@INFERENCE_LAYOUTS
@pytest.mark.parametrize("sampling", ["", "--top-p 0.9"], ids=["greedy", "sampled"])
def test_generate_continues_a_prompt(checkpoints, model, layout, world_size, sampling):
    arguments = f"generate {checkpoints[model]} --prompt Hello --max-new-tokens 5 --json {layout} {sampling}"
    run = megatron_lite(Role(world_size=world_size), arguments)
    assert len(json.loads(run.output.splitlines()[-1])["tokens"]) == 5
    assert waits(run.events).count("chosen token") == 5


def training_flags_of(script, model, out):
    """What one of the examples' shell scripts gives to `train`, found by running it with commands that do nothing."""
    commands = out / "bin"
    commands.mkdir(parents=True)
    for name, body in {"torchrun": 'printf "%s\\n" "$@"', "megatron-lite": ""}.items():
        (commands / name).write_text(f"#!/bin/sh\n{body}\n")
        (commands / name).chmod(0o755)
    variables = {"PATH": f"{commands}{os.pathsep}{os.environ['PATH']}", "MODEL": str(model), "OUT": str(out)}
    words = subprocess.check_output([ROOT / "examples" / script], env=variables, text=True).splitlines()
    return shlex.join(words[words.index("train") + 1 :])


def test_the_chat_recipe_and_then_the_lora_recipe_run(checkpoints, tmp_path):
    """Their own base models would have to be downloaded, so they start from a tiny one."""
    scripts = ["chat_finetune.sh", "lora.sh"]
    assert scripts == sorted(path.name for path in (ROOT / "examples").glob("*.sh"))
    model = checkpoints[""]
    for script in scripts:
        flags = f"{training_flags_of(script, model, tmp_path / script)} --bf16 --train-epochs 0.5"
        second_of_two = pretrain(Role(rank=1, world_size=2), f"{flags} --save ''")
        assert "on 2 GPU rank(s)" in second_of_two.output
        assert "validation loss" in second_of_two.output
        pretrain(ALONE, flags)
        model = tmp_path / script / "checkpoints"
        assert Checkpoint(model).iteration > 0
