import json
import subprocess
import sys

import pytest

from megatron_lite.cli import main
from megatron_lite.convert.huggingface.importer import ORIGIN_KEY
from megatron_lite.data import ByteTokenizer
from tests.checkpoints import random_checkpoint
from tests.jobs import GPT

MODEL = f"{GPT} --vocab-size 300"
SAMPLE = ["--prompt", "Once", "--max-new-tokens", "12", "--temperature", "1.5", "--seed", "3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("All work and no play makes Jack a dull boy.\n" * 2)
    random_checkpoint(tmp_path / "model", MODEL, tokenizer=ByteTokenizer())
    random_checkpoint(tmp_path / "bare", MODEL)


def output(capsys, *argv):
    assert main(argv) == 0
    return capsys.readouterr().out


def under_torchrun(*argv):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launch, "-m", "megatron_lite", *argv, "--distributed-backend", "gloo"]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout.decode()


def test_eval_under_torchrun_prints_one_json_value_that_equals_one_process(capsys):
    command = ["eval", "model", "--text", "text", "--seq-length", "16", "--max-tokens", "60", "--json"]
    alone = json.loads(output(capsys, *command))
    assert alone.keys() == {"loss", "perplexity", "tokens"} and alone["tokens"] == 48
    assert json.loads(under_torchrun(*command, "--tensor-model-parallel-size", "2")) == pytest.approx(alone, rel=1e-5)


def test_generate_under_torchrun_prints_the_same_continuation_once(capsys):
    result = json.loads(output(capsys, "generate", "model", *SAMPLE, "--json"))
    assert result["text"] == ByteTokenizer().decode(result["tokens"])
    assert under_torchrun("generate", "model", *SAMPLE, "--pipeline-model-parallel-size", "2") == result["text"] + "\n"


def test_a_named_tokenizer_stands_in_for_a_stored_one(capsys):
    named = output(capsys, "generate", "bare", *SAMPLE, "--tokenizer-model", "bytes")
    assert named == output(capsys, "generate", "model", *SAMPLE)


def test_an_imported_stop_token_ends_the_text_and_is_not_printed(capsys):
    tokens = json.loads(output(capsys, "generate", "model", *SAMPLE, "--json"))["tokens"]
    origin = {ORIGIN_KEY: {"generation_config": {"eos_token_id": [299, tokens[2]]}}}
    random_checkpoint("chat", MODEL, tokenizer=ByteTokenizer(), origin=origin)
    result = json.loads(output(capsys, "generate", "chat", *SAMPLE, "--json"))
    assert result == {"text": ByteTokenizer().decode(tokens[:2]), "tokens": tokens[:3], "stop_reason": "stop"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval bare --text text --seq-length 8", "--tokenizer-model"),
        ("generate bare --prompt a", "--tokenizer-model"),
        ("eval model --text absent --seq-length 8", "Cannot read absent"),
        ("eval model --text text --seq-length 33", "position table"),
        ("eval model --text text --seq-length 0", "at least 1"),
        ("eval model --text text --seq-length 8 --max-tokens 8", "takes 9 tokens"),
        ("eval model --text /dev/null --seq-length 8", "has 0 token(s)"),
        ("eval model --text text --seq-length 8 --tensor-model-parallel-size 2", "torchrun --nproc-per-node 2"),
        ("eval model --text text --seq-length 8 --pipeline-model-parallel-size 0", "at least 1"),
        ("eval model --text text --seq-length 8 --lr 1", "--lr is a training flag"),
        ("generate model --prompt a --temperature -1", "--temperature"),
        ("generate model --prompt a --top-p 0", "--top-p"),
        ("generate model --prompt a --max-new-tokens -1", "--max-new-tokens"),
        ("generate model --prompt a --max-tokens 5", "Did you mean --max-new-tokens?"),
        ("generate model --prompt a --bf16 --fp16", "--bf16"),
        (f"generate model --prompt {'a' * 33}", "Shorten --prompt"),
    ],
)
def test_a_mistake_gets_one_message_and_no_output(capsys, command, cause):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err and err.count("\n") == 1 and not out
