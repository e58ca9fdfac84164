"""pretrain.py as users run it: real processes, torchrun and gloo."""

import json
import re

import numpy as np
import pytest

from megatron_lite.cli import main
from megatron_lite.config import parse_job
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.schedule import SCHEDULES
from megatron_lite.training import train
from tests.jobs import GPT, MOE, PACKED, ZERO, ZERO_2, ZERO_3, layout
from tests.processes import ROOT, launch, read_metrics

RUN = "--mock-data --train-iters 6 --global-batch-size 8 --log-interval 1 --lr 3e-3 --peak-tflops 1"


def curve(path):
    return [record[key] for record in read_metrics(path) for key in ("lm_loss", "grad_norm")]


def one_process(tmp_path, flags):
    train(parse_job(f"{flags} --distributed-backend gloo --metrics-file {tmp_path}/alone".split()))
    return curve(tmp_path / "alone")


def test_eight_ranks_follow_one_process_and_two_resume_their_run(tmp_path):
    flags = f"{GPT} {RUN} --save {tmp_path}/run --load {tmp_path}/run --metrics-file {tmp_path}/metrics"
    eight = launch(
        8, "pretrain.py", flags, layout(tp=2, pp=2, sp=True), ZERO, "--exit-interval 4 --recompute-activations"
    )
    assert eight.stdout.count("lm loss") == 4
    launch(2, "-m megatron_lite train", flags, layout(cp=2))
    assert curve(tmp_path / "metrics") == pytest.approx(one_process(tmp_path, f"{GPT} {RUN}"), rel=1e-4)


def test_each_axis_and_schedule_follows_one_process_under_torchrun(tmp_path):
    model = f"{MOE} {RUN} {PACKED} --num-layers 4 --moe-layer-freq 2 --moe-aux-loss-coeff 0.1 --train-iters 3"
    model += " --moe-shared-expert-intermediate-size 8"
    layouts = [
        "",
        ZERO,
        ZERO_2,
        f"{ZERO_3} --num-distributed-optimizer-instances 2",
        layout(pp=2) + f" {ZERO_3} --pipeline-schedule zero-bubble",
        layout(pp=2) + f" {ZERO} --optimizer-cpu-offload --cpu-offloading-num-layers 1",
        layout(tp=4),
        layout(tp=2, cp=2, sp=True) + " --recompute-granularity full",
        layout(tp=4, sp=True) + " --tp-comm-overlap",
        layout(cp=4),
        layout(cp=4) + " --cp-comm-type p2p a2a allgather p2p",
        layout(ep=4),
        layout(ep=2, etp=2) + f" {ZERO}",
        *(layout(pp=4) + f" --pipeline-schedule {name}" for name in SCHEDULES),
        layout(pp=2, ep=2) + " --num-layers-per-virtual-pipeline-stage 1",
    ]
    launch(
        4,
        "tests/cli/train_each.py",
        " ; ".join(f"{model} {flags} --metrics-file {tmp_path}/{n}" for n, flags in enumerate(layouts)),
    )
    expected = one_process(tmp_path, model)
    for n, flags in enumerate(layouts):
        assert curve(tmp_path / str(n)) == pytest.approx(expected, rel=1e-4), flags


def test_muon_with_frozen_weights_follows_one_process_under_torchrun(tmp_path):
    flags = f"{MOE} {RUN} --train-iters 3 --optimizer muon --muon-fp32-matmul-prec highest --freeze *.key.*"
    launch(2, "pretrain.py", flags, layout(ep=2), ZERO_3, f"--metrics-file {tmp_path}/metrics")
    assert curve(tmp_path / "metrics") == pytest.approx(one_process(tmp_path, flags), rel=1e-4)


def test_under_torchrun_an_error_is_printed_once():
    done = launch(3, "pretrain.py", GPT, RUN, layout(tp=3), check=False)
    assert done.returncode != 0
    assert done.stderr.count("--num-attention-heads 4 is not divisible") == 1
    assert "megatron_lite/" not in done.stderr


