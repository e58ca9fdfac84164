"""`pretrain.py` runs three steps of each job. The null GPU itself fails a run that launches an invalid grid."""

from collections import Counter

import pytest

from megatron_lite.planner import predict
from null_gpu.events import Gemm, Kernel, ModuleLoad, count, of_type
from tests.cuda.budgets import launches_in, read_budgets
from tests.cuda.commands import waits
from tests.cuda.jobs import JOBS

GIB = 2**30
# By a part of their kernels' names.
ATTENTION = {"cudnnBackendExecute": "cuDNN", "flash_fwd": "FlashAttention", "fmha_cutlassF": "memory-efficient"}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_within_its_budgets(name, subtests):
    job = JOBS[name]
    run = job.run()
    step = run.third_step
    plan = predict(job.config, job.world_size or 1, "h100-sxm")
    stage = plan.layout.coordinates(job.rank).pp
    layers = [layer for chunk in plan.pipeline.stages_of(stage) for layer in plan.pipeline.stages[chunk]]
    model = job.config.model
    if len(plan.pipeline.stages) - 1 in plan.pipeline.stages_of(stage):
        layers += [model.num_layers - 1] * (model.mtp_num_layers or 0)

    with subtests.test("the host waits only for the step before, and in each forward of an MoE layer"):
        forwards = sum(map(model.is_moe_layer, layers)) * microbatches(job, plan)
        if model.recompute_granularity == "full" or model.recomputes("moe"):
            forwards *= 2
        assert Counter(waits(step)) == Counter({"step result": 1, "expert counts": forwards})

    with subtests.test("launches and NCCL calls"):
        budget = read_budgets().get(name)
        assert budget is not None, f"Run: python -m tests.cuda.budgets {name}"
        assert launches_in(step) <= budget["launches"]
        assert count(step).nccl_calls <= budget["nccl_calls"]

    with subtests.test("nothing is compiled after the second step"):
        assert not of_type(step, ModuleLoad)

    with subtests.test("products of 16-bit matrices can use the fastest kernels"):
        # A product with a vector, such as a shared expert's gate, has no use for tensor cores.
        of_matrices = [gemm for gemm in of_type(step, Gemm) if min(gemm.m, gemm.n, gemm.k) > 1]
        assert not [gemm for gemm in of_matrices if "16" in gemm.input_dtype and not gemm.aligned]

    if model.context_parallel_size == 1 and not job.config.data.reset_attention_mask:
        with subtests.test("the kernel of plain attention"):
            assert attention_kernels(step) == expected_attention(job.config)

    with subtests.test("reserved memory is what the planner predicts"):
        predicted = sum(plan.memory[stage]) / GIB
        reserved = run.peak_reserved_bytes / GIB
        # Half a GiB is for cuBLAS's workspaces and the allocator's rounding, which do not grow with the model.
        agrees = 0.85 * predicted <= reserved <= 1.05 * predicted + 0.5
        if name.partition("/")[0] in ("deepseek_v3", "gpt_oss_120b", "qwen3_next_80b"):
            agrees = abs(reserved - predicted) <= 0.05 * predicted
        assert agrees, f"{reserved:.2f} GiB were reserved, and {predicted:.2f} predicted."


def microbatches(job, plan):
    training = job.config.training
    return training.global_batch_size // (training.micro_batch_size * plan.layout.dp)


def attention_kernels(events):
    names = {kernel.name for kernel in of_type(events, Kernel)}
    return {library for part, library in ATTENTION.items() if any(part in name for name in names)}


def expected_attention(config):
    model = config.model
    if model.attn_logit_softcapping:
        return set()
    if model.dtype_name == "float32":
        return {"memory-efficient"}
    # Some of cuDNN's kernels resolve a dropout rate only to 1/16.
    if model.attention_dropout:
        return {"FlashAttention"}
    if config.objective.reads_pairs:  # A pair is two packed documents.
        return {"FlashAttention"}
    return {"cuDNN" if model.window_of(layer) is None else "FlashAttention" for layer in range(model.num_layers)}
