"""Each formula, of FLOPs or of the planner's, against a measurement of the module that it stands for."""

from dataclasses import fields, replace

import pytest

from megatron_lite.architecture.flops import branch_flops
from megatron_lite.architecture.kinds.mlp import MLPSpec
from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.registry import all_kinds
from megatron_lite.measuring.sublayer import measure_flops
from megatron_lite.planner import load_hardware
from megatron_lite.planner.formulas import formula_for, mlp
from megatron_lite.planner.measured import Measured
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import Timing
from tests import jobs
from tests.jobs import GPT, GPT_OSS, LATENT, LLAMA, MOE, layout

LLAMA_8B = "--preset llama3-8b --num-layers 1 --bf16"
MIXTRAL = "--preset mixtral-8x7b --num-layers 1 --bf16"
SHARED = "--moe-shared-expert-intermediate-size 4096"
FINE_GRAINED = "--num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
DEFERRED = "--pipeline-schedule zero-bubble"


def timing_of(*flags, device="cuda"):
    job = jobs.job(*flags, dtype=None)
    shapes = Shapes.of(job.model, job.training.seq_length, job.training.micro_batch_size, device)
    return Timing(shapes, replace(load_hardware("h100-sxm"), device=device))


def branches_of(timing):
    return model_spec(timing.shapes.model).distinct_branches


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA_8B} --micro-batch-size 2 {DEFERRED}",
        f"{LLAMA_8B} {layout(tp=4)} --qk-layernorm --window-size 1023,0",
        f"{LLAMA_8B} {layout(tp=4, sp=True)} --tp-comm-overlap",
        f"{LLAMA_8B} {layout(tp=16, sp=True)} {DEFERRED}",
        f"{LLAMA_8B} {layout(cp=4)} {SELECTIVE} core_attn layernorm mlp_act",
        f"{LLAMA_8B} {layout(cp=4)} --cp-comm-type p2p",
        f"{LLAMA_8B} {layout(tp=4, cp=4)} --cp-comm-type a2a",
        f"{LLAMA_8B} {layout(cp=4)} --cp-comm-type a2a {SELECTIVE} core_attn",
        "--preset gpt2 --bf16 --attention-backend unfused --micro-batch-size 16",
        f"{MIXTRAL} {layout(tp=2, ep=4, etp=2)} {SHARED} {DEFERRED}",
        f"{MIXTRAL} {layout(tp=2, ep=8, etp=1, sp=True)} {FINE_GRAINED} {SHARED} {SELECTIVE} moe_act shared_experts",
    ],
    ids=range(11),
)
def test_the_planner_s_formulas_give_what_is_measured(flags):
    timing = timing_of(flags)
    shapes = timing.shapes
    kept_input = 0 if shapes.model.recomputes("layernorm") else shapes.input_bytes
    for branch in branches_of(timing):
        formula = formula_for(branch)(branch.sublayer, timing, kept_input)
        measured = Measured(branch, rough=False).costs(timing)
        assert formula.work.forward == pytest.approx(measured.work.forward, rel=0.05)
        assert formula.work.total == pytest.approx(measured.work.total, rel=0.05)
        assert formula.activations.saved == pytest.approx(measured.activations.saved, rel=0.01)
        assert formula.activations.surplus == pytest.approx(measured.activations.surplus, rel=0.01)
        assert formula.collectives == measured.collectives
        if DEFERRED in flags:
            assert formula.activations.deferred == pytest.approx(measured.activations.deferred, rel=0.03)
        # Each layer gets room for three whole inputs beside its sublayers' scratch.
        assert measured.activations.scratch <= formula.activations.scratch + 3 * shapes.whole_bytes


@pytest.mark.parametrize(
    ("flags", "launches"),
    [
        (f"{LLAMA_8B} --fp8-recipe blockwise", 12),
        (f"{LLAMA_8B} --fp8-recipe tensorwise", 28),
        (f"{MIXTRAL} --fp8-recipe blockwise", 110),
    ],
)
def test_fp8_costs_the_host_its_launches_by_formula_and_by_measurement(flags, launches):
    """The counts are the null GPU's. A measurement also takes the router's products for FP8."""

    def launches_of(*flags):
        timing = timing_of(*flags)
        formulas = sum(formula_for(branch)(branch.sublayer, timing, 0).host_us for branch in branches_of(timing))
        measured = sum(Measured(branch, rough=True).costs(timing).host_us for branch in branches_of(timing))
        return formulas / timing.hardware.host_kernel_us, measured / timing.hardware.host_kernel_us

    plain = launches_of(flags.split(" --fp8")[0])
    in_fp8 = launches_of(flags, "--fp8-format e4m3")
    assert in_fp8[0] - plain[0] == pytest.approx(launches)
    assert in_fp8[1] - plain[1] == pytest.approx(launches, rel=0.03)


