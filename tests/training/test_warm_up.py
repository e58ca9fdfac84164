"""The warm-up runs only on GPUs, so here the strict ranks are made to run it."""

import pytest
import torch

from megatron_lite.engine.warm_up import warm_up
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs

EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 8"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{jobs.GPT} {jobs.layout(tp=2, pp=3, sp=True)} {jobs.ZERO} --num-layers 3", 12),
        (f"{jobs.GPT} {jobs.layout(pp=2, cp=2)} --pipeline-schedule interleaved --grad-reduce-in-bf16", 4),
        (f"{jobs.LLAMA} {jobs.layout(pp=3)} --pipeline-schedule interleaved --num-layers 6", 3),
        (f"{jobs.LLAMA} {jobs.layout(tp=2, ep=2, etp=2)} {EXPERTS} {jobs.ZERO} --num-query-groups 1", 8),
    ],
)
def test_the_warm_up_neither_deadlocks_nor_changes_a_value(flags, ranks):
    def rank(world):
        engine = Engine(jobs.job(flags, "--micro-batch-size 1 --global-batch-size 8"))
        buckets = engine.optimizer.buckets
        before = [bucket.params.clone() for bucket in buckets]
        warm_up(engine.job, engine.context, buckets, ring=engine.plan.wraps_round)
        assert all(map(torch.equal, before, [bucket.params for bucket in buckets]))
        assert not any(bucket.grads.any() for bucket in buckets)

    run_ranks(rank, ranks)
