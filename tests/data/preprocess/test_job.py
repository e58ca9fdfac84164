import io
import json
import os
import random
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

from megatron_lite.cli import main
from megatron_lite.config.data import DataConfig
from megatron_lite.data import IndexedDataset, build_tokenizer

WORDS = ["the", "quick", "brown", "fox,", "café", "jumps.\n", "over\n\n", "12", "lazy", "dogs"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def documents(prefix):
    dataset = IndexedDataset(prefix)
    bounds = dataset.document_indices.tolist()
    return [dataset.read(dataset.token_range(range(*pair))).tolist() for pair in pairwise(bounds)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on records or raw lines, in a folder of its own, and gives its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def run(content, *flags, name="in.jsonl", tokenizer=("--tokenizer-model", "bytes")):
        if not isinstance(content, str):
            content = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in content)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return main(["preprocess", "--input", name, "--output-prefix", "out", *tokenizer, *flags])

    return run


@pytest.fixture(scope="module")
def tokenizer_settings(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("tokenizers"), prose(300).split("\n")
    bpe = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    bpe.train_from_iterator([prose(300)], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    bpe.save_model(str(folder))
    bpe.save(str(folder / "tokenizer.json"))
    model = io.BytesIO()
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=300,
        model_type="bpe",
        byte_fallback=True,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(model.getvalue())
    return {
        "hf": {"tokenizer_model": str(folder / "tokenizer.json")},
        "gpt2": {"vocab_file": str(folder / "vocab.json"), "merge_file": str(folder / "merges.txt")},
        "sentencepiece": {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(folder / "pieces.model")},
    }


def as_flags(settings):
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]


def test_documents_read_back_exactly_and_an_empty_one_gets_no_eod(run, capsys):
    records = [{"text": "hi", "title": "T"}, {"text": "", "title": ["a", "b"]}, {"text": "é", "title": ""}]
    assert run(records, "--append-eod", "--json-keys", "text", "title", "--json") == 0
    assert documents("out_text_document") == [[104, 105, 256], [], [195, 169, 256]]
    assert documents("out_title_document") == [[84, 256], [97, 98, 256], []]
    counts = {"prefix": "out_text_document", "documents": 3, "empty_documents": 1, "sequences": 2, "tokens": 6}
    assert json.loads(capsys.readouterr().out)["outputs"][0] == counts


@pytest.mark.parametrize("kind", ["hf", "gpt2", "sentencepiece"])
def test_a_long_text_file_on_workers_has_the_tokens_of_the_whole(run, tokenizer_settings, kind):
    text, settings = prose(70_000) + " end\n", tokenizer_settings[kind]
    assert run(text, "--append-eod", "--workers", "2", name="book.txt", tokenizer=as_flags(settings)) == 0
    tokenizer = build_tokenizer(DataConfig(**settings), None)
    assert documents("out_text_document") == [[*tokenizer.encode(text), tokenizer.eod]]
    assert len(IndexedDataset("out_text_document")) > 4


def test_one_worker_and_four_write_the_same_bytes_and_skip_the_same_lines(run, tmp_path, capsys):
    records = [{"text": prose(number % 9, number)} for number in range(13_000)]
    records[5000], records[9000] = {"text": "\ud83d"}, "{broken"
    results = []
    for workers in "14":
        assert run(records, "--workers", workers, "--append-eod", "--skip-bad-lines", "--overwrite", "--json") == 0
        results.append([capsys.readouterr().out, *(path.read_bytes() for path in sorted(tmp_path.glob("out*")))])
    assert results[0] == results[1]
    summary = json.loads(results[0][0])
    assert summary["skipped"] == 2 and summary["first_skipped"][0].startswith("in.jsonl, line 5001: ")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"text": "open', "not valid JSON"),
        ({"body": "x", "id": 1}, "no key 'text'; its keys are 'body', 'id'"),
        ({"messages": []}, "--sft-data-path"),
        ({"text": None}, "'text' is null"),
        ({"text": "\ud83d"}, "lone surrogate"),
    ],
)
def test_a_bad_line_is_named_and_leaves_no_output(run, tmp_path, capsys, tokenizer_settings, bad, cause):
    assert run([{"text": "good"}, "", bad, "{later"], tokenizer=as_flags(tokenizer_settings["hf"])) == 2
    message = capsys.readouterr().err
    assert "in.jsonl, line 3: " in message and cause in message and "--skip-bad-lines" in message
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_an_older_output_is_replaced_only_on_request_and_by_a_whole_one(run, capsys):
    assert run([{"text": "a"}]) == 0
    assert run([{"text": "b"}]) == 2 and "--overwrite" in capsys.readouterr().err
    assert run([{"text": "b"}, "{"], "--overwrite") == 2
    assert run([{"text": ""}], "--overwrite") == 2 and "no text" in capsys.readouterr().err
    assert documents("out_text_document") == [[97]]
    assert run([{"text": "b"}], "--overwrite") == 0
    assert documents("out_text_document") == [[98]]


