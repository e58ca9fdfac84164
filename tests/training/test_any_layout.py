"""The promise itself: generated layouts match one process to 1e-9 in float64, with dropout on.

LAYOUT_EXAMPLES sets how many each shard draws; `make test-layouts` draws many more than the default.
"""

import os

import pytest
from hypothesis import given, note, seed, settings
from hypothesis import strategies as st

from megatron_lite.config import plan_pipeline
from megatron_lite.schedule import SCHEDULES
from megatron_lite.testing import assert_matches_single_process
from tests import jobs

EXAMPLES = int(os.environ.get("LAYOUT_EXAMPLES", 6))
MAX_RANKS = 16

RECOMPUTE = [
    "",
    "--recompute-activations",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
    "--recompute-granularity full --distribute-saved-activations",
    "--recompute-activations --recompute-modules layernorm mlp_act moe_act",
    "--recompute-activations --recompute-modules mlp moe",
    "--recompute-activations --recompute-modules core_attn layernorm mlp shared_experts",
    "--recompute-activations --recompute-modules layernorm moe",
    "--recompute-activations --recompute-modules mla_up_proj layernorm",
    "--recompute-activations --recompute-modules layernorm gdn",
    "--recompute-activations --recompute-modules core_attn gdn_norm_out",
]
MODEL_SWITCHES = [
    "--qk-layernorm",
    "--add-qkv-bias",
    "--apply-layernorm-1p",
    "--label-smoothing 0.1",
    "--window-size 5,0",
    "--attention-dropout 0",
    "--optimizer sgd",
    "--clip-grad 0.01",
    "--decoupled-lr 3e-3",
    "--group-query-attention --num-query-groups 1",
    "--no-overlap-grad-reduce",
    "--lora-rank 3",
    "--tp-comm-overlap",
    jobs.PACKED,
    jobs.ZERO,
    "--pipeline-late-receives",
]
OPTIMIZER_SWITCHES = [
    "--optimizer muon --muon-nesterov",
    "--use-mup --mup-base-hidden-size 8",
    "--freeze embedding.* decoder.layers.0.*",
    "--freeze *norm*.weight",
    "--qk-layernorm --apply-wd-to-qk-layernorm",
    "--param-group decoder.layers.1.* lr_scale=0.5 weight_decay=0.2",
]
STRUCTURES = [
    "--norm-placement post",
    "--norm-placement sandwich",
    "--qk-layernorm --qk-norm-across-heads",
    "--window-size 3,0 --window-attn-skip-freq 2",
    "--position-embedding-type rope --no-rope-freq 2",
    "--position-embedding-type rope --window-size 6,0 --window-attn-skip-freq 3 --window-rotary-base 50",
    "--position-embedding-type rope --kv-channels 4 --rope-scaling-type longrope --longrope-short-factors 1 1.5 "
    "--longrope-long-factors 2 5 --rope-original-max-position-embeddings 12",
    "--scale-embeddings --softmax-scale 0.3",
    "--embedding-multiplier 3 --residual-multiplier 0.4 --logit-multiplier 0.6",
    "--final-logit-softcapping 2",
    "--attn-logit-softcapping 1.5",
    "--attention-output-gate",
    "--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.5",
]
# A layer's mixer is any of these, with the flags that it needs.
MIXERS = {
    "attention": "",
    "gated_attention": "",
    "value_norm": "",
    "convolution": "",
    "gated_delta_net": jobs.DELTA_NET,
    "latent_attention": f"{jobs.LATENT} --q-lora-rank 9",
}
MOE_SWITCHES = [
    "--moe-layer-freq 2",
    "--moe-router-pre-softmax",
    "--moe-router-score-function sigmoid",
    "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05",
    "--moe-shared-expert-intermediate-size 8",
    "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate",
    "--moe-aux-loss-coeff 1",
    "--moe-z-loss-coeff 0.1",
    "--add-router-bias",
    "--moe-router-force-load-balancing",
    "--moe-router-load-balancing-type aux_loss",
    "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1",
    "--moe-router-topk 3",
    "--num-experts 12 --moe-router-num-groups 3 --moe-router-group-topk 2 --moe-router-group-score-topk 2",
]


