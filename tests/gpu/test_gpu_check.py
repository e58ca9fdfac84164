"""The parts of `make gpu-check` that can be tried without a GPU. tests/cuda/test_nccl.py runs others."""

import importlib.util
import shlex
from itertools import pairwise

import pytest

from benchmarks import gpu_check, nccl_settings
from benchmarks.gpu_check import Part
from megatron_lite.config import as_parsed, validate_run
from megatron_lite.training.setup import set_up


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8])
def test_every_job_is_valid_on_its_ranks(gpus, tmp_path):
    checked = []
    for part in gpu_check.parts_for(gpus, tmp_path):
        words = shlex.split(part.arguments)
        ranks = int(words[words.index("--nproc-per-node") + 1]) if "--nproc-per-node" in words else 1
        assert ranks <= gpus or gpus < part.gpus
        for before, word in pairwise(words):
            assert before != "-m" or word == "gpu" or importlib.util.find_spec(word)
        for command in {"pretrain.py", "selfcheck"}.intersection(words):
            job = set_up(as_parsed(words[words.index(command) + 1 :]), ranks).job
            if command == "pretrain.py":
                validate_run(job)
            checked.append(part.name)
    assert len(checked) == 8


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_every_compared_setting_is_valid(ranks):
    for _, _, flags in nccl_settings.jobs_to_compare("llama-1b", ranks):
        assert set_up(as_parsed(flags), ranks).layout.world_size == ranks


def test_later_parts_run_after_a_failure_and_the_summary_says_what_did_not():
    parts = [
        Part("fails", "-c 'raise SystemExit(1)'", 60),
        Part("hangs", "-c 'import time; time.sleep(600)'", 1),
        Part("needs more", "-c pass", 60, gpus=2),
        Part("lacks", "-c pass", 60, packages=("no_such_package",)),
        Part("passes", "-c pass", 60),
    ]
    assert gpu_check.run_parts(parts, gpus=1) == (
        [
            "fails: FAILED",
            "hangs: STOPPED after 1 s",
            "needs more: not run, since it needs 2 GPUs and there is 1",
            "lacks: not run, for lack of no_such_package",
            "passes: passed",
        ],
        False,
    )
    (line,), passed = gpu_check.run_parts(parts[-1:], gpus=1, seconds_in_all=0)
    assert "not run, for lack of time" in line and not passed
