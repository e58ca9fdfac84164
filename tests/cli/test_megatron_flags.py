"""Megatron-LM's flags, as its example scripts combined them in August 2026."""

import pytest
import torch

from megatron_lite.cli import main
from megatron_lite.config import parse_job, validate_job
from megatron_lite.errors import ConfigError
from tests.jobs import GPT

GPT3 = """
    --adam-beta1 0.9 --adam-beta2 0.95 --attention-backend auto --clip-grad 1.0 --data-path a --eval-interval 1000
    --eval-iters 10 --fp16 --global-batch-size 1536 --hidden-size 12288 --init-method-std 0.006 --log-interval 100
    --lr 6.0e-5 --lr-decay-iters 430000 --lr-decay-style cosine --lr-warmup-fraction .001
    --max-position-embeddings 2048 --merge-file /nowhere/merges.txt --micro-batch-size 1 --min-lr 6.0e-6
    --num-attention-heads 96 --num-layers 96 --pipeline-model-parallel-size 16 --save-interval 10000
    --seq-length 2048 --split 949,50,1 --step-batch-size-schedule 0:16 2.4B:320 4.8B:624 7.2B:928 9.6B:1232 12B:1536
    --tensor-model-parallel-size 8 --train-iters 500000 --vocab-file /nowhere/vocab.json --weight-decay 0.1"""
LLAMA = """
    --adam-beta1 0.9 --adam-beta2 0.95 --apply-layernorm-1p --attention-backend fused --attention-dropout 0.0 --bf16
    --calculate-per-token-loss --ckpt-format torch_dist --clip-grad 1.0 --context-parallel-size 1
    --cross-entropy-loss-fusion --data-cache-path cache --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5
    --disable-bias-linear --distributed-timeout-minutes 60 --empty-unused-memory-level 1 --eval-interval 100
    --eval-iters 32 --exit-duration-in-mins 235 --ffn-hidden-size 14336 --fp8-amax-compute-algo max
    --fp8-amax-history-len 1024 --fp8-format hybrid --fp8-param-gather --global-batch-size 128 --grad-reduce-in-bf16
    --group-query-attention --hidden-dropout 0.0 --hidden-size 4096 --init-method-std 0.0134 --kv-channels 128
    --log-interval 1 --log-throughput --lr 0.00015 --lr-decay-samples 1949218748 --lr-decay-style cosine
    --lr-warmup-samples 3906252 --manual-gc --max-position-embeddings 8192 --micro-batch-size 1 --min-lr 0.00001
    --mock-data --no-create-attention-mask-in-dataloader --no-mmap-bin-files --normalization RMSNorm
    --num-attention-heads 32 --num-layers 32 --num-query-groups 8 --num-workers 1 --overlap-grad-reduce
    --overlap-param-gather --position-embedding-type rope --profile --profile-step-end 6 --profile-step-start 4
    --rotary-base 1000000 --rotary-percent 1.0 --save-interval 1000 --seq-length 8192 --sequence-parallel
    --split '99,1,0' --swiglu --tensor-model-parallel-size 1 --tiktoken-pattern v2 --tokenizer-type NullTokenizer
    --train-samples 1953125000 --untie-embeddings-and-output-weights --use-distributed-optimizer --use-mcore-models
    --vocab-size 128256 --weight-decay 0.1"""
MIXTRAL = """
    --attention-dropout 0.0 --bf16 --clip-grad 1.0 --data-path a --disable-bias-linear --eval-interval 1000
    --eval-iters 10 --expert-model-parallel-size 8 --ffn-hidden-size 14336 --global-batch-size 256
    --group-query-attention --hidden-dropout 0.0 --hidden-size 4096 --init-method-std 0.01 --log-interval 1
    --lr 1e-4 --lr-decay-iters 320000 --lr-decay-style cosine --lr-warmup-iters 500 --max-position-embeddings 32768
    --micro-batch-size 1 --min-lr 1.0e-5 --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm
    --moe-router-load-balancing-type aux_loss --moe-router-topk 2 --moe-token-dispatcher-type alltoall
    --no-load-optim --no-load-rng --no-masked-softmax-fusion --no-position-embedding --normalization RMSNorm
    --num-attention-heads 32 --num-experts 8 --num-layers 32 --num-query-groups 8 --overlap-grad-reduce
    --overlap-param-gather --pipeline-model-parallel-size 4 --position-embedding-type rope --rotary-base 1000000
    --save-interval 10000 --seq-length 4096 --sequence-parallel --split 99990,8,2 --swiglu
    --tensor-model-parallel-size 1 --tokenizer-model /nowhere/tokenizer.model --tokenizer-type Llama2Tokenizer
    --train-iters 500000 --untie-embeddings-and-output-weights --use-distributed-optimizer --use-mcore-models
    --weight-decay 0.1"""
