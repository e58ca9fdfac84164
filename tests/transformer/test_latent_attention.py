"""Latent attention and group-limited routing under each layout. tests/convert compares them with `transformers`."""

import re

import pytest
import torch

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig, parse_job, validate_job, validate_model
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.transformer import ParallelTransformerLayer
from megatron_lite.transformer.moe import MoELayer
from tests import jobs

PLAIN = f"{jobs.LLAMA} --no-group-query-attention --num-layers 2 --multi-latent-attention {jobs.LATENT}"
MLA = f"{PLAIN} --q-lora-rank 9 --qk-layernorm --rotary-scaling-factor 4 --mscale-all-dim 0.7"
GROUPS = "--num-experts 12 --moe-ffn-hidden-size 8 --moe-router-num-groups 3 --moe-router-group-topk 2"
RECOMPUTE = "--recompute-activations --recompute-modules"


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(f"{MLA} {jobs.layout(tp=2)} --add-qkv-bias", id="latents are summed once without SP"),
        pytest.param(f"{MLA} {jobs.layout(tp=4, sp=True)} --add-qkv-bias {jobs.ZERO}", id="and once with SP"),
        pytest.param(f"{PLAIN} {jobs.layout(tp=2, sp=True)} {RECOMPUTE} layernorm mla_up_proj", id="no query latent"),
        pytest.param(f"{MLA} {jobs.layout(tp=2, cp=2, sp=True)} {jobs.PACKED} --micro-batch-size 2", id="CP, packed"),
        pytest.param(
            f"{MLA} {jobs.layout(cp=2)} {jobs.NO_DROPOUT} --v-head-dim 12 {RECOMPUTE} mla_up_proj",
            id="values wider than keys, fused",
        ),
        pytest.param(f"{MLA} {jobs.layout(tp=2, pp=2)} --pipeline-schedule zero-bubble --lora-rank 2", id="LoRA"),
        pytest.param(f"{MLA} {jobs.layout(tp=2, sp=True)} --lora-rank 2 {RECOMPUTE} core_attn", id="LoRA with SP"),
        pytest.param(f"{MLA} {GROUPS} {jobs.layout(tp=2, ep=2, etp=1)} --moe-aux-loss-coeff 1", id="groups"),
    ],
)
def test_a_layout_matches_one_process(flags):
    assert_matches_single_process(f"{flags} --global-batch-size 2", steps=2)


