"""What a release promised: its names and flags, and that its checkpoints resume."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli.main import COMMANDS
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests.jobs import ZERO, layout
from tests.processes import launch, read_metrics

HERE = Path(__file__).parent
# The run that wrote version_1/ and version_2/, on TP 2 x DP 2 with ZeRO-1, and the losses that it went on to.
RUN = """--num-layers 2 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 8 --swiglu --num-experts 2
    --moe-layer-freq 2 --moe-router-enable-expert-bias --position-embedding-type rope --seq-length 8 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 12 --init-method-std 0.3 --global-batch-size 4 --lr 3e-2
    --train-iters 6 --log-interval 1 --peak-tflops 1"""
LOSSES = [2.5104675, 2.3486268, 2.4314671]


def test_no_public_name_parameter_or_flag_has_gone_or_changed():
    recorded = set((HERE / "surface.txt").read_text().splitlines())
    # In a process of its own, since other tests load plug-ins, which add flags.
    now = set(launch(None, "-m tests.release.surface").stdout.splitlines())
    assert not sorted(recorded - now), "programs rely on these"
    assert not sorted(now - recorded), "record these: python -m tests.release.surface > tests/release/surface.txt"


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), (f"{layout(pp=2, ep=2)} {ZERO}", 4)], ids=["alone", "pp ep"])
@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_checkpoint_of_each_version_resumes_to_its_known_losses(tmp_path, version, flags, ranks):
    Checkpoint(HERE / version).verify()
    shutil.copytree(HERE / version, tmp_path / "run")
    words = f"{RUN} {flags} --load {tmp_path}/run --metrics-file {tmp_path}/metrics".split()
    run_ranks(lambda _: train(words), ranks)
    assert [record["lm_loss"] for record in read_metrics(tmp_path / "metrics")] == pytest.approx(LOSSES, rel=1e-5)


def test_every_help_has_an_example_and_needs_no_torch():
    code = f"""
import contextlib, io, sys
from megatron_lite.cli import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as text:
        main([*words, "--help"])
    assert "example" in text.getvalue() and "torch" not in sys.modules, words
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
