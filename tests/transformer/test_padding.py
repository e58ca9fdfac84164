"""Padding counts in no router statistic."""

import numpy as np
import pytest
import torch

from megatron_lite.comm import ParallelContext
from megatron_lite.kernels.backend import force_backend
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import MOE, NO_DROPOUT, layout

ROUTER = f"{MOE} {NO_DROPOUT} --num-layers 1 --moe-aux-loss-coeff 1 --moe-z-loss-coeff 0.1"
KINDS = ["seq_aux_loss", "aux_loss"]


def padded(lengths, to):
    batch = jobs.batch(size=len(lengths), length=32)
    real = np.arange(to) < np.array(lengths)[:, None]
    return {"tokens": batch["tokens"][:, :to] * real, "labels": np.where(real, batch["labels"][:, :to], -100)}


def statistics(flags, batch, dtype="float64", device="cpu"):
    engine = Engine(jobs.job(ROUTER, flags, dtype=dtype), context=ParallelContext(device=torch.device(device)))
    result = engine.compute_gradients(batch)
    return result.balancing_loss, result.z_loss, result.expert_loads, engine.gradients()


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch_gives_the_losses_loads_and_gradients_of_the_bare_one(kind):
    flags = f"--moe-router-load-balancing-type {kind} --micro-batch-size 2"
    bare = statistics(flags, padded([7, 7], to=7))
    for length in (8, 32):
        torch.testing.assert_close(statistics(flags, padded([7, 7], to=length)), bare, rtol=0, atol=1e-12)


def test_samples_of_different_lengths_count_as_they_would_alone():
    both = padded([3, 12], to=16)
    alone = [statistics("", {key: rows[n : n + 1, :end] for key, rows in both.items()}) for n, end in [(0, 3), (1, 12)]]
    balancing, z_loss, loads, _ = statistics("--micro-batch-size 2", both)
    assert [balancing, z_loss] == pytest.approx(np.mean([one[:2] for one in alone], axis=0))
    assert loads[0] == np.sum([one[2][0] for one in alone], axis=0).tolist()


def test_a_masked_end_of_document_is_no_padding():
    batch = jobs.batch(size=1) | {"loss_mask": np.arange(16)[None] < 15}
    assert sum(statistics("--eod-mask-loss", batch)[2][0]) == 2 * 16
    assert sum(statistics("", batch)[2][0]) == 2 * 15


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_the_same_under_any_layout(kind):
    flags = f"{ROUTER} {layout(tp=2, cp=2, ep=2)} --moe-router-load-balancing-type {kind} --micro-batch-size 2"
    batches = [padded([3, 16, 0, 9], to=16), padded([16, 16, 1, 2], to=16)]
    assert_matches_single_process(f"{flags} --moe-router-enable-expert-bias", 8, batches=batches)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_triton_weighs_the_tokens_as_torch_does(device):
    pytest.importorskip("triton")
    found = []
    for backend in ("triton", "torch"):
        with force_backend(backend):
            found.append(statistics("--micro-batch-size 2", padded([3, 8], to=8), "float32", device))
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)
