"""Milestones, and branches from them."""

import shutil

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, list_checkpoints
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests.jobs import GPT, ZERO

RUN = f"""{GPT} --num-layers 1 --disable-bias-linear --normalization RMSNorm --micro-batch-size 2 --mock-data
    --peak-tflops 1 --save-interval 1"""


def run(*flags, world_size=1, **arguments):
    return run_ranks(lambda _: train(" ".join([RUN, *flags]), **arguments), world_size)[0]


@pytest.mark.parametrize(("flags", "kept"), [("", [3, 6, 8]), ("--keep-last 2 --async-save", [3, 6, 7, 8])])
def test_milestones_outlive_pruning(tmp_path, flags, kept):
    run(f"--train-iters 8 --save {tmp_path} --save-retain-interval 3", flags)
    assert list(list_checkpoints(tmp_path)) == kept


def test_a_milestone_is_saved_even_if_its_step_was_skipped(tmp_path):
    calls = iter([1, float("nan"), 1, 1, 1])
    flags = f"--train-iters 5 --micro-batch-size 4 --save {tmp_path} --save-retain-interval 2"
    run(flags, loss=lambda logits, batch: logits.square().mean(-1) * next(calls))
    assert list(list_checkpoints(tmp_path)) == [2, 4, 5]


def test_milestones_that_would_not_be_saved_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="not a multiple of --save-interval 2"):
        run(f"--train-iters 8 --save {tmp_path} --save-interval 2 --save-retain-interval 3")


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def trunk(tmp_path):
    run(f"--train-iters 4 --lr-decay-style constant --save {tmp_path}/trunk")
    return tmp_path / "trunk"


def test_a_requeued_cool_down_is_the_run_that_was_planned_so_and_leaves_the_trunk_alone(trunk, tmp_path, capsys):
    cool = "--train-iters 7 --lr-decay-style WSD --lr-wsd-decay-iters 5"
    command = f"{cool} --load {trunk}/iter_0000002 --save {tmp_path}/cool --keep-last 1"
    before = files_of(trunk)
    steps = []

    def note(_, result):
        steps.append(result)

    run(command, "--exit-interval 4", after_step=note)
    run(command, "--exit-interval 5", after_step=note)
    assert files_of(trunk) == before
    run(command, f"--exit-interval 6 --load {tmp_path}/cool", after_step=note)
    shutil.rmtree(trunk)  # As its own run's pruning may.
    branch = run(command, after_step=note).weights()
    assert "starts at iteration 0" not in capsys.readouterr().err
    assert len(steps) == 5 and list(list_checkpoints(tmp_path / "cool")) == [7]
    torch.testing.assert_close(branch, run(cool, f"--save {tmp_path}/planned").weights(), rtol=0, atol=0)


def test_a_branch_drops_the_trunks_optimizer_once_and_resumes_in_any_layout(trunk, tmp_path):
    command = f"--train-iters 8 --load {trunk} --no-load-optim --save {tmp_path}/branch"
    run(command, "--exit-interval 6")
    run(f"--train-iters 7 --load {trunk} --save {trunk}")  # The trunk overtakes it.
    run(command, ZERO, world_size=2)
    assert Checkpoint(tmp_path / "branch").metadata["optimizer"]["steps"] == 4


@pytest.mark.parametrize("flags", ["--load {trunk}/iter_0000003", "--load {trunk}/iter_0000002 --finetune"])
def test_another_command_does_not_take_a_branch_for_its_own(trunk, tmp_path, flags):
    run(f"--train-iters 3 --load {trunk}/iter_0000002 --save {tmp_path}/branch")
    with pytest.raises(CheckpointError, match="already holds iter_0000003"):
        run(f"--train-iters 5 --save {tmp_path}/branch", flags.format(trunk=trunk))


def test_a_milestone_outlives_a_start_with_another_interval_or_none(tmp_path):
    folders = f"--save {tmp_path} --load {tmp_path} --keep-last 1"
    run(folders, "--train-iters 3 --save-retain-interval 2")
    run(folders, "--train-iters 4 --save-retain-interval 3")
    run(folders, "--train-iters 5")
    assert list(list_checkpoints(tmp_path)) == [2, 3, 5]
