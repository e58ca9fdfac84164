"""GRPO (arXiv 2402.03300): a new model learns to sort digits, from rewards alone. The arguments are training flags:

python examples/grpo.py
torchrun --nproc-per-node 2 examples/grpo.py --train-iters 100 --tensor-model-parallel-size 2 --save runs/grpo
"""

import random
import statistics
import sys

import torch

from megatron_lite.training import Engine, Objective

EQUALS = 10  # The ids below it are the digits.
END = 11
MOST_DIGITS = 3
PROMPTS = 32
REPLIES = 8  # To each prompt.
UPDATES = 2  # On each batch of replies. From the second on, the clipping matters.
CLIP = 0.2
ENTROPY_BONUS = 0.05  # A model that knows nothing yet must keep trying other digits.

FLAGS = """--preset llama-tiny --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --vocab-size 12
    --make-vocab-size-divisible-by 4 --init-method-std 0.06 --seq-length 128 --micro-batch-size 8
    --train-iters 300 --lr 1.2e-3 --lr-decay-style linear"""


class ClippedPolicyGradient(Objective):
    """The engine divides each sum by the number of reply tokens in the whole batch."""

    token_fields = ("advantage", "old_log_probs")
    metrics = ("entropy",)
    needs_entropy = True

    def sums(self, outputs, batch):
        ratio = (outputs["log_probs"] - batch["old_log_probs"]).exp()
        gain = torch.minimum(ratio * batch["advantage"], ratio.clamp(1 - CLIP, 1 + CLIP) * batch["advantage"])
        entropy = outputs["entropy"].sum()
        return {"loss": -(gain * batch["loss_mask"]).sum() - ENTROPY_BONUS * entropy, "entropy": entropy}


def draw_prompts(step):
    """Every rank draws the same ones."""
    draw = random.Random(step)
    return [[*draw.choices(range(10), k=draw.randint(1, MOST_DIGITS)), EQUALS] for _ in range(PROMPTS)]


def reward(prompt, reply):
    """The share of the right answer's tokens that the reply has in the right place."""
    answer = [*sorted(prompt[:-1]), END]
    return sum(given == wanted for given, wanted in zip(reply, answer, strict=False)) / len(answer)


def advantages(rewards):
    """How much better each reply is than the others to its prompt."""
    groups = torch.tensor(rewards).view(-1, REPLIES)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten().tolist()


def as_sample(prompt, reply, advantage):
    ids = prompt + reply
    labels = [-100] * (len(prompt) - 1) + reply
    return {"tokens": ids[:-1], "labels": labels, "advantage": advantage}


def main():
    engine = Engine([*FLAGS.split(), *sys.argv[1:]], objective=ClippedPolicyGradient())

    for step in range(engine.iteration // UPDATES + 1, engine.job.training.train_iters // UPDATES + 1):
        prompts = [prompt for prompt in draw_prompts(step) for _ in range(REPLIES)]
        replies = engine.generate(prompts, MOST_DIGITS + 1, temperature=1.0, stop_tokens=[END], batch_size=len(prompts))
        rewards = list(map(reward, prompts, replies))

        batch = engine.pack(list(map(as_sample, prompts, replies, advantages(rewards))))
        batch["old_log_probs"] = engine.log_probs(batch)
        for _ in range(UPDATES):
            result = engine.train_step(batch)
        if engine.context.rank == 0 and (step == 1 or step % 10 == 0):
            scores = f"reward {statistics.mean(rewards):.3f}, wholly right {rewards.count(1) / len(rewards):.0%}"
            print(f"step {step}: {scores}, entropy {result.metrics['entropy']:.2f}", flush=True)
    if engine.job.checkpoint.save:
        engine.save(engine.job.checkpoint.save)
    engine.close()


if __name__ == "__main__":
    main()
