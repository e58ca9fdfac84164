"""Saving behind training, pruning, damage, full disks and numbers that go wrong, on threaded ranks."""

import errno
import os
import re
import shutil
import threading

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, DamagedCheckpointError, list_checkpoints
from megatron_lite.checkpoint.container import TensorFile
from megatron_lite.comm import ParallelContext
from megatron_lite.errors import CheckpointError, ConfigError, JobError
from megatron_lite.layout import Layout
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, save_folder, train
from megatron_lite.training.supervision.consistency import find_slow_ranks
from megatron_lite.training.supervision.stopping import StopRequest
from tests import jobs
from tests.jobs import GPT, MOE, ZERO, layout


def run(folder, *flags, world_size=1):
    words = " ".join([GPT, "--mock-data --peak-tflops 1 --lr-decay-style constant", *flags]).split()
    words += ["--save", str(folder), "--load", str(folder)]
    return run_ranks(lambda _: train(words).iteration, world_size)[0]


def tensors(folder):
    checkpoint = Checkpoint(folder)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def assert_same(first, second):
    torch.testing.assert_close(tensors(first), tensors(second), rtol=0, atol=0)


def test_a_stalled_writer_still_saves_the_step_it_was_given(tmp_path, monkeypatch):
    go, append = threading.Event(), TensorFile.append

    def rank(engine):
        engine.train_step(jobs.batch())
        engine.save(tmp_path / "foreground")
        monkeypatch.setattr(TensorFile, "append", lambda *args: go.wait() and append(*args))
        engine.save(tmp_path / "background", background=True)
        for seed in (1, 2):
            engine.train_step(jobs.batch(seed=seed))
        assert not list_checkpoints(tmp_path / "background")
        engine.context.world.barrier()
        go.set()
        engine.save(tmp_path / "background", background=True)  # It waits for the first.
        assert 1 in list_checkpoints(tmp_path / "background")
        engine.saver.finish()

    jobs.on_engines(jobs.job(MOE, "--moe-router-enable-expert-bias", layout(pp=2), ZERO), rank, world_size=4)
    assert list(list_checkpoints(tmp_path / "background")) == [1, 3]
    assert_same(tmp_path / "foreground", tmp_path / "background/iter_0000001")


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_full_disk_stops_the_run_and_leaves_the_previous_checkpoint(tmp_path, monkeypatch, mode):
    run(tmp_path, "--train-iters 2 --keep-last 1", world_size=2)
    append, steps, step = TensorFile.append, [], Engine.train_step

    def full_on_rank_one(self, *args):
        if "rank_00001" in self._file.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return append(self, *args)

    monkeypatch.setattr(TensorFile, "append", full_on_rank_one)
    monkeypatch.setattr(Engine, "train_step", lambda self, batch: steps.append(self.iteration) or step(self, batch))
    with pytest.raises(CheckpointError, match=r"failed on rank 1.*Free some space"):
        run(tmp_path, "--train-iters 100 --keep-last 1 --save-interval 4", mode, world_size=2)
    assert max(steps) < 8
    assert os.listdir(tmp_path) == ["iter_0000002"]
    Checkpoint(tmp_path).verify()


def test_a_disk_without_room_for_one_checkpoint_is_refused_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    with pytest.raises(CheckpointError, match=r"takes 1\d\d\.\d KiB, but --save .* has 48\.8 KiB free"):
        run(tmp_path, "--train-iters 1")


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_pruning_comes_after_the_commit_and_keeps_the_newest(tmp_path, monkeypatch, mode):
    held, commit = [], CheckpointWriter.commit
    monkeypatch.setattr(
        CheckpointWriter, "commit", lambda *a, **k: held.append(list(list_checkpoints(tmp_path))) or commit(*a, **k)
    )
    run(tmp_path, "--train-iters 5 --save-interval 1 --keep-last 2", mode, world_size=2)
    assert held == [[], [1], [1, 2], [2, 3], [3, 4]]
    assert sorted(os.listdir(tmp_path)) == ["iter_0000004", "iter_0000005"]


def test_a_run_that_stops_early_keeps_proven_weights_and_resumes_on_a_disk_that_they_fill(tmp_path, monkeypatch):
    run(tmp_path, "--train-iters 9 --keep-last 1 --save-interval 1 --exit-interval 3")
    assert list(list_checkpoints(tmp_path)) == [2, 3]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    run(tmp_path, "--train-iters 4 --keep-last 1")
    assert list(list_checkpoints(tmp_path)) == [4]


def test_a_folder_that_is_not_shared_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(save_folder, "_VISIBLE_SECONDS", 0)
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    with pytest.raises(CheckpointError, match="Rank 1 does not see"):
        run_ranks(lambda world: save_folder.check_shared(folders[world.rank()], world), 2)
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.filterwarnings("ignore:Passing over")
def test_a_checkpoint_that_lost_its_manifest_is_never_overwritten(tmp_path):
    run(tmp_path, "--save-interval 1 --train-iters 2")
    (tmp_path / "iter_0000002/manifest.json").unlink()
    run(tmp_path, "--train-iters 2 --keep-last 1")
    assert list(tmp_path.glob("abandoned_1/iter_0000002/*.safetensors"))
    (tmp_path / "iter_0000002/manifest.json").unlink()
    with pytest.raises(CheckpointError, match="iter_0000002 has tensor files but no manifest"):
        run(tmp_path, "--train-iters 2")


