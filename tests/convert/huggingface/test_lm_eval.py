"""examples/lm_eval, with the real lm-eval."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.training import Engine
from tests.processes import ROOT

pytestmark = pytest.mark.download


def test_lm_eval_gives_each_choice_the_likelihood_that_the_engine_does(tmp_path):
    pytest.importorskip("lm_eval")
    engine = Engine("--preset llama-tiny --num-layers 1 --tokenizer-model bytes --init-method-std 0.2")
    engine.save(tmp_path / "run")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HOME": str(tmp_path / "cache"),
        **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    }
    command = [ROOT / "examples/lm_eval/score.sh", "run", "out"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "acc_norm" in done.stdout, done.stderr

    (samples,) = tmp_path.glob("out/scores/**/samples_capitals_*.jsonl")
    records = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(records) == 8
    for record in records:
        for request, (likelihood, _) in zip(record["arguments"].values(), record["filtered_resps"], strict=True):
            prompt, choice = request.values()
            ids = np.array([engine.tokenizer.encode(prompt + choice)])
            ours = engine.log_probs({"tokens": ids[:, :-1], "labels": ids[:, 1:]})[0, -len(choice) :].sum()
            assert float(likelihood) == pytest.approx(float(ours), rel=1e-5)
