import json

import pytest

from megatron_lite.cli import main
from megatron_lite.data import IndexedDataset

tokenizers = pytest.importorskip("tokenizers")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the ids that the command writes for texts, with a tokenizer that frames a text by `template`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def run(template, flags, texts=("tide noon", "", "noon"), name="in.jsonl"):
        words = {"<s>": 0, "</s>": 1, "tide": 2, "noon": 3, "<end>": 4}
        raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
        raw.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        raw.add_special_tokens(["<s>", "</s>", "<end>"])
        raw.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<s>", 0), ("<end>", 4)]
        )
        raw.save("tokenizer.json")
        lines = texts if name.endswith(".txt") else [json.dumps({"text": text}) for text in texts]
        (tmp_path / name).write_text("\n".join(lines))
        command = f"preprocess --input {name} --output-prefix out --tokenizer-model tokenizer.json --workers 1 {flags}"
        if main(command.split()) != 0:
            return None
        dataset = IndexedDataset("out_text_document")
        return [token for number in range(len(dataset)) for token in dataset[number].tolist()]

    return run


@pytest.mark.parametrize(
    ("template", "flags", "ids"),
    [
        ("<s> $A", "--append-eod", [2, 3, 1, 3, 1]),
        ("<s> $A <end>", "--append-eod --prepend-bos", [0, 2, 3, 1, 0, 3, 1]),
        ("<s> $A <end>", "--append-eod --tokenizer-hf-include-special-tokens", [0, 2, 3, 4, 1, 0, 3, 4, 1]),
        ("<s> $A", "--prepend-bos --tokenizer-hf-include-special-tokens", [0, 2, 3, 0, 3]),
        ("$A", "--tokenizer-hf-include-special-tokens", [2, 3, 3]),
    ],
)
def test_a_document_gets_the_special_tokens_that_were_asked_for(run, capsys, template, flags, ids):
    assert run(template, flags) == ids
    assert ("usually starts a text with <s>" in capsys.readouterr().err) == (flags == "--append-eod")


def test_a_file_that_is_read_in_pieces_starts_once(run):
    assert run("<s> $A", "--prepend-bos", ["tide noon " * 20] * 1500, "book.txt") == [0, *[2, 3] * 30_000]


def test_a_tokenizer_without_a_start_token_is_refused(run, capsys):
    assert run("$A", "--prepend-bos") is None
    assert "needs a start token" in capsys.readouterr().err
