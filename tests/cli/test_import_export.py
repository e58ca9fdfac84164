import json
import os

import pytest

from megatron_lite.cli import main
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data.tokenizer import ByteTokenizer
from tests.convert.huggingface import hf_models as hf
from tests.jobs import LLAMA


def test_a_model_goes_in_with_a_tokenizer_and_out_in_shards(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.random_model("llama", vocab_size=300).save_pretrained("source")
    assert main(["import", "source", "imported", "--tokenizer-model", "bytes"]) == 0
    assert "Peak memory" in capsys.readouterr().out
    assert isinstance(StoredModel("imported").tokenizer, ByteTokenizer)

    assert main(["export", "imported", "out", "--format", "hf", "--max-shard-size", "20kB", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["path"] == "out" and report["peak_memory_bytes"] > 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export saved out --format onnx", "The formats are gguf, hf"),
        ("export saved out --format hf --tensor-model-parallel-size 2", "no use for --tensor-model-parallel-size"),
        ("export saved out --format hf --dtype q8_0", "no --dtype q8_0"),
        ("export saved out --format hf --max-shard-size big", "not a size"),
        ("export saved out --format hf --max-shard-size 0", "at least 1"),
        ("export saved saved --format hf", "already exists"),
        ("export absent out --format hf", "does not exist"),
        ("import saved out", "already a megatron-lite checkpoint"),
        ("import ./absent saved", "already exists"),
        ("import ./absent out", "does not exist"),
    ],
)
def test_a_mistake_gets_one_message_and_no_output(command, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.saved_from_scratch(tmp_path / "saved", LLAMA)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize(("format", "size", "notes"), [("hf", 1, 0), ("megatron", 1, 0), ("megatron", 2, 1)])
def test_a_tensor_parallel_size_that_the_export_serves_is_accepted(format, size, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.saved_from_scratch(tmp_path / "saved", LLAMA)
    assert main(f"export saved out --format {format} --tensor-model-parallel-size {size}".split()) == 0
    assert capsys.readouterr().err.count("note: --tensor-model-parallel-size") == notes


@pytest.mark.parametrize(
    "command",
    [
        "inspect saved",
        "reshard saved out",
        "export saved out --format hf",
        "eval saved --text ids.txt --seq-length 2 --tokenizer-type NullTokenizer",
        "generate saved --prompt 1 --max-new-tokens 1 --tokenizer-type NullTokenizer",
    ],
)
def test_passing_over_an_unfinished_copy_is_one_plain_line(command, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.saved_from_scratch(tmp_path / "saved", LLAMA)
    (tmp_path / "ids.txt").write_text("1 2 3")
    (tmp_path / "saved/iter_0000009").mkdir()
    (tmp_path / "saved/iter_0000009/rank_00000.safetensors").touch()
    assert main(command.split()) == 0
    assert capsys.readouterr().err.count("note: Passing over") == 1
