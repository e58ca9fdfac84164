"""A checkpoint with Muon's state, every kind of mixer, MTP, experts and phases resumes to its known losses."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from tests.jobs import ZERO_3, layout
from tests.processes import read_metrics

FIXTURE = Path(__file__).parent / "version_2_kinds"
# The run that wrote it, on TP 2, and the losses that it went on to. It was saved in its second phase.
RUN = """--num-layers 3 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 8 --swiglu --normalization RMSNorm
    --disable-bias-linear --position-embedding-type rope --mixer gated_delta_net latent_attention attention
    --linear-num-key-heads 2 --linear-num-value-heads 2 --linear-key-head-dim 3 --linear-value-head-dim 5
    --q-lora-rank 5 --kv-lora-rank 7 --qk-head-dim 3 --qk-pos-emb-head-dim 4 --v-head-dim 6 --softmax-type learnable
    --mtp-num-layers 1 --num-experts 2 --moe-layer-freq 2 --moe-router-enable-expert-bias --moe-router-skip-muon
    --optimizer muon --muon-fp32-matmul-prec highest --spike-factor 100 --spike-window 2 --lr 3e-2
    --tokenizer-type NullTokenizer --vocab-size 12 --init-method-std 0.3 --seq-length 8 --global-batch-size 2
    --train-data-path 3 a 1 b --config phases.yaml --train-iters 6 --log-interval 1 --peak-tflops 1"""
PHASES = """
phases:
  - {after-iteration: 2, train-data-path: 1 a 2 b, seq-length: 12, rotary-base: 50}
  - {after-iteration: 5, train-data-path: b, seq-length: 4}
"""
LOSSES = {"lm_loss": [2.9885707, 2.7771735, 2.4488063], "mtp_1_loss": [2.5727393, 2.7938886, 2.4092119]}


def write_inputs():
    Path("phases.yaml").write_text(PHASES)
    for name, size in (("a", 97), ("b", 53)):
        with IndexedDatasetWriter(name, 13) as writer:
            writer.add_document(np.arange(size) ** 2 % size % 12)


def test_it_resumes_in_another_layout_to_its_known_losses(tmp_path, monkeypatch):
    Checkpoint(FIXTURE).verify()
    monkeypatch.chdir(tmp_path)
    write_inputs()
    shutil.copytree(FIXTURE, "run")
    words = f"{RUN} {layout(ep=2)} {ZERO_3} --load run --metrics-file metrics".split()
    run_ranks(lambda _: train(words), 2)
    for key, expected in LOSSES.items():
        assert [record[key] for record in read_metrics("metrics")] == pytest.approx(expected, rel=1e-5), key
