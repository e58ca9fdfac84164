# Qwen3-Next-80B-A3B on 128 GPUs. Check it anywhere with:
#   megatron-lite train --config examples/qwen3_next_80b.yaml --dry-run
# To train, launch it with torchrun, and add --data-path, --tokenizer-model, --save and --load.
# Install fla-core too: its delta rule works in 16 bits, and ours in 32.
preset: qwen3-next-80b
world-size: 128
bf16: true

layout:
  expert-model-parallel-size: 8
  pipeline-model-parallel-size: 4
  use-distributed-optimizer: true
  recompute-granularity: selective
  recompute-modules: [moe_act, layernorm, gdn_norm_out]

optimizer:
  global-batch-size: 512
  train-iters: 500000
  lr: 3e-4
  min-lr: 3e-5
  lr-decay-style: cosine
  lr-warmup-iters: 2000
  weight-decay: 0.1