def draw_optimizer(random, mixers, moe):
    flags = [switch for switch in OPTIMIZER_SWITCHES if random.random() < 0.3]
    if "attention" in mixers and random.random() < 0.3:
        flags.append("--freeze *.key.*")
    if moe and random.random() < 0.3:
        flags.append("--freeze *.experts.[01].*")
    if random.random() < 0.2:  # It skips the second step if that has the larger norm.
        flags.append("--spike-factor 1.001 --spike-window 1")
    return flags


def draw_objective(random, flags, teachers):
    """Some of the `flags` belong to the cross-entropy, and only what keeps that can go with them."""
    keeps_cross_entropy = any("--mtp-num-layers" in flag or "--label-smoothing" in flag for flag in flags)
    teacher = f"--teacher-checkpoint {teachers / random.choice(list(jobs.TEACHERS))} --distill-temperature 2"
    choices = [
        "",
        "--z-loss-coeff 0.1",
        f"--objective distill {teacher} --distill-alpha {0.6 if keeps_cross_entropy else 1}",
    ]
    if not keeps_cross_entropy:
        choices += ["--objective dpo --dpo-beta 0.5", "--objective reward"]
    return random.choice(choices)


def draw_pipeline_layout(random, model, pp):
    """Any stage may have any of the layers, or none."""
    stages = [""] * len(plan_pipeline(model, pp).stages)
    for _ in range(model.num_layers):
        stages[random.randrange(len(stages))] += "t"
    return f"--pipeline-model-parallel-layout E{'|'.join(stages)}m*{model.mtp_num_layers or 0}L"


def draw_job(random, moe, teachers=None):
    """Uniform draws: hypothesis's own strategies favour the first choice, which is no parallelism."""
    while True:
        tp, cp, dp, pp = (random.choice(sizes) for sizes in ([1, 2, 4], [1, 1, 2, 4], [1, 2, 3], [1, 2, 3, 4]))
        if 1 < tp * cp * dp * pp <= MAX_RANKS:
            break
    grids = [(ep, etp) for ep in (1, 2, 4) for etp in (1, 2, 4) if (tp * cp * dp) % (ep * etp) == 0]
    ep, etp = random.choice(grids) if moe else (1, tp)
    micro_batch, layers = random.choice([1, 2]), random.choice([2, 3, 5])
    flags = [
        random.choice([jobs.GPT, jobs.LLAMA]),
        jobs.layout(tp, pp, cp, ep, etp, sp=random.random() < 0.5),
        f"--num-layers {layers} --micro-batch-size {micro_batch}",
        f"--global-batch-size {micro_batch * dp * random.choice([1, 2, 3, 5])}",
        f"--pipeline-schedule {random.choice(list(SCHEDULES))}",
        random.choice(RECOMPUTE),
        *(switch for switch in MODEL_SWITCHES if random.random() < 0.4),
        *(structure for structure in STRUCTURES if random.random() < 0.2),
    ]
    mixers = ["attention"]
    if random.random() < 0.6:
        mixers = random.choices(list(MIXERS), k=layers)
        flags += [jobs.PLUGINS, "--mixer", *mixers, *(MIXERS[name] for name in mixers)]
        if "gated_delta_net" in mixers and (tp * cp > 4 or random.random() < 0.3):
            flags.append("--linear-cp-mode chunkwise")
        if not moe:
            flags += ["--feed-forward", *random.choices(["mlp", "bilinear"], k=layers)]
    if "attention" in mixers:
        flags += ["--softmax-type", random.choice(["vanilla", "vanilla", "learnable", "off-by-one"])]
    if moe:
        flags += ["--num-experts 4 --moe-ffn-hidden-size 8", *(s for s in MOE_SWITCHES if random.random() < 0.5)]
    if random.random() < 0.3:
        flags.append(f"--mtp-num-layers {random.choice([1, 2])} --mtp-loss-scaling-factor 0.7")
    if random.random() < 0.6:
        flags.append(random.choice([jobs.ZERO_2, jobs.ZERO_3, jobs.ZERO_3]))
    if {jobs.ZERO, jobs.ZERO_2, jobs.ZERO_3} & set(flags) and random.random() < 0.4:
        divisors = [count for count in range(1, cp * dp + 1) if cp * dp % count == 0]
        flags.append(f"--num-distributed-optimizer-instances {random.choice(divisors)}")
    if cp > 1 and set(mixers) - {"convolution", "gated_delta_net"}:
        comm_types = ["all_gather", "p2p", "p2p"] if tp * cp > 4 else ["all_gather", "p2p", "a2a", "a2a"]
        flags += ["--cp-comm-type", *random.choices(comm_types, k=random.choice([1, layers]))]
    flags += draw_optimizer(random, mixers, moe)
    if random.random() < 0.4:
        flags.append(f"--optimizer-cpu-offload --optimizer-offload-fraction {random.choice([1, 1, 0.5])}")
    if random.random() < 0.3:
        flags.append(draw_pipeline_layout(random, jobs.job(*flags).model, pp))
    model = jobs.job(*flags).model
    longest_stage = max(map(len, plan_pipeline(model, pp).stages))
    if longest_stage > (model.recompute_num_layers or 1) and random.random() < 0.6:
        flags.append(f"--cpu-offloading-num-layers {random.choice([1, 2, 4])}")
    if teachers is not None:
        flags.append(draw_objective(random, flags, teachers))
    return " ".join(" ".join(flags).split()), tp * cp * dp * pp


