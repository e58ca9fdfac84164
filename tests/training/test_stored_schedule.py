"""Megatron-LM's flags that say what a resumed run's learning rate is."""

import pytest

from megatron_lite.errors import ConfigError
from megatron_lite.optim.learning_rate import LearningRate
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests import jobs

RUN = f"{jobs.GPT} --num-layers 1 --mock-data --peak-tflops 1"
KEEP = "--use-checkpoint-opt_param-scheduler"


def run(flags):
    """Each step's loss."""
    steps = []
    run_ranks(lambda _: train(f"{RUN} {flags}", after_step=lambda _, result: steps.append(result.loss)), 1)
    return steps


def test_the_checkpoints_schedule_outlives_other_flags_and_a_longer_run(tmp_path):
    schedule = "--lr-decay-style cosine --lr-warmup-iters 1 --min-lr 1e-3 --weight-decay 0.5"
    expected = run(f"{schedule} --lr-decay-iters 4 --train-iters 6")
    folders = f"--save {tmp_path} --load {tmp_path} {KEEP}"
    steps = run(f"{folders} {schedule} --train-iters 4 --exit-interval 2")
    steps += run(f"{folders} --lr 1 --lr-warmup-fraction 0.5 --train-iters 6 --exit-interval 3")
    steps += run(f"{folders} --train-iters 6")
    assert steps == expected
    with pytest.raises(ConfigError, match="counted in iters"):
        run(f"{folders} --train-samples 100")


def test_a_missing_checkpoint_can_be_an_error_in_the_save_folder_too(tmp_path):
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        run(f"--save {tmp_path} --load {tmp_path} --train-iters 1 --exit-on-missing-checkpoint")


def rates(flags):
    job = jobs.job("--lr 1", flags)
    schedule = LearningRate(job.optimizer, job.training, full_batch=2)
    return [schedule.at(step, 2 * step)[0] for step in range(7)]


@pytest.mark.parametrize(
    "flags",
    [
        "--train-iters 4 --lr-warmup-iters 2 --lr-schedule-start 2",
        "--train-samples 8 --lr-warmup-samples 4 --lr-schedule-start 4",
    ],
)
def test_the_schedule_can_start_again_at_a_later_step(flags):
    assert rates(flags) == [0, 0, 0, 0.5, 1, 0.5, 0]


def test_wsd_may_have_no_final_decay():
    assert rates("--train-iters 5 --lr-decay-style WSD --lr-wsd-decay-iters 0") == [1, 1, 1, 1, 1, 1, 0]
