"""Runs the commands of docs/recipes.md, and checks what the page says of them."""

import contextlib
import io
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from megatron_lite.checkpoint import Checkpoint, list_checkpoints
from megatron_lite.cli import main
from tests.processes import ROOT, read_metrics


def run_page(page):
    """Write each YAML block to the file that its first line names, and run each `sh` block. Returns the outputs."""
    outputs = {}
    for language, block in re.findall(r"^```(sh|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "yaml":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line)
            if program != "megatron-lite":
                subprocess.run(["sh", "-c", line], check=True)
                continue
            # In this process, since a new one spends seconds on importing torch. Nor is a GEMM timed for the MFU.
            untimed = ["--peak-tflops", "1"] if words[0] == "train" else []
            with contextlib.redirect_stdout(io.StringIO()) as output:
                assert main(words + untimed) == 0, line
            outputs[" ".join(words[:2])] = output.getvalue()
    return outputs


def curve(run, key):
    return {record["iteration"]: record[key] for record in read_metrics(f"runs/{run}.jsonl", key)}


def test_the_recipes_do_what_their_page_says(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    outputs = run_page(ROOT / "docs/recipes.md")
    assert list(list_checkpoints("runs/trunk")) == [10, 20, 30, 35, 40]

    rates = curve("cool", "learning_rate")
    assert list(rates) == list(range(31, 41)) and rates[31] == 3e-3 and rates[40] < 3e-4
    assert curve("cool", "lm_loss")[31] == curve("trunk", "lm_loss")[31]

    assert "erplexity" in outputs["eval runs/mean"] and Path("exported/config.json").exists()
    assert Checkpoint("runs/tuned").iteration == 2

    norms = curve("trunk", "grad_norm")
    assert max(norms, key=norms.get) == 26 and "markup_text_document" in outputs["samples runs/trunk"]
    assert curve("replay", "grad_norm")[26] == norms[26] and 26 in curve("replay", "gradient_norm/embedding")
    assert max(curve("skipped", "grad_norm").values()) < norms[26] / 3
    assert curve("guarded", "spike_iterations") == {26: 1}
