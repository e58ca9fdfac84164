"""Megatron-LM's flags, as its GPT-3, Llama and Mixtral example scripts combine them."""

import pytest

from megatron_lite.cli import main
from megatron_lite.config import parse_job
from megatron_lite.errors import ConfigError

GPT3 = """--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --max-position-embeddings 2048
    --attention-backend auto --micro-batch-size 1 --global-batch-size 1536 --rampup-batch-size 16 16 5859375
    --train-iters 500000 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --init-method-std 0.006 --clip-grad 1.0
    --fp16 --lr 6.0e-5 --lr-decay-style cosine --min-lr 6.0e-6 --lr-warmup-fraction .001 --lr-decay-iters 430000
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --data-path corpus --vocab-file vocab.json
    --merge-file merges.txt --split 949,50,1 --log-interval 100 --save-interval 10000 --eval-interval 1000
    --eval-iters 10"""
LLAMA = """--use-mcore-models --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --kv-channels 128 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --rotary-base 1000000 --rotary-percent 1.0 --attention-dropout 0.0
    --hidden-dropout 0.0 --swiglu --init-method-std 0.0134 --attention-backend fused --apply-layernorm-1p
    --untie-embeddings-and-output-weights --disable-bias-linear --micro-batch-size 1 --global-batch-size 128
    --train-samples 1953125000 --lr-decay-samples 1949218748 --lr-warmup-samples 3906252 --lr 0.00015 --min-lr 0.00001
    --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5 --lr-decay-style cosine --bf16 --grad-reduce-in-bf16
    --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc --empty-unused-memory-level 1
    --exit-duration-in-mins 235 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather
    --context-parallel-size 1 --sequence-parallel --mock-data --tokenizer-type NullTokenizer --vocab-size 128256
    --data-cache-path cache --tiktoken-pattern v2 --split '99,1,0' --no-create-attention-mask-in-dataloader
    --no-mmap-bin-files --num-workers 1 --log-throughput --profile --profile-step-start 4 --profile-step-end 6
    --ckpt-format torch_dist --distributed-timeout-minutes 60 --world-size 8"""
MIXTRAL = """--use-mcore-models --disable-bias-linear --seq-length 4096 --max-position-embeddings 32768 --num-layers 32
    --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --init-method-std 0.01 --normalization RMSNorm
    --position-embedding-type rope --swiglu --untie-embeddings-and-output-weights --group-query-attention
    --num-query-groups 8 --no-masked-softmax-fusion --no-position-embedding --rotary-base 1000000 --num-experts 8
    --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm
    --moe-token-dispatcher-type alltoall --overlap-param-gather --overlap-grad-reduce --tokenizer-type Llama2Tokenizer
    --tokenizer-model /nowhere/tokenizer.model --data-path corpus --split 99990,8,2 --global-batch-size 256 --lr 1e-4
    --train-iters 500000 --lr-decay-iters 320000 --lr-warmup-iters 500 --bf16 --pipeline-model-parallel-size 4
    --num-layers-per-virtual-pipeline-stage 8 --expert-model-parallel-size 8 --use-distributed-optimizer
    --sequence-parallel --no-load-optim --no-load-rng --wandb-project Mixtral --wandb-exp-name run"""
RELATIVES = """--norm-epsilon 1e-6 --squared-relu --add-qkv-bias --qk-layernorm --rotary-interleaved --use-rope-scaling
    --rope-scaling-factor 4 --seed 1 --use-cpu-initialization --exit-interval 1 --optimizer sgd --adam-eps 1e-6
    --lr-warmup-init 0 --accumulate-allreduce-grads-in-fp32 --loss-scale 1 --initial-loss-scale 1 --min-loss-scale 1
    --loss-scale-window 1 --hysteresis 1 --expert-tensor-parallel-size 1 --distributed-backend nccl
    --recompute-granularity full --recompute-method block --recompute-num-layers 1 --recompute-activations
    --distribute-saved-activations --moe-ffn-hidden-size 8 --moe-router-pre-softmax --moe-z-loss-coeff 1
    --dataloader-type cyclic --eod-mask-loss --reset-position-ids --reset-attention-mask --train-data-path a
    --make-vocab-size-divisible-by 64 --async-save --no-save-optim --no-save-rng --finetune --pretrained-checkpoint a
    --use-checkpoint-args --override-opt-param-scheduler --tensorboard-log-interval 2 --log-params-norm
    --transformer-impl transformer_engine --tp-comm-overlap --fp8-recipe tensorwise --fp8-margin 0"""


@pytest.mark.parametrize("flags", [GPT3, LLAMA, MIXTRAL], ids=["gpt3", "llama", "mixtral"])
def test_a_script_passes_a_dry_run_without_its_files(flags, tmp_path, capsys):
    folders = f"--save {tmp_path}/run --load {tmp_path}/run --tensorboard-dir {tmp_path}/board"
    assert main(["train", *f"{flags} {folders} --dry-run".split()]) == 0
    assert "The job is valid" in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


def test_their_close_relatives_are_accepted_with_one_notice():
    (notice,) = parse_job(RELATIVES.split()).notices
    assert "--fp8-margin" in notice


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router-load-balancing-type sinkhorn",
        "--moe-router-load-balancing-type seq_aux_loss global_aux_loss",
        "--moe-aux-loss-coeff 1e-4 1e-2",
        "--moe-expert-capacity-factor 1.5",
        "--tokenizer-type TikTokenizer",
        "--fp8-recipe delayed",
    ],
)
def test_what_we_do_not_do_is_refused_by_name(flags):
    with pytest.raises(ConfigError, match=flags.split()[0]):
        parse_job(flags.split())
