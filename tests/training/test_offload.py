"""Offloading changes where tensors wait, and no bit of a run. On a CPU a copy happens only when it is waited for."""

import re

import pytest
import torch

from megatron_lite.cli import main
from megatron_lite.comm import Work
from megatron_lite.comm.host import HostLink
from megatron_lite.config import parse_job, validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.optim import offload
from megatron_lite.planner import plan_job
from megatron_lite.testing import assert_matches_single_process
from tests import jobs
from tests.jobs import DELTA_NET, GPT, LLAMA, MOE, ZERO, ZERO_2, ZERO_3, layout

OPTIMIZER = "--optimizer-cpu-offload"
LAYERS = "--cpu-offloading-num-layers 2"
V = "--pipeline-schedule zero-bubble-v"
SELECTIVE = "--recompute-granularity selective --recompute-modules"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(offload, "PIECE_SIZE", 256)


def everything(engine):
    state = engine.state
    return engine.weights() | state.gather(state.moments(unique=True))


def train(engine, steps=range(3)):
    losses = [engine.train_step(jobs.batch(seed=step)).loss for step in steps]
    return {"losses": torch.tensor(losses), "norm": torch.tensor(engine.weight_norm()), **everything(engine)}


def run(flags, function=train, ranks=1):
    return jobs.on_engines(jobs.job(flags, dtype=None), function, ranks)[0]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        pytest.param("--bf16 --clip-grad 0.01", 1, id="clipped"),
        pytest.param("--fp16 --initial-loss-scale 1e30 --hysteresis 1", 1, id="skipped"),
        pytest.param(f"--bf16 {ZERO} --optimizer sgd --freeze *.0.mlp.*", 2, id="ZeRO-1, SGD, frozen"),
        pytest.param(f"--bf16 {ZERO_2} --optimizer muon", 2, id="ZeRO-2, Muon"),
        pytest.param(f"--bf16 {ZERO_3}", 2, id="ZeRO-3"),
    ],
)
def test_an_offloaded_optimizer_gives_the_same_bits(flags, ranks):
    flags = f"{LLAMA} --num-layers 2 {flags}"
    assert_same_bits(run(f"{flags} {OPTIMIZER}", ranks=ranks), run(flags, ranks=ranks))


def test_a_fraction_leaves_the_rest_on_the_device():
    def held(engine):
        return engine.state.bytes_held()[2], engine.optimizer.offload.host_bytes, train(engine)

    whole, none, expected = run(f"{GPT} --bf16", held)
    on_device, on_host, actual = run(f"{GPT} --bf16 {OPTIMIZER} --optimizer-offload-fraction 0.5", held)
    assert none == 0
    assert on_device + on_host == whole
    assert 0.5 * whole <= on_host < 0.7 * whole
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(("before", "after"), [(OPTIMIZER, ""), ("", OPTIMIZER)])
def test_a_background_save_resumes_with_or_without_it(tmp_path, before, after):
    def save_and_go_on(engine):
        train(engine, [0])
        engine.save(tmp_path, background=True)
        later = train(engine, [1, 2])
        engine.saver.finish()
        return later

    def resume(engine):
        engine.load(tmp_path)
        return train(engine, [1, 2])

    expected = run(f"{GPT} --bf16 {before}", save_and_go_on)
    assert_same_bits(run(f"{GPT} --bf16 {after}", resume), expected)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        pytest.param(f"{GPT} {layout(pp=2)} --pipeline-split 2 0 2 1 --num-layers 5 {V}", 2, id="V"),
        pytest.param(f"{LLAMA} {ZERO_3} --recompute-granularity full --recompute-method block", 2, id="ZeRO-3"),
        pytest.param(f"{MOE} {layout(ep=2)} {SELECTIVE} layernorm moe_act core_attn", 2, id="experts"),
        pytest.param(f"{LLAMA} {DELTA_NET} --mixer gated_delta_net {SELECTIVE} gdn_norm_out mlp", 1, id="delta net"),
    ],
)
def test_offloaded_activations_match_one_process(flags, ranks):
    assert_matches_single_process(f"{flags} {LAYERS} {OPTIMIZER}", ranks, steps=2)


