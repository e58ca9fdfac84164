# Qwen3.5-9B on 64 GPUs. Check it anywhere with:
#   megatron-lite train --config examples/qwen3_5_9b.yaml --dry-run
# To train, launch it with torchrun, and add --data-path, --tokenizer-model, --save and --load.
# Install fla-core too: its delta rule works in 16 bits, and ours in 32.
preset: qwen3.5-9b
world-size: 64
bf16: true

layout:
  tensor-model-parallel-size: 2
  sequence-parallel: true
  use-distributed-optimizer: true

optimizer:
  global-batch-size: 64
  train-iters: 500000
  lr: 3e-4
  min-lr: 3e-5
  lr-decay-style: cosine
  lr-warmup-iters: 2000
  weight-decay: 0.1
