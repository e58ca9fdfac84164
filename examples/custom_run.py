"""Your own data, loss and early stopping, in the loop that logs, saves and resumes. The arguments are training flags:

torchrun --nproc-per-node 2 examples/custom_run.py --tensor-model-parallel-size 2 --save runs/own --load runs/own
"""

import sys

import torch

from megatron_lite.training import train


def counting(start, length=32):
    ids = (start + 3 * torch.arange(length + 1)) % 64
    return {"tokens": ids[:-1], "labels": ids[1:]}


def focal_loss(logits, batch):
    """One value per token. The engine masks them, and averages over the global batch."""
    loss = torch.nn.functional.cross_entropy(logits.float().movedim(2, 1), batch["labels"], reduction="none")
    return (1 - (-loss).exp()) ** 2 * loss


def count_clipped(run, result):
    run.log(clipped_share=result.grad_norm > run.engine.job.optimizer.clip_grad)


def stop_when_good(run, split, loss):
    if loss < 1:
        run.stop(f"the {split} loss is below 1")


flags = """--preset llama-tiny --vocab-size 64 --seq-length 32 --global-batch-size 8 --micro-batch-size 4 --lr 3e-3
    --train-epochs 16 --log-interval 5 --eval-interval 5"""
engine = train(
    [*flags.split(), *sys.argv[1:]],
    train_dataset=[counting(start) for start in range(48)],
    valid_dataset=[counting(start) for start in range(48, 64)],
    loss=focal_loss,
    after_step=count_clipped,
    after_evaluation=stop_when_good,
)
engine.close()