def test_a_stop_request_cuts_a_validation_short(tmp_path, monkeypatch):
    evaluated, step = [], Engine.eval_step
    monkeypatch.setattr(Engine, "eval_step", lambda self, batch: evaluated.append(1) or step(self, batch))
    monkeypatch.setattr(StopRequest, "signalled", lambda _: len(evaluated) > 2)
    assert run(tmp_path, "--train-iters 9 --eval-interval 2 --eval-iters 50") == 2
    assert (len(evaluated), list(list_checkpoints(tmp_path))) == (4, [2])


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_resume_passes_over_damage_loudly_and_clears_leftovers(tmp_path, capsys):
    flags, folder = f"--save-interval 1 --train-iters 4 {layout(pp=2)}", tmp_path / "run"
    run(folder, flags, world_size=2)
    shutil.copytree(folder / "iter_0000004", tmp_path / "unbroken")
    (folder / "iter_0000004/manifest.json").write_text("{")
    flip_last_byte(folder / "iter_0000003/rank_00001.safetensors")  # Only rank 1 reads it.
    shutil.copytree(folder / "iter_0000001", folder / ".iter_0000009.0a1b.tmp")
    with pytest.raises(DamagedCheckpointError, match="fails its checksum"):
        Engine.from_checkpoint(folder / "iter_0000003", resume=True, context=ParallelContext())
    capsys.readouterr()

    run(folder, flags, world_size=2)
    printed = capsys.readouterr().err
    assert printed.count("WARNING: passing over the damaged checkpoint") == 2
    assert f"Resumed from {folder}/iter_0000002" in printed
    assert sorted(os.listdir(folder)) == ["abandoned_1", *(f"iter_000000{n}" for n in range(1, 5))]
    assert_same(folder, tmp_path / "unbroken")


def test_resume_passes_over_a_damaged_table_that_one_rank_alone_reads(tmp_path, capsys):
    flags = f"--save-interval 1 --train-iters 2 {layout(pp=2)}"
    run(tmp_path, flags, world_size=2)
    with (tmp_path / "iter_0000002/index_00000.bin").open("r+b") as index:
        index.write(b"\xff")
    Checkpoint(tmp_path)
    run(tmp_path, flags, world_size=2)
    assert re.search(r"passing over .*iter_0000002.*the table of .* fails its checksum", capsys.readouterr().err)
    Checkpoint(tmp_path).verify()


def test_a_run_whose_every_checkpoint_is_damaged_does_not_start_afresh(tmp_path):
    run(tmp_path, "--save-interval 1 --train-iters 2")
    for path in tmp_path.glob("*/*.safetensors"):
        flip_last_byte(path)
    with pytest.raises(DamagedCheckpointError, match="iter_0000001"):
        run(tmp_path, "--train-iters 3")
    assert list(list_checkpoints(tmp_path)) == [1, 2]


def test_a_run_out_of_time_saves_and_goes_on_with_the_same_batches_on_other_ranks(tmp_path):
    words = f"{GPT} --mock-data --peak-tflops 1 --train-iters 3 --save {tmp_path} --load {tmp_path}"
    words = words.replace("--global-batch-size 4", "").split()
    assert run_ranks(lambda _: train([*words, "--exit-duration-in-mins", "0"]).iteration, 4) == [1] * 4
    assert run_ranks(lambda _: train(words).consumed_samples, 2) == [12] * 2


@pytest.mark.parametrize("rate", ["1e10", "1e30"])
def test_steps_that_stay_non_finite_stop_the_run_and_spare_the_good_checkpoint(tmp_path, rate):
    run(tmp_path, "--train-iters 2", world_size=2)
    with pytest.raises(JobError, match=r"Stopped at iteration [3-7]: .*not finite"):
        run(
            tmp_path,
            f"--train-iters 50 --lr {rate} --save-interval 1 --keep-last 1 --max-skipped-steps 3",
            world_size=2,
        )
    assert min(list_checkpoints(tmp_path)) == 2
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())


def test_a_falling_loss_scale_is_no_reason_to_stop(tmp_path):
    assert run(tmp_path, "--fp16 --train-iters 6 --max-skipped-steps 2") == 6


def test_ranks_with_different_settings_are_refused_with_the_difference():
    def rank(world):
        odd = "--lr 0.5 --no-overlap-grad-reduce" * (world.rank() == 2)
        with pytest.raises(ConfigError) as caught:
            train(f"{GPT} --mock-data --train-iters 1 {odd}".split())
        return str(caught.value)

    (message,) = set(run_ranks(rank, 4))
    assert "--lr is 0.01 on rank 0 but 0.5 on rank 2; --overlap-grad-reduce is True on rank 0 but False" in message


@pytest.mark.parametrize(
    ("rank", "name"), [(1, "input_layernorm.weight"), (2, "linear_fc2.weight"), (7, "output_layer.weight"), (None, "")]
)
def test_one_bit_of_difference_between_replicas_is_found_and_named(rank, name):
    def check(engine):
        engine.train_step(jobs.batch())
        if engine.context.rank == rank:
            weight = next(p for path, p in engine.model.named_parameters() if path.endswith(name))
            weight.data.view(torch.int64).view(-1)[5] ^= 1
        try:
            return engine.check_replicas()
        except JobError as error:
            return str(error)

    (message,) = set(jobs.on_engines(jobs.job(GPT, layout(tp=2, pp=2)), check, world_size=8))
    assert message is None if rank is None else f"rank {rank} (" in message
    assert rank is None or name.replace("output_layer", "word_embeddings") in message


def test_the_rank_that_works_longest_in_its_stage_is_named():
    seconds = [0.5, 0.52, 0.49, 0.8, 1.2, 0.81]

    def rank(world):
        return find_slow_ranks(seconds[world.rank()], ParallelContext(Layout(dp=3, pp=2), world))

    (notice,) = run_ranks(rank, 6)[0]
    assert "rank 4 (tp 0, cp 0, dp 1, pp 1) is slow" in notice