@pytest.mark.parametrize("shard", range(2))
@pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])
def test_a_generated_layout_matches_one_process(moe, shard, teachers):
    @seed(shard + 2 * moe)
    @settings(max_examples=EXAMPLES, phases=["generate"])
    @given(st.randoms(use_true_random=True))
    def check(random):
        flags, world_size = draw_job(random, moe, teachers)
        note(f"{world_size} ranks: {flags}")
        assert_matches_single_process(flags, world_size, steps=2)

    check()


def draw_fp8_job(random):
    """Blockwise FP8 promises the same rounding only where each rank holds whole tiles, so this model is wider."""
    while True:
        tp, cp, dp, pp = (random.choice([1, 2]) for _ in range(4))
        if 1 < tp * cp * dp * pp <= 8:
            break
    moe = random.random() < 0.5
    grids = [(ep, etp) for ep in (1, 2) for etp in (1, 2) if (tp * cp * dp) % (ep * etp) == 0]
    ep, etp = random.choice(grids) if moe else (1, tp)
    flags = [
        random.choice([jobs.GPT, jobs.LLAMA]),
        jobs.FP8_TILED,
        jobs.BLOCKWISE,
        jobs.FP8_EXPERTS if moe else "",
        jobs.layout(tp, pp, cp, ep, etp, sp=random.random() < 0.5),
        f"--micro-batch-size {random.choice([1, 2])} --pipeline-schedule {random.choice(list(SCHEDULES))}",
        random.choice(RECOMPUTE[:9]),
        random.choice(["", jobs.ZERO, jobs.ZERO_2, jobs.ZERO_3]),
        *(switch for switch in ("--lora-rank 3", "--tp-comm-overlap", "--qk-layernorm") if random.random() < 0.3),
    ]
    if cp > 1:
        flags += ["--cp-comm-type", random.choice(["all_gather", "p2p"])]
    return " ".join(" ".join(flags).split()), tp * cp * dp * pp


@seed(4)
@settings(max_examples=EXAMPLES // 2, phases=["generate"])
@given(st.randoms(use_true_random=True))
def test_a_generated_layout_matches_one_process_in_blockwise_fp8(random):
    flags, world_size = draw_fp8_job(random)
    note(f"{world_size} ranks: {flags}")
    assert_matches_single_process(flags, world_size, steps=2)
