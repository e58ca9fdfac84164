"""What a script can get wrong. It is read as the command line would read it, or gets one clear error."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_lite import GPTModel, TransformerConfig
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.config import JobConfig, as_parsed
from megatron_lite.convert import ExportOptions, export_checkpoint
from megatron_lite.data.chat import install
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.inference import InferenceModel, Sampling, evaluate, generate
from megatron_lite.models.stored import Metadata
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint
from megatron_lite.training import Engine, train

SIZES = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 32, "max_position_embeddings": 8}
IDS = torch.ones(1, 8, dtype=torch.int64)
BATCH = {"tokens": IDS, "labels": IDS}


def model(**changes):
    return TransformerConfig(**SIZES | changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Engine(model()).save(tmp_path_factory.mktemp("run"))


def test_values_are_read_as_on_the_command_line():
    job = JobConfig(model=model(hidden_size=16.0, add_bias_linear="false", lora_target_modules="linear_qkv"))
    job.optimizer.lr, job.training.train_iters, job.data.data_path = "1e-4", 1e3, Path("web")
    job = as_parsed(job).job
    assert (job.model.add_bias_linear, job.model.lora_target_modules) == (False, ("linear_qkv",))
    assert repr((job.model.hidden_size, job.training.train_iters, job.optimizer.lr)) == "(16, 1000, 0.0001)"
    assert job.data.data_path == ("web",)
    assert as_parsed(["--seed", 3, "--save", Path("run")]).job.training.seed == 3


def test_a_misspelled_setting_is_named():
    job = JobConfig(model=model())
    assert as_parsed(job).notices == []
    job.optimizer.weight_decya = 0
    [notice] = as_parsed(job).notices
    assert "optimizer.weight_decya" in notice and "Did you mean --weight-decay?" in notice


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: GPTModel(model(hidden_size=16.5)), "--hidden-size is 16.5: expected a whole number"),
        (lambda: Engine(model(num_layers=None)), "--num-layers must be given"),
        (lambda: Engine(model(window_size=4)), "Use LEFT,0"),
        (lambda: Engine(Path("job.yaml")), "--config"),
        (lambda: Engine("--save 'run"), "No closing quotation"),
        (lambda: Engine(model(), tokenizer="gpt2"), "--tokenizer-model gpt2"),
        (lambda: Engine(model(), head=torch.nn.Linear(16, 1), loss=min), "a function that builds one"),
        (lambda: Engine(model(), loss=lambda *_: 1.0).train_step(BATCH), "returned a float"),
        (lambda: Engine(model(), head=lambda _: torch.nn.LazyLinear(1), loss=min), "lazy module"),
        (lambda: quantize_checkpoint("a", "b", [1], "fp8"), "QuantizeOptions"),
        (lambda: train("--dry-run"), "asks for no training"),
        (lambda: Sampling(temperature="1"), "must be a number"),
        (lambda: export_checkpoint("a", "b", "hf", {"dtype": "float16"}), "ExportOptions"),
        (lambda: export_checkpoint("a", "b", "hf", ExportOptions(max_shard_bytes="5GB")), "must be a number"),
    ],
)
def test_a_bad_setting_is_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((IDS, IDS), "a sample is a Tensor"),
        (iter([BATCH]), "this is a list_iterator"),
        ({"tokens": [[1, 2], [1]], "labels": [[1, 2], [1]]}, "different lengths"),
        (BATCH | {"words": [list("abcdefgh")]}, "'words' must be numbers"),
        (BATCH | {"loss_mask": IDS[..., None]}, "3 dimensions"),
        ({"tokens": IDS[:, :0], "labels": IDS[:, :0]}, "no tokens"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises(DataError, match=message):
        Engine(model()).train_step(batch)


def test_inference_takes_arrays_and_refuses_text(saved):
    loaded, tokens = InferenceModel(saved), list(range(20))
    assert evaluate(loaded, np.array(tokens, dtype=np.uint16), 8) == evaluate(loaded, tokens, 8)
    assert list(generate(loaded, torch.tensor([1, 2]), 3)) == list(generate(loaded, [1, 2], 3))
    for prompt in ("text", [[1, 2]], [1.5]):
        with pytest.raises(DataError, match="flat list of whole numbers"):
            next(generate(loaded, prompt, 3))
    with pytest.raises(ConfigError, match="--micro-batch-size is -1"):
        evaluate(loaded, tokens, 8, micro_batch_size=-1)


def test_unknown_metadata_is_named(saved):
    checkpoint = Checkpoint(saved)
    checkpoint.metadata["curriculum"] = {"stage": 2}
    with pytest.warns(UserWarning, match="neither reads nor saves again: curriculum"):
        Metadata.of(checkpoint)


def test_the_demo_makes_no_folder_of_a_url(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--folder", "gs://bucket/run"]) == 2
    assert "is a URL" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_run_keeps_the_special_tokens_that_it_started_with(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Q", "completion": "A"}))
    Path("turns.jinja").write_text("{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}")
    flags = (
        "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32 --lr 0.1 "
        "--tokenizer-type ByteTokenizer --sft-data-path chats.jsonl --chat-template turns.jinja --save run --load run"
    )
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(install, "_SPECIAL_TOKEN", re.compile(r"<\|\w+\|>"))
        train(f"{flags} --train-iters 1")
    engine = train(f"{flags} --train-iters 2")
    assert (engine.iteration, engine.tokenizer.vocab_size) == (2, 257)


def test_quantising_takes_arrays(tmp_path):
    llama = model(
        position_embedding_type="rope",
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func="silu",
        add_bias_linear=False,
    )
    start, tokens, options = Engine(llama).save(tmp_path), np.arange(4096) % 32, QuantizeOptions("w8a8", seq_length=8)
    quantize_checkpoint(start, tmp_path / "array", tokens, options, eval_tokens=tokens[:64])
    quantize_checkpoint(start, tmp_path / "list", tokens.tolist(), options, eval_tokens=tokens[:64].tolist())
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("array", "list"))
    assert first == second


@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_rope_scaled_by_one_is_plain_rope(tmp_path, kind):
    plain = Engine(model(position_embedding_type="rope"))
    scaled = Engine(model(position_embedding_type="rope", rope_scaling_type=kind, rope_scaling_factor=1.0))
    scaled.load(plain.save(tmp_path))
    assert scaled.eval_step(BATCH).loss == pytest.approx(plain.eval_step(BATCH).loss)
