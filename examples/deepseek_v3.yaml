# DeepSeek-V3 671B on 2,048 GPUs. Check it anywhere with:
#   megatron-lite train --config examples/deepseek_v3.yaml --dry-run
# To train, launch it with torchrun, and add --data-path, --tokenizer-model, --save and --load.
preset: deepseek-v3
world-size: 2048
bf16: true

layout:
  tensor-model-parallel-size: 2
  sequence-parallel: true
  expert-model-parallel-size: 64
  expert-tensor-parallel-size: 1
  pipeline-model-parallel-size: 16
  use-distributed-optimizer: true
  recompute-granularity: selective
  recompute-modules: [mla_up_proj, moe_act, mlp_act, layernorm]

optimizer:
  global-batch-size: 3072
  train-iters: 1180000
  lr: 2.2e-4
  min-lr: 2.2e-5
  lr-decay-style: cosine
  lr-warmup-iters: 2000
  adam-beta2: 0.95
  weight-decay: 0.1
