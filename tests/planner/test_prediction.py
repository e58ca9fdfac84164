from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.planner import published_runs
from megatron_lite.comm import ParallelContext
from megatron_lite.planner import load_hardware, predict
from megatron_lite.sizing.memory import LiveBytes
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, PLUGINS, ZERO, layout

SIZE = """--hidden-size 128 --ffn-hidden-size 256 --moe-ffn-hidden-size 96 --seq-length 64 --micro-batch-size 2
    --num-layers 4 --ddp-bucket-size 50000 --init-method-std 0.02 --max-position-embeddings 64"""
FLASH, SELECTIVE = "--attention-dropout 0", "--recompute-granularity selective --recompute-modules"
BY_LAYER = "--window-attn-skip-freq 2 --no-rope-freq 3 --window-rotary-base 50"
MULTIPLIERS = "--residual-multiplier 0.5 --embedding-multiplier 3 --logit-multiplier 0.5"
MIXED = f"{PLUGINS} --mixer convolution gated_attention value_norm attention --feed-forward bilinear mlp mlp bilinear"
LAYOUTS = [
    (MOE, f"{FLASH} --optimizer muon --freeze embedding.* decoder.layers.0.* *.experts.1.*", 1),
    (LLAMA, f"{layout(pp=2)} {FLASH} --optimizer muon --freeze decoder.layers.[01].*.linear_proj.* *.key.*", 2),
    (GPT, "", 1),
    (GPT, f"{FLASH} --bf16 --fp32-residual-connection {ZERO}", 2),
    (GPT, f"{layout(tp=2)} --recompute-activations", 2),
    (GPT, f"{layout(tp=2, pp=2, sp=True)} {ZERO} --fp16", 8),
    (GPT, f"{layout(tp=2)} --recompute-granularity full --distribute-saved-activations", 2),
    (GPT, f"{layout(cp=2)} {FLASH} --optimizer sgd", 2),
    (LLAMA, NO_DROPOUT, 1),
    (LLAMA, f"{layout(tp=4, sp=True)} {FLASH} --tp-comm-overlap", 4),
    (LLAMA, f"{layout(pp=2)} --pipeline-schedule interleaved --qk-layernorm {FLASH}", 2),
    (LLAMA, f"{layout(pp=3)} --pipeline-schedule zero-bubble {SELECTIVE} layernorm mlp_act core_attn", 3),
    (LLAMA, f"{layout(tp=2, cp=2, sp=True)} {ZERO} {FLASH} --bf16", 4),
    (LLAMA, "--recompute-granularity full --recompute-num-layers 3", 1),
    (LLAMA, f"{layout(pp=2)} --recompute-granularity full --recompute-method block --recompute-num-layers 1", 2),
    (LLAMA, f"{SELECTIVE} mlp {FLASH}", 1),
    (LLAMA, f"--lora-rank 2 {FLASH} {ZERO}", 2),
    (GPT, f"{layout(tp=2, pp=2, sp=True)} {FLASH} --mtp-num-layers 2 --bf16 --fp32-residual-connection", 4),
    (LLAMA, f"{layout(tp=2)} --mtp-num-layers 1 --recompute-granularity full --distribute-saved-activations", 2),
    (MOE, f"{layout(pp=2, ep=2)} {FLASH} {ZERO} --mtp-num-layers 1", 4),
    (MOE, FLASH, 1),
    (MOE, f"{layout(ep=2)} {ZERO} --moe-aux-loss-coeff 0.1 --moe-router-enable-expert-bias", 2),
    (MOE, f"{layout(tp=2, ep=2, etp=1, sp=True)} {FLASH} --bf16", 2),
    (MOE, f"{layout(tp=2, ep=2)} {FLASH} --moe-shared-expert-intermediate-size 64", 4),
    (MOE, f"{layout(pp=2, ep=2)} --moe-layer-freq 2 {SELECTIVE} moe_act layernorm {ZERO}", 4),
    (MOE, f"{layout(cp=2, ep=2)} {FLASH} {SELECTIVE} moe", 2),
    (MOE, f"{layout(ep=4)} --recompute-granularity full --global-batch-size 8", 4),
    (LLAMA, f"{layout(tp=2, sp=True)} {FLASH} --norm-placement sandwich --window-size 7,0 {BY_LAYER}", 2),
    (LLAMA, f"{layout(tp=2)} {FLASH} --norm-placement post --qk-layernorm --qk-norm-across-heads --bf16", 2),
    (LLAMA, f"{layout(cp=2)} {FLASH} --attn-logit-softcapping 9 --final-logit-softcapping 9 {MULTIPLIERS}", 2),
    (MOE, f"{layout(ep=2)} {FLASH} --moe-shared-expert-intermediate-size 64 --moe-shared-expert-gate", 2),
    (LLAMA, f"{layout(tp=2, pp=2, sp=True)} {FLASH} {MIXED} {SELECTIVE} layernorm core_attn", 4),
    (LLAMA, f"{layout(cp=2)} {FLASH} {MIXED} --lora-rank 2", 2),
    (GPT, f"{layout(pp=2)} {FLASH} {ZERO} --pipeline-schedule zero-bubble-v --mtp-num-layers 1", 4),
    (LLAMA, f"{layout(pp=2)} {FLASH} --bf16 --optimizer-cpu-offload --cpu-offloading-num-layers 1", 2),
    (LLAMA, f"{FLASH} {SELECTIVE} layernorm mlp_act core_attn --cpu-offloading-num-layers 9", 1),
    (LLAMA, f"{FLASH} --recompute-granularity full --cpu-offloading-num-layers 2", 1),
    (MOE, f"{layout(ep=2)} {FLASH} --bf16 --optimizer-cpu-offload --cpu-offloading-num-layers 2", 2),
    (LLAMA, f"{FLASH} {jobs.ZERO_3} --bf16 --mtp-num-layers 1", 2),
    (GPT, f"{layout(tp=2, pp=2, sp=True)} {FLASH} {jobs.ZERO_2} --bf16", 8),
    (
        MOE,
        f"{layout(ep=2)} {jobs.ZERO_3} --num-distributed-optimizer-instances 2 --lora-rank 2 --micro-batch-size 1",
        4,
    ),
]


