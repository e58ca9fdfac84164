"""Small jobs with awkward sizes, shared by the tests."""

from pathlib import Path

import numpy as np

from megatron_lite.config import parse_job
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine

GPT = """--num-layers 3 --hidden-size 16 --num-attention-heads 4 --vocab-size 101 --seq-length 16
    --make-vocab-size-divisible-by 2 --init-method-std 0.2 --lr 1e-2 --global-batch-size 4 --ddp-bucket-size 700"""
LLAMA = f"""{GPT} --swiglu --ffn-hidden-size 24 --normalization RMSNorm --position-embedding-type rope
    --group-query-attention --num-query-groups 2 --disable-bias-linear --untie-embeddings-and-output-weights"""
MOE = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 8"
DELTA_NET = """--linear-num-key-heads 4 --linear-num-value-heads 8 --linear-key-head-dim 3 --linear-value-head-dim 5
    --linear-conv-kernel-dim 4"""
GPT_OSS = f"""{GPT} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.6 --ffn-hidden-size 12
    --normalization RMSNorm --group-query-attention --num-query-groups 2 --softmax-type learnable --window-size 4,0
    --window-attn-skip-freq 2 --position-embedding-type rope --rope-scaling-type yarn --kv-channels 8
    --rope-original-max-position-embeddings 64 --no-yarn-correction-range-round-to-int
    --untie-embeddings-and-output-weights --num-experts 4 --add-router-bias"""
LATENT = "--kv-lora-rank 7 --qk-head-dim 5 --qk-pos-emb-head-dim 4 --v-head-dim 6"
# For distillation: of other sizes and kinds than any model above, with the same vocabulary.
TEACHERS = {
    "dense": f"{GPT} --num-layers 4 --hidden-size 32 --final-logit-softcapping 3",
    "moe": f"{MOE} --num-layers 2 --hidden-size 24 --num-experts 8",
}
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
ZERO = "--use-distributed-optimizer --overlap-param-gather"
ZERO_2 = "--data-parallel-sharding-strategy optim_grads"
ZERO_3 = "--data-parallel-sharding-strategy optim_grads_params"
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
BLOCKWISE = "--fp8-format e4m3 --fp8-recipe blockwise"
# Two ranks split each matrix into whole tiles.
FP8_TILED = """--num-layers 2 --hidden-size 144 --num-attention-heads 2 --num-query-groups 2 --kv-channels 128
    --ffn-hidden-size 256 --init-method-std 0.05 --seq-length 8 --global-batch-size 4 --micro-batch-size 1"""
FP8_EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 256 --moe-shared-expert-intermediate-size 256 --moe-layer-freq 2"
_TESTS = Path(__file__).parent
EXAMPLE_PLUGIN = _TESTS.parent / "examples/plugins/gated_attention.py"
PLUGINS = f"--plugin {EXAMPLE_PLUGIN} {_TESTS / 'plugins/layers.py'}"


def layout(tp=1, pp=1, cp=1, ep=1, etp=None, sp=False):
    flags = f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size {cp}"
    flags += f" --expert-model-parallel-size {ep} --expert-tensor-parallel-size {etp or tp}"
    return flags + " --sequence-parallel" * sp


def job(*flags, dtype="float64"):
    config = parse_job(" ".join(flags).split()).job
    if dtype:
        config.model.params_dtype = dtype
    return config


def batch(size=4, length=16, vocabulary=101, seed=0):
    ids = np.random.default_rng(seed).integers(vocabulary, size=(size, length + 1))
    return {"tokens": ids[:, :-1], "labels": ids[:, 1:]}


def on_engines(config, function, world_size=None):
    """`function(engine)` on every rank of the job's layout."""

    def rank(_):
        engine = Engine(config)
        result = function(engine)
        engine.synchronize()
        return result

    return run_ranks(rank, world_size or config.model.layout().world_size)
