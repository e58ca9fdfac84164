"""A reward model is `transformers`' sequence classifier."""

import json

import pytest
import torch

from megatron_lite.architecture.flops import head_flops
from megatron_lite.convert import export_checkpoint, import_checkpoint
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.data import ByteTokenizer
from megatron_lite.errors import ConfigError
from megatron_lite.inference import InferenceModel
from megatron_lite.planner import predict
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs

transformers = pytest.importorskip("transformers")
from tests.convert.huggingface import hf_models as hf  # noqa: E402

Classifier = transformers.AutoModelForSequenceClassification


def squared_score(scores, batch):
    return (scores.squeeze(-1) - batch["labels"] / 50).square()


def last_scores(engine):
    (chunk,) = engine.model.eval()
    with torch.no_grad():
        return chunk(torch.as_tensor(hf.BATCH["tokens"]))[:, -1]


def load(folder):
    model, report = Classifier.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_scores(model):
    with torch.no_grad():
        return torch.cat([model(ids[None]).logits for ids in torch.as_tensor(hf.BATCH["tokens"])])


def test_each_familys_classifier_is_one_that_transformers_has():
    named = {name: family.classifier for name, family in all_families().items() if family.classifier}
    theirs = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    assert named.items() <= theirs.items()


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "qwen3_moe"])
def test_a_classifier_imports_and_exports_with_its_scores(name, tmp_path):
    original = Classifier.from_config(hf.config_of(name, num_labels=1)).eval()
    hf.randomize(original)
    original.save_pretrained(tmp_path / "theirs")
    import_checkpoint(tmp_path / "theirs", tmp_path / "ours")
    engine = Engine.from_checkpoint(tmp_path / "ours", jobs.job(hf.RUN, dtype="float32"))
    hf.assert_same_logits(last_scores(engine), their_scores(original))
    back = load(hf.export(tmp_path / "ours", tmp_path / "back"))
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)
    hf.assert_same_logits(their_scores(back), their_scores(original))


@pytest.mark.parametrize(("tied", "flags"), [(True, ""), (False, ""), (True, "--lora-rank 2")])
def test_a_language_model_becomes_a_reward_model_that_resumes_and_exports(tied, flags, tmp_path):
    base = hf.random_model("llama", tie_word_embeddings=tied, vocab_size=257, pad_token_id=256)
    base.save_pretrained(tmp_path / "base")
    run = jobs.job(hf.RUN, flags, f"--reward-head --pretrained-checkpoint {tmp_path}/base", dtype="float32")
    engine = Engine(run, loss=squared_score, tokenizer=ByteTokenizer())
    first = engine.weights()
    assert torch.equal(first["embedding.word_embeddings.weight"], base.model.embed_tokens.weight)
    assert first["score.weight"].any() and "output_layer.weight" not in first
    engine.train_step(hf.BATCH)
    assert not torch.equal(engine.weights()["score.weight"], first["score.weight"])
    engine.save(tmp_path / "run")

    with pytest.warns(UserWarning, match="no pad_token_id"):
        folder = hf.export(tmp_path / "run", tmp_path / "exported")
    hf.assert_same_logits(their_scores(load(folder)), last_scores(engine))
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["LlamaForSequenceClassification"]

    def resumed(_):
        split = jobs.job(hf.RUN, jobs.layout(tp=2, pp=2, sp=True), dtype="float32")
        return Engine.from_checkpoint(tmp_path / "run", split, resume=True, loss=squared_score).eval_step(hf.BATCH).loss

    assert hf.run_ranks(resumed, 4) == pytest.approx([engine.eval_step(hf.BATCH).loss] * 4, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [(jobs.layout(tp=2, pp=2, sp=True), 4), (f"{jobs.layout(tp=2, cp=2)} {jobs.ZERO_3} --lora-rank 2", 4)],
)
def test_its_gradients_are_those_of_one_process(flags, ranks):
    job = jobs.job(jobs.GPT, "--reward-head --num-layers 2 --global-batch-size 2", flags)
    assert_matches_single_process(job, ranks, steps=2, loss=squared_score)


def test_what_needs_logits_refuses_it(tmp_path):
    engine = Engine(jobs.job(jobs.LLAMA, "--reward-head"), loss=squared_score)
    saved = engine.save(tmp_path / "run")
    with pytest.raises(ConfigError, match="is a reward model"):
        InferenceModel(saved)
    with pytest.raises(ConfigError, match="reward_head"):
        export_checkpoint(saved, tmp_path / "out", "megatron")
    with pytest.raises(ConfigError, match="--reward-head is off here but on there"):
        Engine(jobs.job(jobs.LLAMA, f"--load {saved}"))


def test_a_classifier_of_several_labels_is_refused(tmp_path):
    Classifier.from_config(hf.config_of("llama", num_labels=3)).save_pretrained(tmp_path / "theirs")
    with pytest.raises(ConfigError, match="one label"):
        import_checkpoint(tmp_path / "theirs", tmp_path / "ours")


def test_a_plan_counts_no_logits():
    plain, reward = (jobs.job(jobs.LLAMA, "--vocab-size 50000", flag, dtype=None) for flag in ("", "--reward-head"))
    assert head_flops(reward.model) == 6 * 16
    assert predict(reward, 1, "h100-sxm").peak_memory_bytes < predict(plain, 1, "h100-sxm").peak_memory_bytes