def saved_bytes(*flags):
    """Of one layer, on the first rank."""
    model = jobs.job(MLA, jobs.NO_DROPOUT, "--seq-length 64 --qk-head-dim 60 --v-head-dim 64", *flags)

    def measure(engine):
        (layer, *_) = (module for module in engine.model.modules() if isinstance(module, ParallelTransformerLayer))
        weights = {weight.untyped_storage().data_ptr() for weight in layer.parameters()}
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        x = torch.ones(64 // model.model.context_parallel_size, 1, 16, dtype=torch.float64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = layer(x)
        assert output.requires_grad
        return sum(size for address, size in sizes.items() if address not in weights)

    return jobs.on_engines(model, measure)[0]


def test_expanded_heads_are_not_saved_with_mla_up_proj_nor_for_other_ranks_tokens():
    whole, one_of_qkv = saved_bytes(), 64 * 4 * 64 * 8
    assert whole - saved_bytes(RECOMPUTE, "mla_up_proj") >= 3 * one_of_qkv - 64 * 4 * 8
    assert saved_bytes(jobs.layout(cp=4)) < whole / 4


@pytest.mark.parametrize(
    ("flags", "scored_by", "score"),
    [
        ("--moe-router-score-function sigmoid", 3, torch.sigmoid),
        ("--moe-router-score-function sigmoid --moe-router-group-score-topk 2", 2, torch.sigmoid),
        ("--moe-router-pre-softmax", 3, lambda logits: logits.softmax(-1)),
        ("", 3, lambda logits: logits),
    ],
)
def test_a_group_is_scored_as_megatron_does_unless_told_otherwise(flags, scored_by, score):
    layer = MoELayer(jobs.job(MLA, GROUPS, "--moe-router-topk 6", flags).model).eval()
    x = 3 * torch.randn(50, 1, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    _, chosen = layer.router(x, layer.frame_for(x))
    for scores, experts in zip(score(x[:, 0] @ layer.router.weight.T).tolist(), chosen[:, 0].tolist(), strict=True):
        totals = [sum(sorted(scores[start : start + 4])[-scored_by:]) for start in (0, 4, 8)]
        allowed = [expert for expert in range(12) if totals[expert // 4] > min(totals)]
        assert experts == sorted(allowed, key=lambda expert: -scores[expert])[:6]


def test_the_model_flags_of_a_megatron_script_for_deepseek_v3_make_the_preset():
    flags = """--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 --kv-channels 128
        --max-position-embeddings 4096 --position-embedding-type rope --rotary-base 10000 --rotary-percent 1.0
        --make-vocab-size-divisible-by 3232 --vocab-size 129280 --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
        --untie-embeddings-and-output-weights --disable-bias-linear --multi-latent-attention --qk-layernorm
        --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128
        --rope-type yarn --rotary-scaling-factor 40 --mscale 1.0 --mscale-all-dim 1.0 --num-experts 256
        --moe-layer-freq ([0]*3+[1]*58) --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048
        --moe-router-load-balancing-type seq_aux_loss --moe-router-topk 8 --moe-router-pre-softmax --moe-grouped-gemm
        --moe-aux-loss-coeff 1e-4 --moe-router-group-topk 4 --moe-router-num-groups 8 --moe-router-dtype fp32
        --moe-router-topk-scaling-factor 2.5 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
        --moe-router-bias-update-rate 1e-3 --moe-permute-fusion --moe-token-dispatcher-type alltoall
        --mtp-num-layers 1 --recompute-granularity selective --recompute-modules mlp moe mla_up_proj layernorm"""
    parsed = parse_job(flags.split())
    validate_model(parsed.job.model, Layout())
    assert model_spec(parsed.job.model) == model_spec(parse_job(["--preset", "deepseek-v3"]).job.model)
    assert any("--kv-channels has no effect" in notice for notice in parsed.notices)


def test_the_settings_in_python_make_the_model_that_the_flags_do():
    flags = "--num-layers 2 --hidden-size 10 --num-attention-heads 4 --multi-latent-attention --q-lora-rank 9"
    sizes = {"num_layers": 2, "hidden_size": 10, "num_attention_heads": 4}
    config = TransformerConfig(**sizes, multi_latent_attention=True, kind_settings={"q_lora_rank": 9})
    assert model_spec(config) == model_spec(parse_job(flags.split()).job.model)
    assert ParallelTransformerLayer(config)(torch.ones(3, 2, 10)).shape == (3, 2, 10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MLA} --qk-pos-emb-head-dim 3", "Make it even"),
        (f"{MLA} --group-query-attention", "Drop --group-query-attention"),
        (f"{MLA} --use-rope-scaling", "Use --rotary-scaling-factor"),
        (f"{MLA} --softmax-type learnable", "--softmax-type does not apply to latent attention"),
        (f"{PLAIN} --rope-type rope --rotary-scaling-factor 4", "has no effect with --rope-type rope"),
        (f"{PLAIN} --attention-latent-norm-epsilon 1e-6", "has no effect without --qk-layernorm"),
        (f"{MLA} --mixer attention", "--multi-latent-attention has no effect"),
        (f"{jobs.LLAMA} --q-lora-rank 4", "is a setting of the mixer latent_attention"),
        (f"{jobs.LLAMA} --rope-type yarn", "has no effect without --multi-latent-attention"),
        (f"{jobs.MOE} --moe-router-num-groups 2", "has no effect without --moe-router-group-topk"),
        (f"{MLA} {GROUPS} --num-experts 8", "--num-experts 8 is not divisible by --moe-router-num-groups 3"),
        (f"{MLA} {GROUPS} --moe-router-group-topk 4", "exceeds --moe-router-num-groups 3"),
        (f"{MLA} {GROUPS} --moe-router-topk 9", "exceeds the 8 experts"),
        (f"{MLA} {GROUPS} --moe-router-topk 1 --moe-router-pre-softmax", "Give --moe-router-group-score-topk"),
        (f"{MLA} {GROUPS} --moe-router-dtype fp64", "the supported values are fp32"),
    ],
)
def test_what_cannot_be_built_is_refused(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        validate_job(jobs.job(flags), None)
