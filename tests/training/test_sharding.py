"""ZeRO-2, ZeRO-3 and hybrid sharding. `test_any_layout.py` combines them with everything else."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from megatron_lite.config import validate_job
from megatron_lite.convert import reshard_checkpoint
from megatron_lite.errors import ConfigError, JobError
from megatron_lite.models.distribution import distribute
from megatron_lite.optim.layer_bucket import GatheredBucket, LayerBucket
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine
from megatron_lite.transformer import compiling
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, ZERO, ZERO_2, ZERO_3, layout, on_engines

HYBRID = "--num-distributed-optimizer-instances 2"
RUNS_OF_TWO = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"
PLUGGED = f"{jobs.PLUGINS} --mixer convolution value_norm attention --feed-forward bilinear mlp mlp"


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [
        (f"{LLAMA} {ZERO_3} {RUNS_OF_TWO} --mtp-num-layers 2", 2),
        (f"{GPT} {ZERO_3} {layout(pp=2)} --pipeline-schedule zero-bubble", 4),
        (f"{LLAMA} {ZERO_3} {layout(pp=2)} --pipeline-schedule zero-bubble-v --optimizer muon", 4),
        (f"{LLAMA} {ZERO_2} {HYBRID} --global-batch-size 8", 4),
        (f"{MOE} {ZERO_3} {layout(ep=2)}", 2),
        (f"{MOE} {ZERO_3} --num-experts 48 --moe-router-topk 1 --moe-router-pre-softmax --num-layers 1", 2),
        (f"{LLAMA} {ZERO_3} {PLUGGED} --lora-rank 3", 2),
        (f"{LLAMA} {ZERO_3} {PLUGGED} {layout(tp=2)} --no-overlap-param-gather --no-overlap-grad-reduce", 4),
    ],
    ids=[
        "recompute and MTP",
        "tied, deferred",
        "V with Muon",
        "hybrid",
        "experts alone",
        "idle experts",
        "LoRA",
        "plug-ins",
    ],
)
def test_sharded_gradients_match_one_process(flags, world_size):
    assert_matches_single_process(flags, world_size, steps=2)


def test_a_custom_head_is_sharded_and_a_weight_that_one_rank_skips_changes_no_order():
    class Head(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.usual = nn.Linear(config.hidden_size, 3)
            self.rare = nn.Linear(config.hidden_size, 3)

        def forward(self, hidden):
            return self.usual(hidden) + (self.rare(hidden) if hidden[0, 0, 0] > 0 else 0)

    def loss(outputs, batch):
        return F.cross_entropy(outputs.transpose(1, 2), batch["labels"] % 3, reduction="none")

    assert_matches_single_process(f"{LLAMA} {ZERO_3}", 2, steps=2, head=Head, loss=loss)


@pytest.mark.parametrize(
    ("flags", "level"),
    [("", 0), (ZERO, 1), (f"{ZERO} {ZERO_2}", 2), ("--use-torch-fsdp2", 3), (f"--use-megatron-fsdp {ZERO_2}", 2)],
)
def test_a_strategy_decides_the_level_and_otherwise_the_switches(flags, level):
    assert jobs.job(GPT, flags).optimizer.zero_level == level


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (HYBRID, "nothing is sharded"),
        (f"{ZERO_3} {HYBRID}", "does not divide the 3 rank"),
        (f"{ZERO} --data-parallel-sharding-strategy no_shard", "Keep one of them"),
    ],
)
def test_contradictions_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(jobs.job(GPT, flags, "--global-batch-size 3"), 3)


def test_the_model_is_built_without_its_matrices_and_starts_from_the_same_bits(monkeypatch):
    flags = (LLAMA, PLUGGED, "--bf16")
    (whole,) = on_engines(jobs.job(*flags, dtype=None), lambda engine: engine.weights())

    def check_and_distribute(chunks, *arguments):
        matrices = [param for param in chunks[0].parameters() if param.dim() > 1]
        assert {param.untyped_storage().nbytes() for param in matrices} == {2}
        return distribute(chunks, *arguments)

    monkeypatch.setattr("megatron_lite.engine.rank.distribute", check_and_distribute)
    for weights in on_engines(jobs.job(*flags, ZERO_3, dtype=None), lambda engine: engine.weights(), 4):
        torch.testing.assert_close(weights, whole, rtol=0, atol=0)


def whole_buffers(engine, name):
    buckets = [bucket for bucket in engine.state.buckets if isinstance(bucket, LayerBucket)]
    return sum(getattr(bucket, name).untyped_storage().nbytes() > 0 for bucket in buckets)


@pytest.mark.parametrize(("recompute", "most_gradients"), [("", 2), ("--recompute-granularity full", 1)])
def test_two_layers_are_whole_at_a_time_and_none_between_steps(monkeypatch, recompute, most_gradients):
    collect = LayerBucket.collect
    engines = []
    seen = []

    def watch(bucket):
        collect(bucket)
        seen.extend((whole_buffers(engine, "params"), whole_buffers(engine, "grads")) for engine in engines)

    def step(engine):
        engines.append(engine)
        engine.train_step(jobs.batch())
        engine.eval_step(jobs.batch())
        return whole_buffers(engine, "params"), whole_buffers(engine, "grads")

    monkeypatch.setattr(LayerBucket, "collect", watch)
    assert on_engines(jobs.job(GPT, ZERO_3, recompute, "--position-embedding-type rope"), step, 2) == [(0, 0)] * 2
    assert tuple(map(max, zip(*seen, strict=True))) == (2, most_gradients)


def test_a_script_sees_the_same_model_evaluation_and_edits_as_without_sharding():
    tokens = torch.as_tensor(jobs.batch()["tokens"])

    def script(engine):
        engine.train_step(jobs.batch())
        (model,) = engine.model
        engine.state.edit_weights(lambda shard: shard.tensor.mul_(0.5))
        edited = [param.detach().clone() for param in model.parameters()]
        engine.train_step(jobs.batch(seed=1))
        engine.check_replicas()
        loss = engine.eval_step(jobs.batch(size=3)).loss
        return edited, loss, model(tokens).detach(), engine.weights(), engine.weight_norm()

    flags = (LLAMA, jobs.NO_DROPOUT, "--lora-rank 2")
    (expected,) = on_engines(jobs.job(*flags), script)
    for found in on_engines(jobs.job(*flags, ZERO_3), script, 2):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


def test_instances_that_have_drifted_apart_are_found():
    def drift(engine):
        bucket = next(bucket for bucket in engine.optimizer.buckets if isinstance(bucket, GatheredBucket))
        bucket.owned_weights[0] += engine.context.rank == 2
        with pytest.raises(JobError, match=r"Replicas have diverged: output_layer\.weight"):
            engine.check_replicas()

    on_engines(jobs.job(LLAMA, ZERO_3, HYBRID), drift, 4)


@pytest.mark.parametrize(
    "precision", ["--fp16 --initial-loss-scale 2e6 --hysteresis 1", "--bf16 --grad-reduce-in-bf16"]
)
def test_16_bits_give_the_bits_of_zero_1_in_one_micro_batch(precision):
    def train(engine):
        scales = [engine.train_step(jobs.batch(seed=seed)).loss_scale for seed in range(6)]
        return scales, engine.optimizer.steps, engine.weights()

    flags = (LLAMA, precision, "--micro-batch-size 2 --num-layers 1 --clip-grad 0")
    expected, _ = on_engines(jobs.job(*flags, ZERO, dtype=None), train, 2)
    found, _ = on_engines(jobs.job(*flags, ZERO_3, dtype=None), train, 2)
    assert expected[1] > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_share_of_16_bit_weights_is_its_own_master_copy():
    def dtypes(engine):
        return {bucket.owned_weights.dtype for bucket in engine.state.buckets if isinstance(bucket, GatheredBucket)}

    job = jobs.job(LLAMA, ZERO_3, "--bf16 --num-layers 1", dtype=None)
    assert on_engines(job, dtypes, 2) == [{torch.float32}] * 2


def test_a_checkpoint_moves_between_any_two_levels(tmp_path):
    levels = ["", ZERO, ZERO_2, ZERO_3]
    # Each ordered pair of levels is once in this walk.
    walk = [0, 1, 2, 3, 0, 2, 0, 3, 1, 3, 2, 1, 0]
    model = (LLAMA, "--num-layers 1 --global-batch-size 2")

    def run(_):
        engines = [Engine(jobs.job(*model, level)) for level in levels]
        for step, level in enumerate(walk):
            engine = engines[level]
            if step:
                engine.load(tmp_path)
            engine.train_step(jobs.batch(size=2, seed=step))
            engine.save(tmp_path, background=level == 3)
            engine.saver.finish()
        return engine.weights()

    def unbroken(engine):
        for step in range(len(walk)):
            engine.train_step(jobs.batch(size=2, seed=step))
        return engine.weights()

    (expected,) = on_engines(jobs.job(*model), unbroken)
    torch.testing.assert_close(run_ranks(run, 2)[0], expected, rtol=1e-9, atol=1e-12)


def test_reshard_writes_the_files_that_the_sharded_run_would(tmp_path):
    model = (LLAMA, "--lora-rank 2")
    sharded = jobs.job(*model, ZERO_3, HYBRID)
    on_engines(jobs.job(*model), lambda engine: engine.save(tmp_path / "one"))
    saved, *_ = on_engines(sharded, lambda engine: engine.save(tmp_path / "four"), 4)
    rewritten = reshard_checkpoint(tmp_path / "one", tmp_path / "rewritten", sharded, 4)

    def contents(folder):
        return {file.name: load_file(file) for file in folder.glob("*.safetensors")}

    assert len(contents(saved)) > 1
    torch.testing.assert_close(contents(rewritten), contents(saved), rtol=0, atol=0)


def test_a_compiled_graph_finds_the_gradients_of_weights_that_move(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend="aot_eager"))
    compiling._compiled.cache_clear()
    try:
        assert_matches_single_process(f"{LLAMA} {jobs.NO_DROPOUT} {ZERO_3} --compile", 2, steps=2)
    finally:
        compiling._compiled.cache_clear()
        torch._dynamo.reset()


def test_a_dropped_engine_frees_its_buckets():
    def use(_):
        engine = Engine(jobs.job(LLAMA, ZERO_3))
        engine.train_step(jobs.batch())
        return [weakref.ref(bucket) for bucket in engine.optimizer.buckets]

    buckets, _ = run_ranks(use, 2)
    gc.collect()
    assert not any(bucket() for bucket in buckets)