GPT_OSS = """
    --accumulate-allreduce-grads-in-fp32 --activation-func-clamp-value 7.0 --attention-softmax-in-fp32 --bf16
    --clip-grad 1.0 --context-parallel-size 1 --data-cache-path cache --disable-bf16-reduced-precision-matmul
    --disable-bias-linear --enable-gpt-oss --eval-interval 50000000 --eval-iters 0 --expert-model-parallel-size 1
    --export-force-local-attention --ffn-hidden-size 2048 --fp8-amax-compute-algo max --fp8-amax-history-len 1024
    --fp8-format hybrid --fp8-param-gather --global-batch-size 128 --glu-linear-offset 1.0 --group-query-attention
    --hidden-size 512 --log-interval 1 --log-throughput --lr 1.0e-5 --lr-decay-samples 1949218748
    --lr-decay-style cosine --lr-warmup-fraction 0.05 --max-position-embeddings 8192 --micro-batch-size 1
    --min-lr 1.0e-6 --mock-data --moe-aux-loss-coeff 1e-3 --moe-ffn-hidden-size 2048 --moe-grouped-gemm
    --moe-per-layer-logging --moe-permute-fusion --moe-router-dtype fp32 --moe-router-load-balancing-type aux_loss
    --moe-router-topk 2 --moe-token-dispatcher-type alltoall --moe-z-loss-coeff 1e-3 --no-bias-dropout-fusion
    --no-bias-gelu-fusion --no-create-attention-mask-in-dataloader --no-load-optim --no-load-rng
    --no-masked-softmax-fusion --no-mmap-bin-files --no-rope-fusion --normalization RMSNorm --num-attention-heads 64
    --num-experts 4 --num-layers 12 --num-query-groups 8 --num-workers 1 --overlap-grad-reduce
    --overlap-param-gather --pipeline-model-parallel-size 8 --position-embedding-type rope --quick-geglu
    --recompute-activations --rope-type rope --rotary-base 10000 --rotary-percent 1.0 --save-interval 10000
    --seq-length 8192 --sequence-parallel --softmax-type learnable --split '99,1,0' --tensor-model-parallel-size 1
    --tiktoken-pattern v2 --tokenizer-type NullTokenizer --train-samples 1953125000
    --transformer-impl transformer_engine --untie-embeddings-and-output-weights --use-distributed-optimizer
    --use-flash-attn --use-mcore-models --vocab-size 128256 --weight-decay 0.1 --window-attn-skip-freq 2
    --window-size 127,0"""
LLAMA_FSDP = """
    --adam-beta1 0.9 --adam-beta2 0.95 --apply-layernorm-1p --attention-backend fused --attention-dropout 0.0 --bf16
    --calculate-per-token-loss --ckpt-format fsdp_dtensor --clip-grad 1.0 --context-parallel-size 1
    --cross-entropy-loss-fusion --data-cache-path cache --data-parallel-sharding-strategy optim_grads_params
    --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5 --disable-bias-linear --distributed-timeout-minutes 60
    --empty-unused-memory-level 1 --eval-interval 100 --eval-iters 32 --exit-duration-in-mins 235
    --ffn-hidden-size 14336 --fp8-amax-compute-algo max --fp8-amax-history-len 1024 --fp8-format hybrid
    --fp8-param-gather --fsdp-double-buffer --fsdp-manual-registration --global-batch-size 128
    --group-query-attention --hidden-dropout 0.0 --hidden-size 4096 --init-method-std 0.0134
    --init-model-with-meta-device --kv-channels 128 --log-interval 1 --log-throughput --logging-level 20
    --lr 0.00015 --lr-decay-samples 1949218748 --lr-decay-style cosine --lr-warmup-samples 3906252 --manual-gc
    --max-position-embeddings 8192 --micro-batch-size 1 --min-lr 0.00001 --mock-data
    --no-check-for-nan-in-loss-and-grad --no-create-attention-mask-in-dataloader --no-gradient-accumulation-fusion
    --no-mmap-bin-files --normalization RMSNorm --num-attention-heads 32 --num-layers 32 --num-query-groups 8
    --num-workers 1 --overlap-grad-reduce --overlap-param-gather --position-embedding-type rope
    --rotary-base 1000000 --rotary-percent 1.0 --save-interval 1000 --seq-length 8192 --sequence-parallel
    --split '99,1,0' --swiglu --tensor-model-parallel-size 1 --tiktoken-pattern v2 --tokenizer-type NullTokenizer
    --train-samples 1953125000 --untie-embeddings-and-output-weights --use-distributed-optimizer --use-mcore-models
    --use-megatron-fsdp --use-nccl-ub --vocab-size 128256 --weight-decay 0.1"""
