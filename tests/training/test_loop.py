import json
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.checkpoint import list_checkpoints
from megatron_lite.config import parse_job
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests import jobs
from tests.jobs import GPT, MOE, layout
from tests.processes import read_metrics

NUMBER = r"\d\.\d{6}E[+-]\d\d"
MEGATRON_LINE = re.compile(
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration +(\d+)/ +5 \| consumed samples: +\d+ \| "
    rf"elapsed time per iteration \(ms\): \d+\.\d \| learning rate: {NUMBER} \| global batch size: +4 \| "
    rf"lm loss: {NUMBER} \| loss scale: 1\.0 \| grad norm: \d+\.\d{{3}} \| number of skipped iterations: +0 \| "
    r"number of nan iterations: +0 \| tokens/s: \d+ \| MFU: [\d.]+% \|"
)


def run(*flags, world_size=1):
    run_ranks(lambda _: train(parse_job(" ".join(flags).split())), world_size)


def write_tokens(prefix, count, seed=0):
    with IndexedDatasetWriter(prefix, 101) as writer:
        writer.add_document(np.random.default_rng(seed).integers(101, size=count))


def test_a_run_reports_once_in_megatrons_formats(tmp_path, capsys):
    flags = "--mock-data --train-iters 5 --log-interval 2 --eval-interval 4 --eval-iters 1 --save-interval 3"
    run(GPT, flags, layout(pp=2), f"--metrics-file {tmp_path}/new/metrics --save {tmp_path}/saved", world_size=4)
    lines = capsys.readouterr().out.splitlines()
    assert [match[1] for match in map(MEGATRON_LINE.fullmatch, lines) if match] == ["2", "4", "5"]
    assert re.fullmatch(
        rf" validation loss at iteration 4 \| lm loss value: {NUMBER} \| lm loss PPL: {NUMBER} \|", lines[2]
    )
    assert "on test set" in lines[-1]
    records = read_metrics(tmp_path / "new/metrics")
    assert " ".join(records[0]) == (
        "iteration lm_loss grad_norm learning_rate consumed_samples iteration_time tokens_per_second peak_memory_bytes"
    )
    assert records[0]["tokens_per_second"] * records[0]["iteration_time"] == pytest.approx(4 * 16)
    assert [record["iteration"] for record in read_metrics(tmp_path / "new/metrics", "valid_loss")] == [4, 5]
    assert list(list_checkpoints(tmp_path / "saved")) == [3, 5]


def test_tensorboard_gets_every_step_and_every_experts_load(tmp_path):
    flags = "--mock-data --train-iters 3 --moe-aux-loss-coeff 0.1 --log-params-norm --eval-interval 3 --eval-iters 1"
    run(MOE, flags, layout(pp=2, ep=2), f"--tensorboard-dir {tmp_path}", world_size=4)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {"learning-rate", "grad-norm", "params-norm", "iteration-time", "lm loss validation"} <= {
        *events.Tags()["scalars"]
    }
    assert [event.step for event in events.Scalars("lm loss vs samples")] == [4, 8, 12]
    assert events.Scalars("seq_load_balancing_loss")[0].value == pytest.approx(1, abs=0.3)
    for layer in range(3):
        assert sum(events.Scalars(f"expert-load/layer-{layer}/expert-{n}")[2].value for n in range(4)) == 4 * 16 * 2


def test_validation_counts_each_sample_once_however_the_ranks_divide_them(tmp_path):
    write_tokens(tmp_path / "train", 500)
    write_tokens(tmp_path / "valid", 5 * 16 + 1, seed=1)
    ids = np.fromfile(tmp_path / "valid.bin", np.uint16).astype(int)
    whole = {"tokens": ids[:-1].reshape(5, 16), "labels": ids[1:].reshape(5, 16)}
    expected = Engine(jobs.job(GPT, dtype=None)).eval_step(whole).loss
    for dp in (2, 8):
        flags = f"--train-data-path {tmp_path}/train --valid-data-path {tmp_path}/valid --metrics-file {tmp_path}/{dp}"
        run(GPT, flags, "--train-iters 1 --lr 0 --eval-interval 1 --global-batch-size 8", world_size=dp)
        assert read_metrics(tmp_path / str(dp), "valid_loss")[0]["valid_loss"] == pytest.approx(expected, rel=1e-6)


def test_validation_does_not_disturb_training(tmp_path):
    for name, flags in (("plain", ""), ("validated", "--eval-interval 1 --eval-iters 1")):
        run(GPT, "--mock-data --train-iters 3 --log-interval 1", flags, f"--metrics-file {tmp_path}/{name}")
    plain, validated = ([r["lm_loss"] for r in read_metrics(tmp_path / name)] for name in ("plain", "validated"))
    assert plain == validated


def test_an_empty_validation_split_evaluates_nothing_and_says_so(tmp_path, capsys):
    write_tokens(tmp_path / "data", 500)
    run(GPT, f"--data-path {tmp_path}/data --split 100,0,0 --train-iters 1 --eval-interval 1")
    printed = capsys.readouterr()
    assert "validation loss" not in printed.out
    assert "nothing is evaluated" in printed.err


def test_a_run_counted_in_samples_ramps_up_and_stops_within_them(tmp_path):
    flags = "--mock-data --train-samples 15 --rampup-batch-size 2 2 4 --lr-warmup-samples 4 --log-interval 1"
    run(GPT, flags, f"--metrics-file {tmp_path}/metrics", world_size=2)
    records = read_metrics(tmp_path / "metrics")
    assert [record["consumed_samples"] for record in records] == [2, 4, 8, 12]
    assert [record["learning_rate"] for record in records] == pytest.approx([0, 0.005, 0.01, 0.01 * 7 / 11])


def test_steps_without_a_finite_loss_are_not_hidden_by_the_mean(tmp_path, capsys):
    run(GPT, f"--mock-data --train-iters 4 --lr 1e30 --metrics-file {tmp_path}/metrics")
    (record,) = read_metrics(tmp_path / "metrics")
    assert (record["skipped_iterations"], record["grad_norm"]) == (3, None)
    assert re.findall(r"skipped iteration (\d)", capsys.readouterr().err) == ["2", "3", "4"]


def test_a_profile_has_named_ranges_for_the_steps_asked(tmp_path):
    run(
        GPT,
        "--mock-data --train-iters 4 --profile --profile-step-start 1 --profile-step-end 3",
        f"--tensorboard-dir {tmp_path}",
    )
    names = [event.get("name") for event in json.loads((tmp_path / "trace_rank0.json").read_text())["traceEvents"]]
    assert names.count("optimizer") == names.count("backward: stage 0, micro-batch 3") == 2


@pytest.mark.parametrize(
    ("flags", "own"), [("--objective reward", {}), ("", {"loss": lambda logits, _: logits.square().mean(-1)})]
)
def test_only_a_cross_entropy_is_given_a_perplexity(flags, own, capsys):
    steps = "--mock-data --train-iters 1 --eval-interval 1 --eval-iters 1 --peak-tflops 1"
    train(f"{GPT} --num-layers 1 {steps} {flags}", **own)
    printed = capsys.readouterr().out
    assert "lm loss value" in printed
    assert "PPL" not in printed
