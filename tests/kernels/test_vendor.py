import importlib.util
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from megatron_lite.comm import ParallelContext
from megatron_lite.config import validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import Library
from megatron_lite.kernels.vendor import transformer_engine
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, layout

TE, FP8, APEX = "--transformer-impl transformer_engine", "--fp8-format hybrid", "--use-apex"
PACKAGES = {TE: "transformer_engine", FP8: "transformer_engine", APEX: "amp_C"}
WIDE = "--hidden-size 128 --ffn-hidden-size 256 --moe-ffn-hidden-size 64 --seq-length 64 --init-method-std 0.02 --bf16"


@pytest.mark.parametrize(
    ("flag", "way_out"),
    [(TE, r"transformer_engine\[pytorch\]"), (APEX, "NVIDIA/apex.*unrelated")],
)
def test_a_missing_library_is_an_error_that_says_how_to_install_it(flag, way_out):
    if importlib.util.find_spec(PACKAGES[flag]):
        pytest.skip("it is installed")
    with pytest.raises(ConfigError, match=way_out):
        Engine(jobs.job(LLAMA, WIDE, flag, dtype=None), context=ParallelContext())


def test_a_dry_run_needs_neither_library():
    engine = Engine(jobs.job(LLAMA, WIDE, FP8, APEX, dtype=None), context=ParallelContext(device=torch.device("meta")))
    assert engine.train_step(jobs.batch(length=64)).samples == 4


def test_neither_library_nor_the_compiler_is_imported_unasked():
    code = "import sys, megatron_lite.training; print({'apex', 'transformer_engine', 'torch._dynamo'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(FP8, "--bf16"), (f"{FP8} --bf16", "multiples of 16.*--ffn-hidden-size"), (f"{TE} --compile", "Keep one")],
)
def test_what_the_libraries_cannot_do_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(jobs.job(LLAMA, flags, dtype=None), 1)


@pytest.mark.parametrize("backend", ["flash", "fused"])
def test_a_named_attention_backend_is_not_left_to_transformer_engines_own_choice(backend, monkeypatch):
    asked, ours = [], transformer_engine.attention

    def attention(*arguments, **options):
        asked.append(options["backend"])
        return ours(*arguments, **options)

    without_the_package = Library(attention=partial(transformer_engine._attention, None))
    monkeypatch.setattr(transformer_engine, "library", lambda *_: without_the_package)
    monkeypatch.setattr(transformer_engine, "attention", attention)
    job = jobs.job(LLAMA, WIDE, TE, f"--attention-backend {backend}", dtype=None)
    Engine(job, context=ParallelContext()).train_step(jobs.batch(length=64))
    assert set(asked) == {backend}


def on_gpu(flag, *flags):
    """The first gradients, and the weights after two steps."""
    if flag and not importlib.util.find_spec(PACKAGES[flag]):
        pytest.skip(f"{PACKAGES[flag]} is not installed")
    job = jobs.job(*flags, WIDE, NO_DROPOUT, "--lr 1e-3", flag, dtype=None)

    def rank(_):
        engine = Engine(job)
        result = engine.compute_gradients(jobs.batch(length=64))
        gradients = engine.gradients()
        engine.apply_gradients(result)
        engine.train_step(jobs.batch(length=64, seed=1))
        return gradients, engine.weights()

    return run_ranks(rank, job.model.layout().world_size, device="cuda")[0]


def distance(ours, theirs):
    ours, theirs = (torch.cat([tensors[name].flatten() for name in ours]) for tensors in (ours, theirs))
    return float((ours - theirs).norm() / ours.norm())


# bf16 keeps 8 bits of a value, and E5M2 3.
@pytest.mark.gpu
@pytest.mark.parametrize(("flag", "tolerance"), [(TE, 3e-2), (APEX, 3e-2), (FP8, 2e-1)])
@pytest.mark.parametrize(
    "model", [GPT, f"{LLAMA} {layout(tp=2, sp=True)}", f"{MOE} --moe-router-topk 4"], ids=["gpt", "tp", "moe"]
)
def test_a_library_gives_our_gradients_and_weights(model, flag, tolerance):
    for theirs, ours in zip(on_gpu(flag, model), on_gpu("", model), strict=True):
        assert theirs.keys() == ours.keys()
        assert distance(ours, theirs) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("model", [LLAMA, f"{MOE} --moe-router-topk 4"], ids=["dense", "moe"])
def test_keeping_fp8_weights_for_a_step_changes_no_value(model, monkeypatch):
    kept = on_gpu(FP8, model, "--micro-batch-size 1")
    monkeypatch.setattr("megatron_lite.engine.rank.steady_weights", lambda _: nullcontext())
    for ours, afresh in zip(kept, on_gpu(FP8, model, "--micro-batch-size 1"), strict=True):
        assert distance(ours, afresh) < 1e-3


@pytest.mark.gpu
def test_fp8_recompute_repeats_the_forward_pass():
    recomputed, plain = on_gpu(FP8, LLAMA, "--recompute-granularity full"), on_gpu(FP8, LLAMA)
    assert distance(plain[0], recomputed[0]) < 1e-3
