#!/usr/bin/env bash
# Export a checkpoint, and score the export with lm-eval (pip install "lm-eval[hf]").
#   examples/lm_eval/score.sh CKPT OUT [further arguments of lm_eval, such as --device cuda:0]
# The task is capitals.yaml beside this script, which needs no network. For published ones: TASKS=hellaswag,piqa
set -euo pipefail
usage="usage: $0 CKPT OUT"
checkpoint=${1:?$usage}
out=${2:?$usage}
shift 2

megatron-lite export "$checkpoint" "$out/hf" --format hf
out=$(cd "$out" && pwd)
cd "$(dirname "$0")"  # The task names its data relative to the working folder.
python -m lm_eval --model hf --model_args "pretrained=$out/hf" --device cpu --batch_size 8 \
    --include_path . --tasks "${TASKS:-capitals}" --output_path "$out/scores" --log_samples "$@"