@pytest.mark.parametrize(
    ("frozen", "fetches"),
    [("decoder.layers.0.*", 0), ("*.0.*norm* *.0.self_attention.* *.0.*fc1* *.0.*fc2.weight", 1)],
    ids=["a whole layer", "all but its last bias"],
)
def test_no_copy_is_left_in_flight_behind_a_frozen_layer(monkeypatch, frozen, fetches):
    """On a GPU it would go on writing to memory that has been freed."""
    started = []
    finished = []
    fetch = HostLink.fetch

    def follow(link, sources):
        copies, work = fetch(link, sources)
        started.append(work)
        return copies, Work(lambda: (work.wait(), finished.append(work)))

    monkeypatch.setattr(HostLink, "fetch", follow)
    flags = f"{GPT} {jobs.NO_DROPOUT} --num-layers 2 {LAYERS} {SELECTIVE} layernorm --freeze embedding.* {frozen}"
    run(flags, lambda engine: engine.train_step(jobs.batch(1)))
    assert finished == started
    assert len(started) == fetches


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), ("--lora-rank 2", 1), (ZERO_3, 2)])
def test_weights_are_never_copied(monkeypatch, flags, ranks):
    """If any were, twice the micro-batch would not move twice the bytes."""
    stored = []
    store = HostLink.store

    def count(link, targets, sources):
        stored.extend(source.nbytes for source in sources)
        return store(link, targets, sources)

    def bytes_moved(size):
        stored.clear()
        settings = f"{LLAMA} {jobs.NO_DROPOUT} {LAYERS} {flags} --micro-batch-size {size}"
        run(settings, lambda engine: engine.train_step(jobs.batch(size * ranks)), ranks)
        return sum(stored)

    monkeypatch.setattr(HostLink, "store", count)
    assert bytes_moved(2) == 2 * bytes_moved(1) > 0


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--optimizer-offload-fraction 0.5", "needs --optimizer-cpu-offload"),
        (f"{OPTIMIZER} --optimizer-offload-fraction 2", "from 0 to 1"),
        (f"{LAYERS} {layout(pp=3)} --pipeline-split 1 1 1", "would offload nothing"),
        (f"{LAYERS} --recompute-granularity full --recompute-num-layers 3", "would offload nothing"),
        ("--fine-grained-activation-offloading", "Use --cpu-offloading-num-layers"),
    ],
)
def test_what_would_do_nothing_is_refused(flags, advice):
    with pytest.raises(ConfigError, match=advice):
        validate_job(parse_job(f"{GPT} {flags}".split()).job, None)


def test_the_planner_says_when_offloading_would_make_a_job_fit(capsys):
    assert main(["plan", "--preset", "llama3-8b", "--bf16", "--gpus", "1", "--hardware", "h100-sxm"]) == 0
    assert "It fits with --optimizer-cpu-offload, in 89.75 GiB" in capsys.readouterr().err


def test_auto_parallel_offers_to_offload_activations_where_the_state_alone_will_not_do(capsys):
    flags = "--preset llama3-8b --bf16 --seq-length 16384 --recompute-activations --world-size 1 --hardware h100-sxm"
    assert main(["train", "--dry-run", "--auto-parallel", *flags.split()]) == 2
    offer = re.search(r"It fits with (.*), in ([\d.]+) GiB of host memory", capsys.readouterr().err)
    assert set(offer[1].split()) == {OPTIMIZER, "--cpu-offloading-num-layers", "31"}
    plan = plan_job(f"{flags} {offer[1]}", 1, top=1)[0]
    assert plan.fits
    assert plan.offloaded_bytes / 2**30 == pytest.approx(float(offer[2]), abs=0.1)