DEEPSEEK = """
    --adam-beta1 0.9 --adam-beta2 0.95 --attention-dropout 0.0 --auto-detect-ckpt-format --bf16
    --calculate-per-token-loss --ckpt-format fsdp_dtensor --clip-grad 1.0 --context-parallel-size 1
    --data-cache-path cache --data-parallel-sharding-strategy optim_grads_params --data-path a --disable-bias-linear
    --dist-ckpt-strictness log_all --distributed-timeout-minutes 60 --enable-experimental --eval-interval 100
    --eval-iters 32 --exit-duration-in-mins 220 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
    --ffn-hidden-size 18432 --fsdp-double-buffer --global-batch-size 2048 --hidden-dropout 0.0 --hidden-size 7168
    --init-method-std 0.02 --init-model-with-meta-device --kv-channels 128 --kv-lora-rank 512 --log-interval 1
    --log-memory-to-tensorboard --log-num-zeros-in-grad --log-params-norm --log-throughput
    --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard --logging-level 40 --lr 3.9e-6
    --lr-decay-samples 584765624 --lr-decay-style cosine --lr-warmup-init 3.9e-7 --lr-warmup-samples 1536000
    --make-vocab-size-divisible-by 3232 --manual-gc --manual-gc-interval 10 --max-position-embeddings 4096
    --megatron-fsdp-grad-comm-dtype bf16 --megatron-fsdp-main-grads-dtype bf16 --micro-batch-size 4 --min-lr 3.9e-7
    --moe-aux-loss-coeff 1e-4 --moe-ffn-hidden-size 2048 --moe-flex-dispatcher-backend hybridep --moe-grouped-gemm
    --moe-layer-freq [0]*3+[1]*58 --moe-permute-fusion --moe-router-bias-update-rate 1e-3 --moe-router-dtype fp32
    --moe-router-enable-expert-bias --moe-router-force-load-balancing --moe-router-group-topk 4
    --moe-router-load-balancing-type seq_aux_loss --moe-router-num-groups 8 --moe-router-pre-softmax
    --moe-router-score-function sigmoid --moe-router-topk 8 --moe-router-topk-scaling-factor 2.5
    --moe-shared-expert-intermediate-size 2048 --moe-token-dispatcher-type flex --mscale 1.0 --mscale-all-dim 1.0
    --mtp-loss-scaling-factor 0.1 --mtp-num-layers 1 --multi-latent-attention --no-check-for-nan-in-loss-and-grad
    --no-create-attention-mask-in-dataloader --no-gradient-accumulation-fusion --no-mmap-bin-files
    --norm-epsilon 1e-6 --normalization RMSNorm --num-attention-heads 128 --num-experts 256 --num-layers 61
    --num-workers 6 --overlap-grad-reduce --overlap-param-gather --position-embedding-type rope --q-lora-rank 1536
    --qk-head-dim 128 --qk-layernorm --qk-pos-emb-head-dim 64 --recompute-granularity selective
    --recompute-modules mlp moe mla_up_proj layernorm --rotary-base 10000 --rotary-scaling-factor 40
    --save-interval 100 --seq-length 4096 --sequence-parallel --split 99,1,0 --swiglu --tensor-model-parallel-size 1
    --tokenizer-model deepseek-ai/DeepSeek-V3 --tokenizer-type HuggingFaceTokenizer --train-samples 585937500
    --transformer-impl transformer_engine --untie-embeddings-and-output-weights --use-distributed-optimizer
    --use-flash-attn --use-mcore-models --use-megatron-fsdp --use-nccl-ub --v-head-dim 128 --wandb-exp-name a
    --wandb-project a --weight-decay 0.1"""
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


# The report on memory runs every layer, which takes time even on the meta device. So the deep models are cut short.
SCRIPTS = {
    "gpt3": f"{GPT3} --num-layers 4 --pipeline-model-parallel-size 4",
    "llama": LLAMA,
    "mixtral": f"{MIXTRAL} --num-layers 4",
    "gpt-oss": GPT_OSS,
    "llama-fsdp": f"{LLAMA_FSDP} --num-layers 2",
    "deepseek": f"{DEEPSEEK} --num-layers 2 --moe-layer-freq [0,1] --num-experts 32 --tokenizer-model /nowhere",
}


@pytest.mark.parametrize("flags", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_passes_a_dry_run_without_its_files(flags, tmp_path, capsys):
    folders = f"--save {tmp_path}/run --load {tmp_path}/run --tensorboard-dir {tmp_path}/board"
    assert main(["train", *f"{flags} {folders} --dry-run".split()]) == 0
    assert "The job is valid" in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [GPT3, MIXTRAL, LLAMA_FSDP, DEEPSEEK], ids=["gpt3", "mixtral", "fsdp", "deepseek"])
def test_a_script_that_is_cut_short_above_is_valid_at_its_full_depth(flags):
    job = parse_job(f"{flags} --vocab-size 1024 --dry-run".split()).job
    assert validate_job(job, None).pp == job.model.pipeline_model_parallel_size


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
        "--allow-ambiguous-pad-tokens",  # It takes the end-of-document token out of the inputs and the loss.
        "--result-rejected-tracker-filename steps.txt",  # The steps that it lists are skipped.
    ],
)
def test_what_we_do_not_do_is_refused_by_name(flags):
    with pytest.raises(ConfigError, match=flags.split()[0]):
        parse_job(flags.split())


def test_cublas_can_be_kept_from_rounding_partial_sums():
    matmul = torch.backends.cuda.matmul
    flags = f"{GPT} --mock-data --train-iters 0 --peak-tflops 1 --disable-bf16-reduced-precision-matmul"
    try:
        assert main(["train", *flags.split()]) == 0
        assert not matmul.allow_bf16_reduced_precision_reduction
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True
