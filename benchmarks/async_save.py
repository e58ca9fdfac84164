"""How long a save stops training: ours, in the foreground and behind, and torch.distributed.checkpoint's.

All three save the same weights and Adam moments, in shuffled turn, and each ends before the next begins.
"""

from __future__ import annotations

import argparse
import random
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch.distributed.checkpoint as dcp

from benchmarks.workloads import WORKLOADS, job_from
from megatron_lite.display import format_bytes, format_table
from megatron_lite.engine import hardware
from megatron_lite.training import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="On the file system to measure. Default: the temporary folder.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")

    engine = Engine(job_from(f"{WORKLOADS['reference']} --num-layers {arguments.layers} --async-save"))
    state = {shard.name: shard.tensor for shard in (*engine.state.weights(), *engine.state.moments())}

    def ours(background: bool) -> Callable[[Path], Callable[[], object]]:
        def start(folder: Path) -> Callable[[], object]:
            engine.weight_norm()  # The loop's check that the weights are finite is part of its pause.
            engine.save(folder, background=background)
            return engine.saver.finish

        return start

    contenders = {
        "--async-save": ours(background=True),
        "synchronous": ours(background=False),
        "torch's async_save": lambda folder: dcp.async_save(state, checkpoint_id=folder, no_dist=True).result,
    }
    pauses: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
        for turn in range(arguments.rounds):
            for name in random.Random(turn).sample(list(contenders), len(contenders)):
                hardware.synchronize(engine.context.device)
                begun = time.perf_counter()
                finish = contenders[name](Path(root, "run"))
                pauses[name].append(time.perf_counter() - begun)
                finish()
                shutil.rmtree(Path(root, "run"))

    print(f"{format_bytes(sum(tensor.nbytes for tensor in state.values()))} of state")
    rows = [["save", "pause (ms)", "ours over it"]]
    for name, seconds in pauses.items():
        ratio = median(a / b for a, b in zip(pauses["--async-save"], seconds, strict=True))
        rows.append([name, f"{1000 * median(seconds):,.0f}", f"{ratio:.2f}x"])
    print("\n".join(format_table(rows)))


if __name__ == "__main__":
    main()
