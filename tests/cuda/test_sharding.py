"""ZeRO-3 at full size, against torchtitan's FSDP2 when it too frees a layer's weights after forward.

NCCL's bytes are those of the calls' whole buffers.
"""

import pytest
import torch

from megatron_lite.config import as_parsed
from megatron_lite.engine.hardware import tune_process
from megatron_lite.planner import predict
from megatron_lite.training import Engine
from null_gpu.engine import batch_for
from null_gpu.events import Gemm, NcclCall, count
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import trace
from tests.cuda.jobs import LLAMA, SET_ASIDE_MIB, ZERO_3

GIB = 2**30
COMMON = f"--bf16 --lr 1e-4 --train-iters 9 --hidden-dropout 0 --attention-dropout 0 {ZERO_3}"


def second_step(flags):
    tune_process(deterministic=False)
    job = as_parsed(flags).job
    job.model.perform_initialization = False
    engine = Engine(job)
    at_start = torch.cuda.max_memory_allocated() - sum(engine.state.bytes_held())
    batch = engine.load_batch(batch_for(engine))
    engine.train_step(batch)
    events = trace(lambda: engine.train_step(batch))
    return count(events), at_start, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def measure(flags, gpus):
    counts, at_start, allocated, reserved = run_as(Role(world_size=gpus, others_mib=SET_ASIDE_MIB), second_step, flags)
    planned = predict(as_parsed(flags).job, gpus, "h100-sxm").peak_memory_bytes
    assert counts.host_syncs == 0
    assert at_start < 4 * GIB
    assert planned == pytest.approx(allocated, rel=0.05)
    return counts, allocated, reserved, planned


def test_llama3_8b_fits_8_gpus_in_less_memory_and_traffic_than_torchtitan():
    counts, _, reserved, planned = measure(f"--preset llama3-8b {COMMON} --global-batch-size 16", 8)
    assert reserved <= 57 * GIB
    assert planned == pytest.approx(reserved, rel=0.05)
    assert counts.nccl_bytes <= 131e9


def test_llama3_70b_fits_32_gpus_in_less_memory_and_traffic_than_torchtitan():
    flags = f"--preset llama3-70b {COMMON} --global-batch-size 64 --recompute-granularity full"
    counts, allocated, _, _ = measure(flags, 32)
    assert allocated <= 53.9 * GIB
    assert counts.nccl_bytes <= 1133e9


def order_of_a_step(flags):
    """A letter for each gather, reduce-scatter and run of GEMMs, in the order of their launches."""
    engine = Engine(flags)
    batch = engine.load_batch(batch_for(engine))
    engine.train_step(batch)
    engine.synchronize()
    letters = ""
    for event in trace(lambda: engine.compute_gradients(batch)):
        if isinstance(event, NcclCall) and event.bytes > 2**20:
            letters += {"all_gather": "G", "reduce_scatter": "R"}[event.op]
        elif isinstance(event, Gemm) and not letters.endswith("."):
            letters += "."
    return letters


def test_gathers_start_a_layer_ahead_and_reductions_right_behind():
    order = run_as(Role(world_size=2), order_of_a_step, f"{LLAMA} {ZERO_3} --num-layers 3 --global-batch-size 2")
    # The head and the last layer stay for backward, which does not need the embedding.
    forward = "GGG.G.G."
    backward = "RG.RG.R.RR"
    assert order == forward + backward
