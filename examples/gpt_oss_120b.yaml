# gpt-oss-120b on 128 GPUs. Check it anywhere with:
#   megatron-lite train --config examples/gpt_oss_120b.yaml --dry-run
# To train, launch it with torchrun, and add --data-path, --tokenizer-model, --save and --load.
preset: gpt-oss-120b
world-size: 128
bf16: true

layout:
  expert-model-parallel-size: 8
  pipeline-model-parallel-size: 4
  use-distributed-optimizer: true
  recompute-granularity: selective
  recompute-modules: [moe_act, layernorm]

optimizer:
  global-batch-size: 512
  train-iters: 500000
  lr: 1e-4
  min-lr: 1e-5
  lr-decay-style: cosine
  lr-warmup-iters: 500
  weight-decay: 0.1
