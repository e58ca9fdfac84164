"""Kills a job's workers at random moments, restarts it, and compares the result with an unbroken run, bit for bit.

A worker of this script dies by SIGKILL at a chosen point, and the script then ends the others, as torchrun would.
Each layout runs in a local folder, and in a bucket of an S3 server on loopback that fails some requests at random.
Now and then the disk or the store fails for good, and the job must end with an error. Every job keeps only one
checkpoint, and every other one saves in the background.

example:
  python -m benchmarks.faults --kills 1000
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
import yaml

from benchmarks import store_servers
from benchmarks.fault_points import ON_RANK_0, OUTAGE, POINTS, Fault, plant
from megatron_lite import storage
from megatron_lite.checkpoint import Checkpoint, list_checkpoints
from megatron_lite.cli import main as command
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.errors import UserError

_MODEL = """--num-layers 2 --hidden-size 16 --num-attention-heads 4 --vocab-size 101 --seq-length 16
    --disable-bias-linear --normalization RMSNorm
    --lr 1e-2 --lr-decay-style cosine --lr-warmup-iters 3 --lr-decay-iters 1000 --global-batch-size 4 --peak-tflops 1
    --distributed-backend gloo --distributed-timeout-minutes 2"""
_SHARDING = "--data-parallel-sharding-strategy"
_FAILING_SHARE = 0.01
_KILLS_FOR_AN_OUTAGE = 20
_STEPS_IN_A_PHASE = 3


class Layout(NamedTuple):
    """With `phased`, the job reads two datasets, and changes its blend, batch and length every few steps."""

    ranks: int
    flags: str
    phased: bool = False


LAYOUTS = [
    Layout(2, "--pipeline-model-parallel-size 2 --async-save"),
    Layout(2, f"{_SHARDING} optim_grads_params --optimizer muon", phased=True),
    Layout(2, f"{_SHARDING} optim --bf16"),
    Layout(2, f"{_SHARDING} optim_grads --async-save", phased=True),
    Layout(1, "--optimizer muon --async-save"),
    Layout(2, "--num-experts 4 --expert-model-parallel-size 2 --moe-router-enable-expert-bias --async-save"),
    Layout(2, "--context-parallel-size 2 --fp16 --initial-loss-scale 1048576"),
    Layout(4, f"--tensor-model-parallel-size 2 --sequence-parallel {_SHARDING} optim --async-save"),
]
# Each layout and whether it saves to a bucket. The first two have both kinds of store, for a short run.
JOBS = [(layout, (index + turn) % 2 == 1) for turn in range(2) for index, layout in enumerate(LAYOUTS)]


def _run_rank(flags: list[str], variables: dict[str, str], log: Path, fault: Fault | None, script: str) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if fault and fault.rank == int(variables["RANK"]):
        plant(fault, flags[flags.index("--save") + 1])
    exec(script, {})
    code = command(["train", *flags])
    sys.stderr.flush()
    os._exit(code)


class Launcher:
    """As under torchrun, one store serves every start of a job. `variables` join the workers' environment."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["benchmarks.fault_preload"])

    def start(self, ranks: int, flags: list[str], log: Path, fault: Fault | None = None, script: str = "") -> Any:
        """Each worker runs `script` before it trains, which may plant another kind of fault."""
        variables = self.variables | {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        workers = []
        for rank in range(ranks):
            arguments = (flags, variables | {"RANK": str(rank)}, log, fault, script)
            workers.append(self._context.Process(target=_run_rank, args=arguments, daemon=True))
            workers[-1].start()
        return workers

    def attempt(self, ranks: int, flags: list[str], log: Path, fault: Fault | None = None) -> list[int | None]:
        """Each rank's exit code at the moment when one had failed, or all had ended."""
        log.write_text("")
        running = workers = self.start(ranks, flags, log, fault)
        while running and not any(worker.exitcode for worker in workers):
            if not wait([worker.sentinel for worker in running], timeout=300):
                break
            running = [worker for worker in running if worker.exitcode is None]
        if fault and fault.point != OUTAGE:
            workers[fault.rank].join(1)  # Its neighbours may notice its death before this process does.
        codes = [worker.exitcode for worker in workers]
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        return codes


class Weather:
    """Decides which requests to the store fail, and counts them."""

    def __init__(self, seed: int) -> None:
        self.injected = Counter[str]()
        self.writes_before_outage: int | None = None
        self._chance = random.Random(seed)

    def __call__(self, method: str, path: str) -> str | None:
        if self.writes_before_outage is not None:
            self.writes_before_outage -= method in ("PUT", "POST", "DELETE")
            return "500" if self.writes_before_outage < 0 else None
        if self._chance.random() >= _FAILING_SHARE:
            return None
        verdict = self._chance.choice(["500", "503", "drop", "lose reply", *(["cut reply"] if method == "GET" else [])])
        self.injected[verdict] += 1
        return verdict


def _contents(folder: storage.Location) -> dict[str, bytes]:
    checkpoint = Checkpoint(folder)
    tensors = {name: checkpoint.read(name).view(-1).view(torch.uint8).numpy().tobytes() for name in checkpoint.tensors}
    progress = [checkpoint.iteration, checkpoint.metadata["consumed_samples"], checkpoint.metadata["optimizer"]]
    return tensors | {"progress": repr(progress).encode()}


def _data_flags(layout: Layout, kills: int, root: storage.Location, scratch: Path) -> str:
    if not layout.phased:
        return "--mock-data"
    for seed, name in enumerate("ab"):
        with IndexedDatasetWriter(str(root / name), vocab_size=101) as writer:
            writer.add_document(np.random.default_rng(seed).integers(101, size=2000))
    phases = [
        {
            "after-iteration": _STEPS_IN_A_PHASE * number,
            "train-data-path": f"{1 + number % 3} {root / 'a'} 2 {root / 'b'}",
            "seq-length": (16, 8)[number % 2],
            "global-batch-size": (4, 2, 6)[number % 3],
        }
        for number in range(1, 2 + kills // _STEPS_IN_A_PHASE)
    ]
    (scratch / "phases.yaml").write_text(yaml.safe_dump({"phases": phases}))
    return f"--config {scratch / 'phases.yaml'} --train-data-path {root / 'a'}"


def torment(
    launcher: Launcher, layout: Layout, faults: list[Fault], weather: Weather, root: storage.Location, scratch: Path
) -> int:
    """Strike the job with each of `faults`, let it finish, and check it. Returns its number of steps."""
    log = scratch / "log"
    folder = root / "broken"
    settings = f"{_MODEL} {layout.flags} {_data_flags(layout, len(faults), root, scratch)}"
    saving = f"--save {folder} --load {folder} --save-interval 1 --keep-last 1"

    def attempt(flags: str, fault: Fault | None, *, expected: int) -> None:
        codes = launcher.attempt(layout.ranks, f"{settings} {flags}".split(), log, fault)
        if fault is None:
            is_right = set(codes) == {expected}
        elif fault.point == OUTAGE:
            is_right = expected in codes and "error: " in log.read_text() and "Traceback" not in log.read_text()
        else:
            is_right = codes[fault.rank] == expected
        assert is_right, f"Under {fault}, the ranks of {layout} ended with {codes}:\n{log.read_text()[-3000:]}"

    reached = 0
    for fault in faults:
        if fault.point == OUTAGE:
            weather.writes_before_outage = fault.skips
            launcher.variables["AWS_MAX_ATTEMPTS"] = "1"  # Retries would only make the end slow.
            attempt(f"{saving} --train-iters {reached + 1000}", fault, expected=2)
            weather.writes_before_outage = None
            launcher.variables["AWS_MAX_ATTEMPTS"] = "5"
        else:
            attempt(f"{saving} --train-iters {reached + 1000}", fault, expected=-signal.SIGKILL)
        committed = list_checkpoints(folder)
        assert max(committed, default=0) >= reached, f"{fault} lost a committed checkpoint"
        reached = max(committed, default=0)
        if reached:
            Checkpoint(committed[reached]).verify()

    end = reached + 3
    attempt(f"{saving} --train-iters {end}", None, expected=0)
    attempt(f"--save {scratch / 'unbroken'} --train-iters {end}", None, expected=0)
    left = {name.split("/")[0] for name in storage.files(folder)}
    assert left == {f"iter_{end:07d}"}, f"{folder} was left with {left}"
    assert len(storage.files(folder)) == len(storage.files(scratch / "unbroken")), f"{folder} has stray files"
    assert _contents(folder) == _contents(scratch / "unbroken"), f"the run under {layout} ended with other bits"
    return end


def _draw(point: str, ranks: int, chance: random.Random) -> Fault:
    if point == OUTAGE:
        return Fault(0, point, chance.randrange(POINTS["any write"]), 0)
    rank = 0 if point in ON_RANK_0 else chance.randrange(ranks)
    return Fault(rank, point, chance.randint(0, POINTS[point]), chance.uniform(0, 1.5))


def _shares(kills: int, jobs: int) -> list[int]:
    """Each job gets about the same time. So a sixth of the kills are in buckets, where a start costs most."""
    cheapness = [(4 if in_bucket else 20) // layout.ranks for layout, in_bucket in JOBS[:jobs]]
    weights = list(itertools.accumulate(cheapness, initial=0))
    return [kills * stop // weights[-1] - kills * start // weights[-1] for start, stop in itertools.pairwise(weights)]


def run(kills: int, jobs: int, seed: int, endpoint: str) -> Counter[str]:
    """Returns how often each kind of fault struck. This process's environment must be set for `endpoint`."""
    chance = random.Random(seed)
    launcher = Launcher()
    weather = Weather(seed)
    points = itertools.cycle(chance.sample(list(POINTS), len(POINTS)))
    struck = Counter[str]()
    failures = []
    for (layout, in_bucket), count in zip(JOBS[:jobs], _shares(kills, jobs), strict=True):
        own = chance.sample(list(itertools.islice(points, count)), count)
        for _ in range(1 + count // _KILLS_FOR_AN_OUTAGE):
            own.insert(chance.randint(0, len(own)), OUTAGE)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            relay = stack.enter_context(store_servers.Relay(endpoint))
            relay.verdict = weather
            launcher.variables = store_servers.environment(relay.endpoint) | {"MEGATRON_LITE_CACHE": str(scratch)}
            root = storage.locate(store_servers.new_bucket(endpoint)) if in_bucket else scratch
            faults = [_draw(point, layout.ranks, chance) for point in own]
            try:
                steps = torment(launcher, layout, faults, weather, root, scratch)
            except (AssertionError, UserError) as error:  # The other jobs are still worth their time.
                print(f"FAILED: {error}", flush=True)
                failures.append(error)
                weather.writes_before_outage = None
                continue
        struck.update(own)
        where = "a bucket" if in_bucket else "a folder"
        job = f"{layout.ranks} rank(s), {layout.flags}{', in phases' if layout.phased else ''}"
        print(f"The same bits after {count} kills and {steps} steps, in {where}: {job}", flush=True)
    if failures:
        raise ExceptionGroup(f"{len(failures)} job(s) failed", failures)
    return struck + weather.injected


def _core_seconds() -> float:
    """Of this process and all below it, living or ended."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=112)
    parser.add_argument("--jobs", "--layouts", type=int, default=len(JOBS), choices=range(1, len(JOBS) + 1))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seaweedfs", metavar="PROGRAM", help="Its `weed`, to serve in place of moto.")
    arguments = parser.parse_args()
    store_servers.go_offline()
    start = time.monotonic()
    with store_servers.seaweedfs(arguments.seaweedfs) if arguments.seaweedfs else store_servers.moto() as endpoint:
        os.environ.update(store_servers.environment(endpoint))
        struck = run(arguments.kills, arguments.jobs, arguments.seed, endpoint)
        kills = {point: struck.pop(point, 0) for point in POINTS}
        print(f"{sum(kills.values())} kills: {', '.join(f'{point} {count}' for point, count in kills.items())}.")
        print(f"Failures of the store: {', '.join(f'{kind} {count}' for kind, count in struck.items())}.")
        print(f"It took {time.monotonic() - start:.0f} s, and {_core_seconds():.0f} core-seconds.")


if __name__ == "__main__":
    main()
