"""Training and the checkpoint tools, on URLs."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from megatron_lite import storage
from megatron_lite.checkpoint import Checkpoint, DamagedCheckpointError, list_checkpoints
from megatron_lite.cli import main
from megatron_lite.data.tokenizer.builtin import ByteTokenizer
from megatron_lite.errors import CheckpointError
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import locate
from megatron_lite.storage.client import forget_clients
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests.checkpoints import random_checkpoint
from tests.jobs import LLAMA, batch, job, layout

RUN = f"{LLAMA} --num-layers 2 --mock-data --peak-tflops 1 --lr-decay-style constant"


def run(*flags, ranks=1, **callbacks):
    run_ranks(lambda _: train(job(RUN, *flags), **callbacks), ranks)


def tensors(path):
    checkpoint = Checkpoint(path)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def assert_same(path, other, tolerance=0):
    torch.testing.assert_close(tensors(path), tensors(other), rtol=0, atol=tolerance)


def test_a_run_in_a_bucket_resumes_in_another_layout_and_prunes(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = f"--save {bucket}/run --load {bucket}/run/ --save-interval 1 --keep-last 1"
    run(place, layout(pp=2), "--train-iters 2 --async-save", ranks=2)
    saved = []
    run(place, "--train-iters 3", after_save=lambda _, path: saved.append(str(path)))
    assert saved == [f"{bucket}/run/iter_0000003"]
    assert {name.split("/")[0] for name in storage.files(locate(bucket) / "run")} == {"iter_0000003"}
    assert not list(tmp_path.iterdir())

    run("--save local --train-iters 3")
    assert_same(f"{bucket}/run", "local", tolerance=1e-9)
    assert not any(b"dummy" in storage.read(locate(bucket) / name) for name in storage.files(locate(bucket)))


def test_a_rollback_sets_later_checkpoints_aside(tmp_path):
    folder = f"memory://{tmp_path.name}/run"
    run(f"--save {folder} --save-interval 1 --train-iters 3")
    third = tensors(folder)
    storage.put(probe := locate(folder) / ".0123456789abcdef.probe", b"left by a kill")
    with pytest.raises(CheckpointError, match="already holds iter_0000003"):
        run(f"--save {folder} --train-iters 3")
    run(f"--save {folder} --load {folder}/iter_0000001 --train-iters 2")
    assert list(list_checkpoints(folder)) == [1, 2]
    assert not storage.exists(probe)
    assert list(list_checkpoints(f"{folder}/abandoned_1")) == [2, 3]
    torch.testing.assert_close(tensors(f"{folder}/abandoned_1"), third, rtol=0, atol=0)


def test_a_store_that_goes_away_in_a_save_leaves_the_earlier_one_whole(bucket, relay):
    engine = Engine(job(RUN))
    first = engine.save(f"{bucket}/run")
    engine.train_step(batch())

    def go_away_after_the_tensors(method, path):
        if path.endswith(".safetensors"):
            relay.verdict = lambda method, path: "500"

    relay.verdict = go_away_after_the_tensors
    with pytest.raises(CheckpointError, match=f"Cannot write {bucket}/run/iter_0000001"):
        engine.save(f"{bucket}/run")
    relay.verdict = lambda method, path: None
    assert list(list_checkpoints(f"{bucket}/run").values()) == [first]
    Checkpoint(first).verify()
    requests = []
    relay.verdict = lambda method, path: requests.append(path)
    engine.load(first)
    assert engine.iteration == 0
    assert len(requests) < 20 < len(Checkpoint(first).tensors)


def test_a_store_that_fails_one_rank_in_a_load_gives_all_the_same_error(tmp_path):
    def unreachable(*_, **__):
        raise CheckpointError("the store does not answer")

    def load(group):
        engine = Engine(job(RUN))
        source = WeightSource.of_checkpoint(engine.save(tmp_path))
        with pytest.raises(CheckpointError, match="does not answer") as caught:
            engine._load(replace(source, read=unreachable) if group.rank() else source, progress=True, optimizer=True)
        assert not isinstance(caught.value, DamagedCheckpointError)

    run_ranks(load, 2)


def the_error(command, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("flag", ["--save", "--load", "--pretrained-checkpoint"])
def test_a_store_that_cannot_be_used_is_one_error_at_start_up(bucket, flag, capsys, monkeypatch):
    command = f"train {RUN} --train-iters 1 {flag}"
    assert "does not exist" in the_error(f"{command} {bucket}-not/run", capsys)
    line = the_error(f"{command} s3://me:hidden@{bucket[5:]}/run", capsys)
    assert "password" in line and "hidden" not in line
    monkeypatch.setitem(sys.modules, "s3fs", None)
    forget_clients()
    assert "megatron-lite[s3]" in the_error(f"{command} {bucket}/run", capsys)


def test_every_tool_reads_and_writes_urls(bucket, tmp_path, capsys):
    def tool(command):
        assert main(command.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    model = f"{LLAMA} --num-layers 1 --vocab-size 257"
    local = random_checkpoint(tmp_path / "run", model, tokenizer=ByteTokenizer())
    tool(f"reshard {local} {bucket}/run --tensor-model-parallel-size 2")
    assert json.loads(tool(f"verify {bucket}/run --json"))["path"] == f"{bucket}/run/iter_0000000"
    assert json.loads(tool(f"inspect {bucket}/run --json"))["tokenizer"]["vocab_size"] == 257
    tool(f"export {bucket}/run {bucket}/hf --format hf")
    assert "already exists" in the_error(f"export {local} {bucket}/hf --format hf", capsys)
    tool(f"import {bucket}/hf {bucket}/back")
    assert_same(f"{bucket}/back", local)
    tool(f"average {bucket}/run {local} {bucket}/mean")
    assert_same(f"{bucket}/mean", local)
    assert Engine.from_checkpoint(f"{bucket}/hf", "--lr 1").source.path == locate(bucket) / "hf"
    assert not [name for name in storage.files(locate(bucket)) if "/." in name]

    storage.delete(locate(f"{bucket}/mean/iter_0000000/manifest.json"))
    assert main(["verify", f"{bucket}/mean"]) == main(["verify", f"{bucket}/mean/iter_0000000"]) == 1


@pytest.mark.parametrize(
    "command",
    [
        f"train {RUN} --train-iters 1 --data-cache-path",
        f"train {RUN} --train-iters 1 --wandb-project tide --wandb-exp-name high --wandb-save-dir",
        f"train {RUN} --train-iters 1 --config",
        "preview --sft-data-path chats.jsonl --tokenizer-model bytes --chat-template chatml --seq-length 64 "
        "--data-cache-path",
    ],
)
def test_a_url_for_what_must_be_local_is_refused_and_becomes_no_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "must be on a file system" in the_error(f"{command} memory://bucket/name", capsys)
    assert not list(tmp_path.iterdir())
