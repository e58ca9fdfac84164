"""The planner's memory and counts, against what the engine does on the null GPU."""

import os
from dataclasses import replace

import pytest
import torch

from megatron_lite import parallel_state
from megatron_lite.config import as_parsed, parse_job
from megatron_lite.engine.hardware import tune_process
from megatron_lite.planner import load_hardware, plan_job, predict
from megatron_lite.planner.layers import CostModel
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import Timing
from megatron_lite.sizing.calibration import measure_hardware
from megatron_lite.training import Engine
from null_gpu.engine import batch_for
from null_gpu.events import Launch, NcclCall, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import trace
from tests.cuda.jobs import BLOCKWISE_FP8, JOBS

GIB = 2**30
COMMON = "--bf16 --lr 1e-4 --train-iters 9"
SET_ASIDE_MIB = 3072
MORE_TOKENS = 1.25


def peaks_of(job):
    """Bytes allocated and reserved, with the allocator as the commands set it."""
    tune_process(deterministic=False)
    job.model.perform_initialization = False
    engine = Engine(job)
    engine.train_step(batch_for(engine))
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def run_stage(plan, stage, **role):
    """Further micro-batches than these only repeat the schedule's steady state."""
    layout, training = plan.layout, plan.job.training
    enough = 2 * layout.pp * training.micro_batch_size * layout.dp
    job = replace(plan.job, training=replace(training, global_batch_size=min(training.global_batch_size, enough)))
    role = Role(rank=layout.rank_at(pp=stage), world_size=layout.world_size, load=MORE_TOKENS, **role)
    return run_as(role, peaks_of, job)


@pytest.mark.parametrize(
    ("preset", "gpus", "batch"),
    [
        ("llama-tiny --vocab-size 256", 1, 512),
        ("gpt2", 1, 512),
        ("gpt2", 8, 512),
        ("gpt2-xl", 1, 512),
        ("gpt2-xl", 8, 512),
        ("llama2-7b", 2, 64),
        ("llama2-7b", 8, 128),
        ("llama2-7b", 64, 1024),
        ("llama3-8b", 4, 64),
        ("llama3-8b", 8, 128),
        ("llama3-8b", 64, 512),
        ("llama3-70b", 32, 64),
        ("llama3-70b", 64, 128),
        ("llama3-70b", 256, 512),
        ("mixtral-8x7b", 16, 64),
        ("mixtral-8x7b", 32, 128),
        ("mixtral-8x7b", 64, 256),
        ("gpt3-175b", 64, 128),
        ("gpt3-175b", 512, 1536),
    ],
)
def test_the_first_choice_fits_with_memory_set_aside_and_favoured_experts(preset, gpus, batch):
    (plan,) = plan_job(f"--preset {preset} {COMMON} --global-batch-size {batch}", gpus, top=1)
    assert plan.fits
    fullest = max(range(plan.layout.pp), key=lambda stage: sum(plan.memory[stage]))
    allocated, reserved = run_stage(plan, fullest, others_mib=SET_ASIDE_MIB)
    assert allocated == pytest.approx(plan.peak_memory_bytes, abs=1.5 * GIB)
    assert reserved < plan.peak_memory_bytes + 1.5 * GIB


TP4 = "--tensor-model-parallel-size 4"
SP = f"{TP4} --sequence-parallel"
EP4 = "--expert-model-parallel-size 4 --expert-tensor-parallel-size 1"


def host_times():
    world = parallel_state.get_world()
    return measure_hardware(world, repeats=1)


def test_measuring_a_gpu_times_its_host_apart_from_its_kernels():
    found, shipped = run_as(Role(), host_times), load_hardware("h100-sxm")
    assert found.kernel_latency_us == shipped.kernel_latency_us
    assert found.host_dense_layer_us != shipped.host_dense_layer_us
    assert found.memory_gib == pytest.approx(shipped.memory_gib, abs=0.5)


def job_of(flags, layers, microbatches=1):
    job = parse_job(f"--preset {flags} {COMMON} --num-layers {layers}".split()).job
    job.training.global_batch_size = microbatches * job.training.micro_batch_size * job.model.layout(4).dp
    return job