def count_bytes(engine):
    """The rank's state, and what a real forward pass through each of its stages leaves alive."""
    size = engine.job.training.global_batch_size
    passes, saved = engine.passes(engine.load_batch(jobs.batch(size, length=64))), {}
    for stage in engine.plan.stages_of(engine.context.coordinates.pp):
        with LiveBytes() as live:
            output = passes.forward(stage, 0, passes.new_buffer().normal_().requires_grad_() if stage else None)
            saved[stage] = live.current - output.nbytes
    return engine.state.bytes_held(), saved


@pytest.mark.parametrize(("model", "flags", "ranks"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_state_is_exact_and_activations_are_within_five_percent(model, flags, ranks):
    job = jobs.job(model, SIZE, flags, dtype=None)
    plan = predict(job, ranks, changed_hardware(device="cpu"))
    # On fake groups, since the strict ones keep copies of what is in flight.
    for stage in range(plan.layout.pp):
        state, saved = count_bytes(
            Engine(job, context=ParallelContext.fake(plan.layout, plan.layout.rank_at(pp=stage)))
        )
        assert plan.memory[stage][:3] == state
        assert {index: plan.activation_bytes[index] for index in saved} == pytest.approx(saved, rel=0.05)


def changed_hardware(**values):
    return replace(load_hardware("h100-sxm"), **values)


def test_published_runs_are_predicted_within_seven_percent():
    assert fmean(abs(predicted / real - 1) for real, predicted in published_runs().values()) < 0.07


def test_a_slow_network_costs_time_only_where_traffic_crosses_nodes():
    job = jobs.job("--preset llama3-8b --bf16 --global-batch-size 64", layout(tp=8, sp=True), dtype=None)
    fast, slow = (
        {gpus: predict(job, gpus, changed_hardware(inter_node_gb_per_s=speed)) for gpus in (8, 16)} for speed in (50, 1)
    )
    assert fast[8].iteration_time == slow[8].iteration_time
    assert fast[16].seconds_by_cause["TP"] == slow[16].seconds_by_cause["TP"]
    assert slow[16].seconds_by_cause["DP"] > 10 * fast[16].seconds_by_cause["DP"]


def test_a_long_step_is_extrapolated_to_what_the_simulator_gives(monkeypatch):
    job = jobs.job("--preset llama3-8b --bf16 --global-batch-size 50", layout(pp=4), dtype=None)
    short = predict(job, 4, "h100-sxm")
    monkeypatch.setattr("megatron_lite.planner.prediction._SIMULATED_ROUNDS", 100)
    whole = predict(job, 4, "h100-sxm")
    assert short.iteration_time == pytest.approx(whole.iteration_time, rel=0.02)
    assert short.memory == whole.memory


def test_a_small_layer_takes_as_long_as_the_host_needs_to_launch_it():
    def seconds_of_a_layer(*flags, ranks=1, **hardware):
        hardware = changed_hardware(host_dense_layer_us=3e3, host_moe_layer_us=9e3, host_collective_us=1e2, **hardware)
        plans = [
            predict(
                jobs.job(*flags, f"--num-layers {layers} --global-batch-size 1 --micro-batch-size 1"), ranks, hardware
            )
            for layers in (1, 2)
        ]
        one, two = (
            plan.iteration_time - plan.seconds_by_cause["optimizer"] - plan.seconds_by_cause.get("DP", 0)
            for plan in plans
        )
        return two - one

    assert seconds_of_a_layer(LLAMA) == pytest.approx(3e-3)
    assert seconds_of_a_layer(MOE) == pytest.approx(9e-3)
    assert seconds_of_a_layer(LLAMA, layout(tp=2, sp=True), ranks=2) == pytest.approx(3e-3 + 10 * 1e-4)
    assert seconds_of_a_layer(LLAMA, device="cpu") < 1e-3
    large = jobs.job("--preset llama3-8b --bf16", dtype=None)
    assert "host" not in predict(large, 1, "h100-sxm").seconds_by_cause


def test_room_is_left_for_uneven_loads_only_where_ranks_share_out_the_experts():
    def surplus(ep):
        job = jobs.job("--preset mixtral-8x7b --bf16", layout(ep=ep), dtype=None)
        plan = predict(job, 8, "h100-sxm")
        return plan.memory[0].activations / plan.activation_bytes[0]

    assert surplus(ep=1) == 1
    assert 1.15 < surplus(ep=8) < 1.25


@pytest.mark.parametrize(
    "frozen",
    ["*.mlp.*", "*.key.*", "output_layer.*", "embedding.* decoder.layers.[01].*", "embedding.* decoder.layers.*"],
)
def test_freezing_saves_the_time_of_the_products_that_the_engine_leaves_out(frozen):
    """On hardware where nothing but products takes time."""
    instant = changed_hardware(kernel_latency_us=0, memory_gb_per_s=1e15, device="cpu")

    def seconds_and_flops(flags):
        job = jobs.job(LLAMA, FLASH, "--global-batch-size 1", flags, dtype=None)
        engine = Engine(job)
        products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=products) as counter:
            engine.compute_gradients(jobs.batch(1))
        flops = counter.get_flop_counts()["Global"]
        linear = sum(flops.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_))
        return predict(job, 1, instant).seconds_by_cause["GEMMs"], linear

    all_seconds, all_flops = seconds_and_flops("")
    seconds, flops = seconds_and_flops(f"--freeze {frozen}")
    assert seconds / all_seconds == pytest.approx(flops / all_flops, abs=0.02)


def test_attention_gains_nothing_from_fewer_heads_once_multiprocessors_are_idle():
    def seconds(tp):
        job = jobs.job("--preset llama2-7b --bf16", layout(tp=tp, sp=True), dtype=None)
        return predict(job, tp, "h100-sxm").seconds_by_cause["attention"]

    assert seconds(tp=2) == pytest.approx(seconds(tp=1) / 2, rel=0.02)
    assert seconds(tp=32) == pytest.approx(seconds(tp=16), rel=0.03)
