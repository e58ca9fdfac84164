"""Under the V schedule rank 0 has the embedding and the head, which nothing else may take to be on the last rank."""

import pytest

from megatron_lite.comm import ParallelContext
from megatron_lite.config import plan_pipeline
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.models import GPTModel
from megatron_lite.tensor_parallel import Scope
from megatron_lite.testing import assert_matches_single_process
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, ZERO, ZERO_2, ZERO_3, layout

V = "--pipeline-schedule zero-bubble-v"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        pytest.param(f"{GPT} {layout(pp=2)} {ZERO} --pipeline-split 0 2 1 0", 4, id="tied, with bare ends"),
        pytest.param(f"{GPT} {layout(pp=3)} --mtp-num-layers 1 --global-batch-size 7", 3, id="tied MTP"),
        pytest.param(f"{LLAMA} {layout(pp=2)} {ZERO_2} --mtp-num-layers 1 --global-batch-size 2", 4, id="untied MTP"),
        pytest.param(f"{GPT} {layout(pp=2)} {ZERO_3} --recompute-granularity full", 4, id="tied ZeRO-3"),
        pytest.param(f"{GPT} {layout(tp=2, pp=2, sp=True)} --lora-rank 2", 4, id="tied LoRA"),
        pytest.param(f"{MOE} {layout(pp=2, ep=2)} --pipeline-late-receives", 4, id="experts"),
    ],
)
def test_it_matches_one_process(flags, ranks):
    assert_matches_single_process(f"{flags} {V}", ranks, steps=2)


def test_its_checkpoint_resumes_in_another_layout_and_evaluates_alike(tmp_path):
    def train_and_save(engine):
        engine.train_step(jobs.batch())
        engine.save(tmp_path / "v")
        return engine.eval_step(jobs.batch(size=5, seed=1)).loss, engine.train_step(jobs.batch(seed=2)).loss

    def resume(engine):
        engine.load(tmp_path / "v")
        return engine.eval_step(jobs.batch(size=5, seed=1)).loss, engine.train_step(jobs.batch(seed=2)).loss

    expected = jobs.on_engines(jobs.job(GPT, layout(pp=2), V), train_and_save)[0]
    assert jobs.on_engines(jobs.job(GPT, layout(pp=2)), resume)[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--decoder-last-pipeline-num-layers 1", "4 stages with --pipeline-split"),
        ("--pipeline-split 2 1", "runs 2 model chunks"),
        ("--num-virtual-stages-per-pipeline-rank 3", "runs 2 model chunks"),
    ],
)
def test_flags_that_mean_another_placement_are_refused(flags, advice):
    with pytest.raises(ConfigError, match=advice):
        plan_pipeline(jobs.job(GPT, V, flags).model, 2)


def test_a_last_chunk_built_by_hand_takes_the_first_ones_embedding():
    config = jobs.job(GPT, layout(pp=2), V, "--max-position-embeddings 16").model
    scope = Scope(ParallelContext.fake(Layout(pp=2)), 0)
    first = GPTModel(config, scope=scope)
    with pytest.raises(ConfigError, match="first_chunk"):
        GPTModel(config, vp_stage=1, scope=scope)
    last = GPTModel(config, vp_stage=1, scope=scope, first_chunk=first)
    assert last.output_layer.weight is first.embedding.word_embeddings.weight