def test_append_eod_is_refused_for_a_tokenizer_without_one(run, tmp_path, capsys):
    bpe = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    bpe.train_from_iterator(["a"], 256, show_progress=False)
    bpe.save(str(tmp_path / "plain.json"))
    assert run([{"text": "a"}], "--append-eod", tokenizer=["--tokenizer-model", "plain.json"]) == 2
    assert "--append-eod needs" in capsys.readouterr().err


def test_a_megatron_command_line_works(run, capsys):
    null = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "70000"]
    assert run([{"text": "69999 3"}], "--append-eod", "--partitions", "1", "--workers", "3", tokenizer=null) == 0
    assert documents("out_text_document") == [[69999, 3, 70000]]
    assert "no effect here: --partitions" in capsys.readouterr().err


def test_preprocessing_does_not_import_torch(tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    flags = ["preprocess", "--input", f"{tmp_path}", "--output-prefix", f"{tmp_path}/out", "--tokenizer-model", "bytes"]
    script = f"import sys; from megatron_lite.cli import main; sys.exit(main({flags}) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_terminated_job_leaves_no_files(tmp_path):
    os.mkfifo(tmp_path / "in.jsonl")
    flags = ["--input", "in.jsonl", "--output-prefix", "out", "--tokenizer-model", "bytes", "--workers", "2"]
    with (
        subprocess.Popen([sys.executable, "-m", "megatron_lite", "preprocess", *flags], cwd=tmp_path) as job,
        open(tmp_path / "in.jsonl", "wb", buffering=0) as pipe,
    ):
        pipe.write((json.dumps({"text": "x" * 1000}) + "\n").encode() * 1000)
        job.terminate()
        pipe.close()
        assert job.wait(60) == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_ctrl_c_while_workers_start_gives_one_line(tmp_path):
    # A worker imports the parent's script before anything else of ours runs in it.
    (tmp_path / "job.py").write_text(
        "import contextlib, os, signal, sys\n"
        "from megatron_lite.cli import main\n"
        "if __name__ == '__main__':\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    sys.exit(main())\n"
        "with contextlib.suppress(FileExistsError):\n"
        "    os.mkdir('pressed')\n"
        "    os.killpg(0, signal.SIGINT)\n"
    )
    (tmp_path / "in.jsonl").write_text((json.dumps({"text": "x" * 1000}) + "\n") * 1000)
    flags = ["--input", "in.jsonl", "--output-prefix", "out", "--tokenizer-model", "bytes", "--workers", "2"]
    command = [sys.executable, "job.py", "preprocess", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert done.returncode == 130 and len(done.stderr.splitlines()) == 1 and "Ctrl-C" in done.stderr, done.stderr
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.download
def test_megatron_core_reads_the_output(run):
    theirs = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    assert run([{"text": "hi"}, {"text": ""}, {"text": ["a", "bc"]}], "--append-eod") == 0
    dataset = theirs.IndexedDataset("out_text_document")
    assert [dataset[n].tolist() for n in range(len(dataset))] == [[104, 105, 256], [97], [98, 99, 256]]
    assert dataset.document_indices.tolist() == [0, 1, 1, 3]
