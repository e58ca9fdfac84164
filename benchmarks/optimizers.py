"""The tokens that Muon and AdamW need to reach one validation loss on the demo's text. Under three minutes on a core.

Each optimizer trains the same weights on the same batches. Its rate is tuned by one sweep: from the middle of a list,
go on while the final loss falls. The rate is constant after a warm-up, so every prefix of a run is a run. The target is
the lowest loss that AdamW ends at.

    python -m benchmarks.optimizers
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from megatron_lite.cli.demo import _write_corpus
from megatron_lite.display import format_table
from megatron_lite.training import Engine

SEQ_LENGTH = 64
BATCH = 32
RATES = (1.3e-4, 3.2e-4, 8e-4, 2e-3, 5e-3, 1.25e-2, 3e-2)
EVAL_INTERVAL = 10
EVAL_SAMPLES = 128
MODEL = f"""--preset llama-tiny --num-layers 2 --hidden-size 64 --ffn-hidden-size 192 --vocab-size 257
    --make-vocab-size-divisible-by 1 --seq-length {SEQ_LENGTH} --micro-batch-size {BATCH} --global-batch-size {BATCH}
    --adam-beta2 0.95 --lr-decay-style constant --lr-warmup-iters 15 --distributed-backend gloo"""
OPTIMIZERS = {
    "AdamW": "--optimizer adam",
    # The factor gives Muon's updates the size of AdamW's, so that one sweep suits both. CPUs are slow in bf16.
    "Muon": "--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2 --muon-fp32-matmul-prec highest",
}


def demo_text() -> tuple[np.ndarray, np.ndarray]:
    """Its tokens for training and for validation, split as in the demo."""
    with tempfile.TemporaryDirectory() as folder:
        count = _write_corpus(Path(folder, "text"))
        tokens = np.fromfile(Path(folder, "text.bin"), dtype=np.uint16).astype(np.int64)
    assert len(tokens) == count, "a vocabulary of bytes is stored in 16 bits"
    cut = count * 97 // 100
    return tokens[:cut], tokens[cut:]


def draw_batches(tokens: np.ndarray, batches: int, size: int, seed: int) -> list[dict[str, np.ndarray]]:
    """Random windows that do not overlap."""
    starts = np.random.default_rng(seed).permutation((len(tokens) - 1) // SEQ_LENGTH)[: batches * size] * SEQ_LENGTH
    windows = tokens[starts[:, None] + np.arange(SEQ_LENGTH + 1)].reshape(batches, size, -1)
    return [{"tokens": window[:, :-1], "labels": window[:, 1:]} for window in windows]


def loss_curve(flags: str, batches: list[dict], validation: dict) -> list[tuple[int, float]]:
    """The validation loss, by the tokens trained on."""
    engine = Engine(f"{MODEL} {flags} --train-iters {len(batches)}")
    curve = [(0, engine.eval_step(validation).loss)]
    for step, batch in enumerate(batches, 1):
        engine.train_step(batch)
        if step % EVAL_INTERVAL == 0 or step == len(batches):
            curve.append((step * BATCH * SEQ_LENGTH, engine.eval_step(validation).loss))
    return curve


def tokens_to_reach(curve: list[tuple[int, float]], target: float) -> int | None:
    """Where the straight lines between evaluations first reach it."""
    for (before, high), (after, low) in pairwise(curve):
        if low <= target < high:
            return round(before + (after - before) * (high - target) / (high - low))
    return None


def best_rate(final_loss: Callable[[float], float]) -> float:
    """One that is better than both its neighbours in `RATES`, or else an end of that list."""
    start = len(RATES) // 2
    for direction in (1, -1):
        place = start
        while 0 <= place + direction < len(RATES) and final_loss(RATES[place + direction]) < final_loss(RATES[place]):
            place += direction
        if place != start:
            break
    return RATES[place]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="Of each run. Default: 200.")
    parser.add_argument("--seed", type=int, default=1, help="Of the weights and the batches. Default: 1.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    training, held_out = demo_text()
    batches = draw_batches(training, arguments.steps, BATCH, arguments.seed)
    (validation,) = draw_batches(held_out, 1, EVAL_SAMPLES, seed=0)

    @cache
    def curve(name: str, rate: float) -> list[tuple[int, float]]:
        found = loss_curve(f"{OPTIMIZERS[name]} --lr {rate} --seed {arguments.seed}", batches, validation)
        print(f"{name} at {rate:g} ends at {found[-1][1]:.3f}.", flush=True)
        return found

    def final_loss(name: str, rate: float) -> float:
        return curve(name, rate)[-1][1]

    best = {name: best_rate(partial(final_loss, name)) for name in OPTIMIZERS}
    target = final_loss("AdamW", best["AdamW"])
    rows = [["optimizer", "best rate", "final loss", f"tokens to {target:.3f}"]]
    for name, rate in best.items():
        tokens = tokens_to_reach(curve(name, rate), target)
        edge = " (the sweep's edge)" if rate in (RATES[0], RATES[-1]) else ""
        reached = "not reached" if tokens is None else f"{tokens:,}"
        rows.append([name, f"{rate:g}{edge}", f"{final_loss(name, rate):.3f}", reached])
    print("", *format_table(rows), sep="\n")


if __name__ == "__main__":
    main()
