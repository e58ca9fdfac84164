"""Logging is bounded whatever the model, and its failure is a warning."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.training.logs import board
from megatron_lite.training.logs.expert_loads import summarize_loads
from tests.jobs import LLAMA
from tests.processes import read_metrics


@pytest.mark.parametrize(("layers", "experts"), [(58, 256), (1000, 8), (64, 2)])
def test_the_experts_loads_take_few_bytes_a_step(tmp_path, layers, experts):
    loads = dict(enumerate(np.random.default_rng(0).integers(1, 100, size=(layers, experts)).tolist()))
    values = summarize_loads(loads)
    assert values["expert-load/layer-0/max"] == pytest.approx(max(loads[0]) / np.mean(loads[0]))
    writer = board.Board(str(tmp_path), pytest.fail)
    writer.plot([(1, values)], 1)
    writer.close()
    assert 1000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 12_000


def test_a_stalled_writer_drops_points_and_never_blocks(tmp_path):
    warnings, released = [], threading.Event()

    def stalled():
        released.wait()
        yield 1, {"loss": 1.0}

    writer = board.Board(str(tmp_path), warnings.append)
    writer.plot(stalled(), 1)
    for step in range(1100):
        writer.plot([], step)
    released.set()
    writer.close()
    assert len(warnings) == 1 and "stalled" in warnings[0]


def test_a_run_whose_logs_fill_their_disk_goes_on_and_saves(tmp_path):
    # No file may grow past 2,000 bytes until the save, which stands for a checkpoint on another disk.
    code = """
import resource, signal, sys
from megatron_lite.cli import main
from megatron_lite.training import Engine

def save(*args, whole_save=Engine.save, **kwargs):
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    return whole_save(*args, **kwargs)

def step(*args, whole_step=Engine.train_step):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))
    return whole_step(*args)

Engine.save, Engine.train_step = save, step
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
sys.exit(main(sys.argv[1:]))
"""
    flags = f"""train {LLAMA} --mock-data --train-iters 20 --log-interval 1 --peak-tflops 1 --save {tmp_path}/run
        --metrics-file {tmp_path}/metrics --tensorboard-dir {tmp_path}/board --profile"""
    done = subprocess.run([sys.executable, "-c", code, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for warning in (f"cannot write {tmp_path}/metrics", "TensorBoard loses points", "trace_rank0.json could not be"):
        assert done.stderr.count(warning) == 1, done.stderr
    assert "Wrote" not in done.stderr
    assert Checkpoint(tmp_path / "run").iteration == 20
    assert 0 < len(read_metrics(tmp_path / "metrics")) < 20
