"""The validation loss of a small model on the demo's text, in FP8 and in bf16. About five minutes a seed on a core.

Each run trains the same weights on the same batches, and is scored in the precision that it trained in.
So short a run varies by several percent from seed to seed, so it prints each seed and then the means.

    python -m benchmarks.fp8
"""

import argparse
from statistics import mean

import torch

from benchmarks.optimizers import BATCH, MODEL, demo_text, draw_batches
from megatron_lite.training import Engine

# Wide enough that most matrices have several tiles.
SETTINGS = "--hidden-size 128 --ffn-hidden-size 384 --bf16 --lr 2e-3 --lr-decay-style cosine"
RECIPES = {
    "bf16": "",
    "tensorwise": "--fp8-format hybrid",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="Of each run. Default: 400.")
    parser.add_argument("--seeds", type=int, default=5, help="Of the weights and the batches. Default: 5.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    training, held_out = demo_text()
    (validation,) = draw_batches(held_out, 1, 512, seed=0)

    losses: dict[str, list[float]] = {name: [] for name in RECIPES}
    for seed in range(1, arguments.seeds + 1):
        batches = draw_batches(training, arguments.steps, BATCH, seed)
        for name, flags in RECIPES.items():
            engine = Engine(f"{MODEL} {SETTINGS} {flags} --train-iters {len(batches)} --seed {seed}")
            for batch in batches:
                engine.train_step(batch)
            losses[name].append(engine.eval_step(validation).loss)
            print(f"seed {seed}, {name}: {losses[name][-1]:.4f}", flush=True)
    for name, values in losses.items():
        print(f"mean, {name}: {mean(values):.4f} ({mean(values) / mean(losses['bf16']) - 1:+.2%})")


if __name__ == "__main__":
    main()