def test_a_measurement_sees_what_latent_attention_spares():
    def costs(*flags):
        timing = timing_of("--preset deepseek-v3 --bf16", *flags)
        return Measured(branches_of(timing)[0], rough=False).costs(timing)

    heads = 4096 * 128 * (192 + 192 + 128) * 2
    spared = costs().activations.saved - costs(SELECTIVE, "mla_up_proj").activations.saved
    assert spared == pytest.approx(heads, rel=0.01)
    split = costs(layout(cp=4))
    assert split.collectives == (1, 1)
    assert split.work.causes["CP"] < split.work.total / 50


EXACT_FLOPS = [
    GPT,
    f"{LLAMA} --window-size 3,0 --window-attn-skip-freq 2 --attention-output-gate",
    f"{MOE} --moe-shared-expert-intermediate-size 12 --moe-shared-expert-gate",
    f"{MOE} --lora-rank 2",
    GPT_OSS,
    f"{LLAMA} --multi-latent-attention {LATENT} --q-lora-rank 6 --num-query-groups 4",
]


@pytest.mark.parametrize("flags", EXACT_FLOPS, ids=range(len(EXACT_FLOPS)))
def test_the_flops_of_a_formula_are_those_of_its_module(flags):
    model = jobs.job(flags).model
    for branch in model_spec(model).distinct_branches:
        assert branch_flops(model, branch, 16) == measure_flops(model, branch, 16)


def test_the_delta_net_s_formula_leaves_out_only_the_work_of_its_chunks():
    model = jobs.job("--preset qwen3-next-80b --num-layers 1").model
    mixer = model_spec(model).layers[0].mixer
    assert 1 < measure_flops(model, mixer, 128) / branch_flops(model, mixer, 128) < 1.15


def test_every_built_in_kind_s_flops_are_compared():
    compared = {kind.name for flags in EXACT_FLOPS for kind in jobs.job(flags).model.kinds()}
    assert compared | {"gated_delta_net"} == {kind.name for kind in all_kinds() if kind.built_in}


@pytest.mark.parametrize(
    ("flags", "measured"),
    [
        (LLAMA_8B, []),
        (f"{MIXTRAL} {SHARED}", []),
        ("--preset gpt2", []),
        (f"{LLAMA_8B} --attn-logit-softcapping 30", ["attention"]),
        (f"{LLAMA_8B} --qk-layernorm --qk-norm-across-heads", ["attention"]),
        (f"{LLAMA_8B} --softmax-type learnable", ["attention"]),
        (f"{LLAMA_8B} --attention-output-gate", ["attention"]),
        (f"{MIXTRAL} {SHARED} --moe-shared-expert-gate", ["moe"]),
        (f"{MIXTRAL} --activation-func-clamp-value 7", ["moe"]),
        (f"{MIXTRAL} --moe-router-num-groups 2 --moe-router-group-topk 1", ["moe"]),
        (f"{LLAMA_8B} --mixer gated_delta_net", ["gated_delta_net"]),
    ],
)
def test_only_what_a_formula_does_not_know_is_measured(flags, measured):
    branches = branches_of(timing_of(flags))
    assert [branch.sublayer.kind for branch in branches if formula_for(branch) is None] == measured


def test_a_field_that_is_new_to_a_formula_is_measured_once_it_is_switched_on(monkeypatch):
    known = {entry.name for entry in fields(MLPSpec)} - {"gated"}
    monkeypatch.setitem(mlp.ANY_VALUE, MLPSpec, known)
    assert formula_for(branches_of(timing_of(GPT))[1]) is not None
    assert formula_for(branches_of(timing_of(LLAMA))[1]) is None


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA_8B} {layout(tp=2, cp=2, sp=True)} --attention-output-gate --micro-batch-size 4",
        f"{MIXTRAL} {layout(cp=2, ep=16)} {FINE_GRAINED} {SHARED} --micro-batch-size 2 {DEFERRED}",
    ],
    ids=["dense", "experts"],
)
def test_a_scaled_measurement_is_close_to_one_at_the_point_itself(flags):
    timing = timing_of(flags)
    for branch in branches_of(timing):
        rough = Measured(branch, rough=True).costs(timing)
        exact = Measured(branch, rough=False).costs(timing)
        assert rough.work.total == pytest.approx(exact.work.total, rel=0.02)
        assert rough.activations[:3] == pytest.approx(exact.activations[:3], rel=0.01)