def refusal(capsys, flags):
    assert main(["train", *f"{GPT} --train-iters 2 {flags}".split()]) == 2
    printed = capsys.readouterr()
    (message,) = printed.err.splitlines()
    assert printed.out == ""
    return message


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "text.bin").unlink(), r"text\.bin"),
        (lambda folder: (folder / "text.bin").write_bytes(b"\1\0" * 50), r"text\.bin.*truncated"),
        (lambda folder: (folder / "text.idx").write_bytes((folder / "text.idx").read_bytes()[:40]), r"text\.idx"),
        (lambda folder: np.full(200, 999, np.uint16).tofile(folder / "text.bin"), r"text\.bin.*999.*--vocab-size"),
    ],
    ids=["missing", "truncated tokens", "truncated index", "beyond the vocabulary"],
)
def test_bad_data_is_one_message_before_anything_is_written(tmp_path, capsys, damage, message):
    with IndexedDatasetWriter(tmp_path / "text", 101) as writer:
        writer.add_document([1] * 200)
    damage(tmp_path)
    assert re.search(message, refusal(capsys, f"--data-path {tmp_path}/text --save {tmp_path}/out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data-path"),
        ("--mock-data --tensor-model-parallel-size 2", "torchrun --nproc-per-node 2"),
        ("--mock-data --tokenizer-model bytes", "tokenizer has 257 ids"),
        ("--mock-data --save pretrain.py/out", "pretrain.py"),
        ("--mock-data --metrics-file pretrain.py/out", "--metrics-file"),
        ("--mock-data --save-interval 1", "needs --save"),
    ],
)
def test_a_job_that_cannot_start_is_one_message(capsys, monkeypatch, flags, message):
    monkeypatch.chdir(ROOT)
    assert message in refusal(capsys, flags)


def test_a_dry_run_describes_a_large_job_and_writes_nothing(tmp_path, capsys):
    flags = f"""--preset llama3-70b {layout(tp=8, pp=4, sp=True)} {ZERO} --bf16 --global-batch-size 256 --lr 1e-4
        --train-iters 9 --data-path elsewhere --save {tmp_path}/out --pipeline-schedule zero-bubble --num-layers 8"""
    assert main(["train", *flags.split(), "--dry-run", "--world-size", "1024"]) == 0
    printed = capsys.readouterr()
    assert "1024 rank(s): TP 8 x CP 1 x DP 32 x PP 4" in printed.out
    assert re.search(r"0 +embedding\+0-\d +[\d,]+ +[\d.]+ MiB", printed.out)
    assert "rank 3 |" in printed.out
    assert "elsewhere" in printed.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid_at_its_world_size(recipe, capsys):
    assert main(["train", "--config", str(recipe), "--dry-run"]) == 0
    assert "The job is valid" in capsys.readouterr().out


def test_selfcheck_shrinks_a_large_model_and_passes_under_torchrun():
    flags = (
        f"--preset mixtral-8x7b --bf16 {layout(tp=2, pp=2, ep=2, etp=1, sp=True)} {ZERO} --global-batch-size 64 --json"
    )
    verdict = json.loads(launch(4, "-m megatron_lite selfcheck", flags).stdout)
    assert (verdict["passed"], verdict["shrunk"]) == (True, True)
    assert 0 < verdict["largest_error"] < verdict["tolerance"]


def test_the_demo_trains_on_real_text_and_says_what_to_do_next(tmp_path):
    flags = "--train-iters 30 --log-interval 1 --num-layers 1 --seq-length 32 --eval-iters 1"
    printed = launch(None, "-m megatron_lite demo --folder", tmp_path, flags).stdout
    assert int(re.search(r"by (\d+)%", printed)[1]) >= 30
    assert "tensorboard --logdir" in printed
    assert "A sample:" in printed
    assert "transformers loads it as a LlamaForCausalLM" in printed
    assert (tmp_path / "checkpoints/iter_0000030/manifest.json").exists()


def test_no_gloo_thread_outlives_the_command():
    """One that does may abort the process as the interpreter shuts down, after a run that went well."""
    printed = launch(2, "tests/cli/threads_at_exit.py", f"{GPT} {RUN}", layout(cp=2)).stdout
    assert printed.count("threads:") == 2 and "gloo" not in printed
