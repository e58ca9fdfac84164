"""A user's layer is costed with no code from its author."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_lite.cli import main
from megatron_lite.config import flops_per_token
from megatron_lite.errors import ConfigError
from megatron_lite.measuring import sublayer
from megatron_lite.planner import plan_job, predict
from megatron_lite.sizing.dry_run import measure_rank
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests import jobs
from tests.jobs import LLAMA, NO_DROPOUT, PLUGINS, layout

ALL = f"{PLUGINS} {Path(__file__).parents[1] / 'plugins/awkward.py'}"
SMALL = f"{ALL} {LLAMA} {NO_DROPOUT}"
LARGE = f"{ALL} --preset llama3-8b --bf16 --num-layers 4"
HIDDEN = 16
LAYERS = 3


@pytest.fixture
def nothing_measured(monkeypatch):
    monkeypatch.setattr(sublayer, "_traces", {})
    monkeypatch.setattr(sublayer, "_announced", set())


def flops(*flags, seq_length=16):
    return flops_per_token(jobs.job(SMALL, *flags).model, seq_length)


def test_a_gate_adds_its_own_product_to_attention_s_flops():
    assert flops("--mixer gated_attention") - flops() == LAYERS * 6 * HIDDEN * HIDDEN
    frozen_and_adapted = 4 * HIDDEN * HIDDEN + 6 * 2 * (HIDDEN + HIDDEN)
    assert flops("--mixer gated_attention --lora-rank 2") - flops("--lora-rank 2") == LAYERS * frozen_and_adapted


def test_torch_s_attention_counts_as_the_built_in_one():
    assert flops("--mixer two_heads") == flops("--num-query-groups 4")


def test_a_convolution_s_flops_count_each_tap():
    width = 24
    more = flops("--mixer convolution --conv-taps 5") - flops("--mixer convolution --conv-taps 3")
    assert more == LAYERS * 6 * width * 2


@pytest.mark.parametrize(
    "flags",
    [
        f"--mixer gated_attention {layout(tp=4, sp=True)}",
        f"--mixer convolution value_norm two_heads attention --feed-forward bilinear {layout(tp=2, cp=2, pp=2)}",
        "--mixer two_heads --recompute-granularity selective --norm-placement sandwich",
    ],
    ids=["example", "mixed", "recomputed"],
)
def test_activations_are_those_of_the_dry_run(flags):
    job = jobs.job(LARGE, flags, dtype=None)
    plan = predict(job, 8, "h100-sxm")
    for stage in range(plan.layout.pp):
        rank = measure_rank(job, plan.layout, stage)
        assert plan.memory[stage][:3] == (rank.weights, rank.gradients, rank.optimizer)
        assert plan.activation_bytes[stage] == pytest.approx(rank.activations[stage], rel=0.01)


def test_a_generic_mixer_gains_nothing_from_context_parallelism():
    def seconds_of_products(flags, cp):
        job = jobs.job(LARGE, flags, "--vocab-size 128 --feed-forward one_stage", layout(cp=cp), dtype=None)
        return predict(job, cp, "h100-sxm").seconds_by_cause["GEMMs"]

    assert seconds_of_products("--mixer convolution", 4) > 0.99 * seconds_of_products("--mixer convolution", 1)
    assert seconds_of_products("--mixer gated_attention", 4) < 0.4 * seconds_of_products("--mixer gated_attention", 1)


def test_measuring_draws_no_numbers_and_ignores_the_grad_mode(nothing_measured):
    def states():
        return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist()

    model = jobs.job(SMALL, "--feed-forward draws_numbers").model
    before = states()
    with torch.inference_mode():
        counted = flops_per_token(model, 16)
    assert states() == before
    assert counted - flops("--feed-forward one_stage") == LAYERS * 6 * HIDDEN * HIDDEN


def test_threaded_ranks_measure_alike(nothing_measured):
    def rank(world):
        with torch.no_grad():
            return flops("--mixer convolution", seq_length=16 + 2 * (world.rank() % 2))

    counts = run_ranks(rank, 4)
    sublayer._traces.clear()
    assert counts == [flops("--mixer convolution", seq_length=length) for length in (16, 18, 16, 18)]


def test_a_module_that_reads_values_trains_and_is_estimated_with_one_notice(nothing_measured, capsys):
    flags = f"{SMALL} --feed-forward reads_a_value --mock-data --train-iters 1 --log-interval 1 --peak-tflops 1"
    assert run_ranks(lambda _: train(f"{flags} {layout(pp=2)}").consumed_samples, 2) == [4, 4]
    assert capsys.readouterr().err.count("reads_a_value cannot run on the meta device") == 1
    assert flops("--feed-forward reads_a_value") == flops("--feed-forward draws_numbers")
    assert plan_job(flags, 2, top=1)[0].fits
    assert main(["train", *flags.split(), "--dry-run"]) == 0


def layouts(*flags, gpus):
    return [plan.layout for plan in plan_job(" ".join([SMALL, *flags]), gpus, top=30)]


def test_the_search_keeps_off_what_a_layer_cannot_be_split_over():
    assert {found.pp for found in layouts("--feed-forward one_stage", gpus=2)} == {1}
    assert {found.pp for found in layouts("--feed-forward one_replica", gpus=2)} == {2}
    with pytest.raises(ConfigError, match=r"No layout runs on 4 .*one_replica rules out DP and TP and CP"):
        layouts("--feed-forward one_replica", gpus=4)


def test_a_layout_under_which_a_module_fails_is_not_proposed():
    assert {found.tp for found in layouts("--mixer two_heads --micro-batch-size 1", gpus=4)} <= {1, 2}
    with pytest.raises(ConfigError, match="two_heads runs on one rank, but fails under TP 4"):
        layouts("--mixer two_heads --tensor-model-parallel-size 4", gpus=4)
