"""Milestones, and branches from them."""

import pytest

from megatron_lite.checkpoint import list_checkpoints
from megatron_lite.errors import ConfigError
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests.jobs import GPT

RUN = f"{GPT} --num-layers 1 --mock-data --peak-tflops 1 --save-interval 1"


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