@pytest.mark.parametrize(
    "flags",
    [
        "llama3-8b --recompute-granularity full",
        f"llama3-8b {SP} --tp-comm-overlap",
        "llama3-8b --context-parallel-size 4 --seq-length 32768",
        "llama3-8b --context-parallel-size 4 --seq-length 32768 --cp-comm-type p2p a2a",
        "gpt2 --micro-batch-size 32 --attention-backend unfused",
        f"mixtral-8x7b {EP4} --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --hidden-size 2048",
    ],
)
def test_scratch_covers_what_is_needed_for_a_moment(flags):
    """With two layers, little else is uncertain."""
    plan = predict(job_of(flags, layers=2), 4, "h100-sxm")
    allocated, _ = run_stage(plan, 0)
    (memory,) = plan.memory
    assert -memory.scratch < allocated - sum(memory) < GIB / 4


def collectives_of_a_layer(flags):
    def of_a_step(layers):
        engine = Engine(job_of(flags, layers))
        batch = batch_for(engine)
        calls = of_type(trace(lambda: engine.compute_gradients(batch)), NcclCall)
        buckets = [bucket for bucket in engine.optimizer.buckets if bucket.group.size() > 1]
        return len({call.launch for call in calls}) - len(buckets)

    return of_a_step(2) - of_a_step(1)


@pytest.mark.parametrize(
    "flags",
    [
        f"llama3-8b {TP4}",
        f"llama3-8b {SP}",
        f"llama3-8b {SP} --tp-comm-overlap",
        "llama3-8b --context-parallel-size 4",
        "llama3-8b --context-parallel-size 4 --cp-comm-type p2p",
        f"mixtral-8x7b {SP} {EP4} --moe-router-load-balancing-type none",
        f"llama3-8b {SP} --qk-layernorm --qk-norm-across-heads",
    ],
)
def test_the_host_floor_counts_a_layers_collectives(flags):
    job = job_of(flags, layers=1)
    timing = Timing(Shapes.of(job.model, job.training.seq_length, 1, "cuda"), load_hardware("h100-sxm"))
    counted = sum(CostModel(job.model).parts(timing)[0].collectives)
    assert run_as(Role(world_size=4), collectives_of_a_layer, flags) == counted


def launches_of_a_layer(flags):
    """For each further micro-batch, so without what a step does once."""

    def of_a_step(layers, microbatches):
        job = job_of(flags, layers)
        job.training.global_batch_size = microbatches
        job.model.perform_initialization = False
        engine = Engine(job)
        batch = batch_for(engine)
        engine.compute_gradients(batch)
        return len(of_type(trace(lambda: engine.compute_gradients(batch)), Launch))

    return of_a_step(2, 2) - of_a_step(2, 1) - of_a_step(1, 2) + of_a_step(1, 1)


def test_the_host_floor_counts_the_launches_of_fp8():
    hardware = load_hardware("h100-sxm")

    def beyond_the_counted(fp8):
        flags = f"llama3-8b --seq-length 512 --vocab-size 1024 {fp8}"
        model = job_of(flags, layers=1).model
        layer = CostModel(model).parts(Timing(Shapes.of(model, 512, 1, "cuda"), hardware))[0]
        return run_as(Role(), launches_of_a_layer, flags) - layer.host_us / hardware.host_kernel_us

    assert beyond_the_counted(BLOCKWISE_FP8) == pytest.approx(beyond_the_counted(""))


def saved_by_a_forward_pass(flags):
    job = as_parsed(flags).job
    job.model.perform_initialization = False
    engine = Engine(job)
    batch = engine.load_batch(batch_for(engine))
    engine.passes(batch).forward(0, 0, None)  # The libraries allocate their workspaces once.
    passes = engine.passes(batch)
    before = torch.cuda.memory_allocated()
    output = passes.forward(0, 0, None)
    return torch.cuda.memory_allocated() - before - output.nbytes


@pytest.mark.parametrize("name", ["plug-in-sp", "plug-ins-cp", "gemma-like", "olmo-like-tp", "delta-net"])
def test_activations_of_measured_layers_are_the_gpu_s(name):
    job = JOBS[name]
    plan = predict(job.config, job.world_size or 1, "h100-sxm")
    saved = run_as(Role(world_size=job.world_size), saved_by_a_forward_pass, job.flags)
    assert plan.activation_bytes[0] == pytest.approx(saved, rel=0.05)


def segments_expand(variables):
    os.environ.update(variables)
    tune_process(deterministic=False)
    kept = torch.empty(2**22, device="cuda")
    (segment,) = [each for each in torch.cuda.memory_snapshot() if each["allocated_size"] == kept.nbytes]
    return segment["is_expandable"]


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_commands_expand_segments_unless_the_user_has_configured_the_allocator(variable):
    variables = {variable: "max_split_size_mb:512"} if variable else {}
    assert run_as(Role(), segments_expand, variables) == (variable is None)
