"""Checks that released flags train exactly as they do in another checkout: losses, gradient norms, names and weights.

python tests/release/same_run.py OTHER_CHECKOUT [WORD]

Each checkout runs in a process of its own, through `train`, on threaded ranks. WORD picks jobs by name.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GPT = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --vocab-size 101 --seq-length 16 --mock-data
    --init-method-std 0.1 --lr 1e-2 --lr-warmup-iters 1 --global-batch-size 4 --train-iters 4 --log-interval 1
    --eval-interval 2 --eval-iters 1 --peak-tflops 1"""
LLAMA = f"""{GPT} --swiglu --ffn-hidden-size 48 --normalization RMSNorm --position-embedding-type rope
    --group-query-attention --num-query-groups 2 --disable-bias-linear --untie-embeddings-and-output-weights"""
MOE = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 16 --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"

# By name: the ranks, and the flags. Dropout is on unless it is turned off.
JOBS = {
    "gpt": (1, GPT),
    "gpt tp pp": (4, f"{GPT} {TP} {PP} --apply-residual-connection-post-layernorm --apply-layernorm-1p"),
    "gpt fp16 recompute": (
        1,
        f"{GPT} --fp16 --initial-loss-scale 256 --recompute-granularity full --label-smoothing 0.1",
    ),
    "llama qk-norm window": (1, f"{LLAMA} {NO_DROPOUT} --qk-layernorm --add-qkv-bias --window-size 5,0"),
    "llama bf16 tp sp zero": (4, f"{LLAMA} --bf16 {TP} --sequence-parallel --use-distributed-optimizer"),
    "llama cp yarn": (2, f"{LLAMA} --context-parallel-size 2 --rope-scaling-type yarn --rotary-percent 0.5"),
    "llama interleaved": (2, f"{LLAMA} {PP} --num-virtual-stages-per-pipeline-rank 2 --fp32-residual-connection"),
    "llama lora tp": (2, f"{LLAMA} {TP} --lora-rank 4"),
    "moe ep": (2, f"{MOE} --expert-model-parallel-size 2 --recompute-granularity selective"),
    "moe shared sigmoid tp sp pp": (
        4,
        f"""{MOE} {TP} {PP} --sequence-parallel --moe-layer-freq 2 --moe-shared-expert-intermediate-size 16
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias""",
    ),
    "moe bf16 lora": (1, f"{MOE} {NO_DROPOUT} --bf16 --lora-rank 2 --lora-train-embeddings"),
}
COMPARED = ("lm_loss", "grad_norm", "valid_loss", "test_loss")


def run_here(ranks, flags, folder):
    """With whichever package is on the path. The second half of the job is a resume."""
    import torch

    from megatron_lite.testing import run_ranks
    from megatron_lite.training import train

    words = f"{flags} --metrics-file {folder}/metrics --save {folder}/run --load {folder}/run --exit-interval 2".split()
    for _ in range(2):
        weights = run_ranks(lambda _: train(words).weights(), ranks)[0]
    records = [json.loads(line) for line in (folder / "metrics").read_text().splitlines()]
    found = {f"{key} at {record['iteration']}": record[key] for record in records for key in COMPARED if key in record}
    assert None not in found.values() and "lm_loss at 4" in found, found
    for name, tensor in weights.items():
        found[name] = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()[:16]
    return found


def work(checkout, folder, word):
    import megatron_lite

    assert Path(megatron_lite.__file__).is_relative_to(checkout), f"this is {megatron_lite.__file__}"
    found = {name: run_here(*job, folder / name.replace(" ", "_")) for name, job in JOBS.items() if word in name}
    (folder / "found.json").write_text(json.dumps(found))


def run_in(checkout, word):
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--work", checkout, folder, word]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{checkout} could not run the jobs:\n{done.stderr[-4000:]}")
        return json.loads(Path(folder, "found.json").read_text())


def compare(other, word=""):
    """Returns whether any job differs."""
    theirs = run_in(Path(other).resolve(), word)
    ours = run_in(ROOT, word)
    if not ours:
        sys.exit(f"No job has {word!r} in its name.")
    for name, here in ours.items():
        there = theirs[name]
        differing = [key for key in here | there if here.get(key) != there.get(key)]
        print(f"{'DIFFERS' if differing else 'same':<7}  {name}: {len(here)} numbers and tensors")
        for key in differing[:5]:
            print(f"    {key} is {here.get(key)} here but {there.get(key)} there")
    return ours != theirs


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--work", checkout, folder, word]:
            work(Path(checkout), Path(folder), word)
        case [_] | [_, _]:
            sys.exit(compare(*sys.argv[1:]))
        case _:
            sys.exit(__doc__)
