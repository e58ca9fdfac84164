"""Every axis with real CUDA kernels, as threaded ranks that share one GPU."""

import pytest
import torch

from megatron_lite.comm import ParallelContext
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, PACKED, ZERO, layout

pytestmark = pytest.mark.gpu

WIDE = "--hidden-size 128 --ffn-hidden-size 256 --moe-ffn-hidden-size 64 --seq-length 64 --init-method-std 0.02"
LAYOUTS = [
    (f"{GPT} {layout(tp=2, pp=2, sp=True)} {ZERO} --recompute-activations --tp-comm-overlap", 8),
    (f"{LLAMA} {layout(tp=4)} --qk-layernorm --recompute-granularity full", 4),
    (f"{LLAMA} {NO_DROPOUT} {layout(cp=2)} {PACKED} --window-size 20,0", 2),
    (f"{LLAMA} {NO_DROPOUT} {layout(pp=2)} --pipeline-schedule interleaved", 2),
    (f"{LLAMA} {NO_DROPOUT} {layout(pp=2)} --pipeline-schedule gpipe --lora-rank 8", 4),
    (f"{MOE} {layout(pp=2, ep=2, etp=2)} --pipeline-schedule zero-bubble --moe-router-topk 4", 8),
    (f"{LLAMA} {NO_DROPOUT} {layout(cp=4)} --cp-comm-type p2p a2a p2p", 4),
    (f"{LLAMA} {NO_DROPOUT} {layout(cp=4)} --cp-comm-type p2p a2a p2p {PACKED} --window-size 20,0", 4),
    (f"{GPT} {layout(pp=2)} --pipeline-schedule zero-bubble-v", 2),
    (f"{LLAMA} {ZERO} --optimizer-cpu-offload --cpu-offloading-num-layers 2", 2),
]
NAMES = ["tp pp dp", "tp above kv", "cp packed", "interleaved", "gpipe lora", "moe zero-bubble", "ring", "ring packed"]
NAMES += ["V", "offload"]


@pytest.mark.parametrize(("flags", "world_size"), LAYOUTS, ids=NAMES)
def test_a_layout_matches_one_process_in_fp32(flags, world_size):
    options = {"dtype": torch.float32, "tolerance": 1e-4, "device": "cuda", "steps": 2}
    assert assert_matches_single_process(f"{flags} {WIDE} --optimizer sgd", world_size, **options) < 1e-4


@pytest.mark.parametrize(("flags", "world_size"), LAYOUTS, ids=NAMES)
def test_a_layout_in_bf16_follows_the_cpu(flags, world_size):
    def step(precision):
        engine = Engine(jobs.job(flags, WIDE, "--attention-dropout 0", dtype=precision))
        result = engine.compute_gradients(jobs.batch(length=64))
        return result.loss, result.grad_norm

    expected = run_ranks(lambda _: step("float32"), world_size)[0]
    assert run_ranks(lambda _: step("bfloat16"), world_size, device="cuda")[0] == pytest.approx(expected, rel=3e-2)


def test_a_dense_step_never_waits_for_the_gpu():
    engine = Engine(jobs.job(LLAMA, WIDE, dtype="bfloat16"), context=ParallelContext(device=torch.device("cuda", 0)))
    batch = engine.load_batch(jobs.batch(length=64))
    engine.train_step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = engine.train_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not result.skipped


def test_compiled_layers_give_the_eager_gradient_norm():
    def norm(*flags):
        job = jobs.job(LLAMA, WIDE, "--attention-dropout 0", *flags, dtype="bfloat16")
        engine = Engine(job, context=ParallelContext(device=torch.device("cuda", 0)))
        return engine.compute_gradients(jobs.batch(length=64)).grad_norm

    assert norm("--compile") == pytest.approx(norm(), rel=3e-2)
