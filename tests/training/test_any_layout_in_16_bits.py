"""Generated layouts in bf16 and fp16: they differ from one process by rounding alone, and skip the same steps."""

import random

import pytest
import torch

from megatron_lite.testing.trace import random_batches, single_process_job
from tests import jobs
from tests.jobs import GPT, MOE, NO_DROPOUT, ZERO, layout
from tests.training.test_any_layout import EXAMPLES, draw_job

# Rounding would flip a close choice of experts, and change a gradient by far more than itself. So all are chosen.
ALL_EXPERTS = "--moe-router-topk 4"
# It would also move a value across a clamp, where the gradient jumps to zero. So none reaches it.
WIDE_CLAMP = "--activation-func-clamp-value 1000"


def first_gradients(job, world_size):
    def step(engine):
        assert not engine.compute_gradients(random_batches(engine.job, job.training.global_batch_size, 1)[0]).skipped
        return engine.gradients()

    return jobs.on_engines(job, step, world_size)[0]


@pytest.mark.parametrize("example", range(max(EXAMPLES // 3, 1)))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_generated_layout_is_as_close_to_float64_as_one_process_is(dtype, example):
    moe = example % 2 == 1
    flags, world_size = draw_job(random.Random(f"{dtype} {example}"), moe)
    flags += f" --loss-scale 64 {ALL_EXPERTS if moe else ''}"
    if "--activation-func-clamp-value" in flags:
        flags += f" {WIDE_CLAMP}"
    job = jobs.job(flags, dtype=dtype)
    exact = first_gradients(single_process_job(jobs.job(flags)), 1)
    alone, parallel = first_gradients(single_process_job(job), 1), first_gradients(job, world_size)

    # Some gradients are zero in theory, and a small tensor's error is small by luck at times. Hence the floor.
    floor = torch.finfo(getattr(torch, dtype)).eps * max(gradient.norm() for gradient in exact.values()) / 4
    for name, gradient in exact.items():
        error, usual = ((found[name] - gradient).norm() for found in (parallel, alone))
        assert error <= 3 * usual + floor, f"{name} with {flags}"


@pytest.mark.parametrize("model", [GPT, f"{MOE} --qk-layernorm {ALL_EXPERTS}"], ids=["gpt", "moe"])
def test_fp16_skips_the_same_steps_in_every_layout(model):
    run = f"{model} {NO_DROPOUT} --num-layers 2 --global-batch-size 8 --initial-loss-scale {2**24} --hysteresis 1"

    def skipped(*flags, world_size=None):
        job = jobs.job(run, "--loss-scale-window 2", *flags, dtype="float16")
        batches = [jobs.batch(size=8, seed=step) for step in range(10)]
        return jobs.on_engines(job, lambda engine: [engine.train_step(b).skipped for b in batches], world_size)[0]

    expected = skipped("--micro-batch-size 8")
    assert expected[0] and not all(expected)
    assert skipped("--micro-batch-size 1") == expected
    assert skipped("--micro-batch-size 2", layout(pp=2), ZERO, world_size=4) == expected
    assert skipped("--micro-batch-size 4", layout(tp=2, cp=2, sp=True)) == expected


@pytest.mark.parametrize(
    "split", ["", f"{layout(tp=2, pp=2, sp=True)} --recompute-granularity full"], ids=["alone", "split"]
)
def test_fp16_sums_the_gradients_of_a_routers_and_a_heads_adapters_in_fp32(split):
    run = f"{MOE} {ALL_EXPERTS} {NO_DROPOUT} --num-layers 2 --global-batch-size 8 --micro-batch-size 8"
    run += " --lora-rank 2 --lora-target-modules router output_layer"
    batch = jobs.batch(size=8)
    # One token throughout, so that the terms of a weight's gradient add up beyond fp16's range.
    batch = {"tokens": batch["tokens"] * 0, "labels": batch["labels"] * 0 + 1}

    def fill_b(shard):
        if "lora_b" in shard.name:
            whole = torch.randn(shard.shape, generator=torch.Generator().manual_seed(0))
            shard.tensor.copy_(0.01 * whole[shard.box.slices])

    def step(engine):
        engine.state.edit_weights(fill_b)
        engine.compute_gradients(batch)
        return engine.gradients()

    [expected] = jobs.on_engines(jobs.job(run, dtype="float32"), step)
    [actual] = jobs.on_engines(jobs.job(run, split, f"--initial-loss-scale {2**16}", dtype="float16"), step)[:1]
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 0.02 * gradient.norm(), name
