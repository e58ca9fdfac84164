# GLM-4.5 on 1,024 GPUs. Check it anywhere with:
#   megatron-lite train --config examples/glm4_5.yaml --dry-run
# To train, launch it with torchrun, and add --data-path, --tokenizer-model, --save and --load.
preset: glm-4.5
world-size: 1024
bf16: true

layout:
  tensor-model-parallel-size: 4
  sequence-parallel: true
  expert-model-parallel-size: 32
  expert-tensor-parallel-size: 1
  pipeline-model-parallel-size: 8
  use-distributed-optimizer: true
  recompute-granularity: selective
  recompute-modules: [moe_act, layernorm]

optimizer:
  global-batch-size: 1024
  train-iters: 1000000
  lr: 2.5e-4
  min-lr: 2.5e-5
  lr-decay-style: cosine
  lr-warmup-iters: 2000
  adam-beta2: 0.95
  weight-decay: 0.1
