import io
import json
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data import ByteTokenizer, NullTokenizer, build_tokenizer, load_tokenizer
from megatron_lite.data.tokenizer.base import MAX_FILE_BYTES
from megatron_lite.errors import ConfigError, DataError

LINES = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"] * 10
TEXT = "the lazy fox with five café jugs"
TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}"


def build(vocab_size=None, **settings):
    return build_tokenizer(DataConfig(**{name: str(value) for name, value in settings.items()}), vocab_size)


@pytest.fixture(scope="module")
def bpe_folder(tmp_path_factory):
    """A tokenizer.json that adds a first token and truncates, beside its vocab.json and merges.txt."""
    tokenizers = pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("bpe")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(LINES, 300, special_tokens=["<s>", "<|endoftext|>"], show_progress=False)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    bpe.enable_truncation(4)
    bpe.save_model(str(folder))
    bpe.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def hf_folder(bpe_folder, tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("hf")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(bpe_folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = {"default": TEMPLATE, "tools": "tools"}
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, minloglevel=2, **options
    )
    path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture(params=["bytes", "json", "hf", "gpt2", "sentencepiece"])
def tokenizer(request):
    if request.param == "gpt2":
        folder = request.getfixturevalue("bpe_folder")
        return build(vocab_file=folder / "vocab.json", merge_file=folder / "merges.txt")
    fixture = {"json": "bpe_folder", "hf": "hf_folder", "sentencepiece": "sentencepiece_model"}.get(request.param)
    return build(tokenizer_model=request.getfixturevalue(fixture) if fixture else "bytes")


def test_text_comes_back_whole_with_nothing_added(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert tokenizer.eod not in ids
    assert tokenizer.decode(np.array([*ids, tokenizer.vocab_size])) == TEXT
    assert (tokenizer.encode(""), tokenizer.decode([])) == ([], "")


def test_a_saved_copy_outlives_its_source_and_needs_no_transformers(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    tokenizer.save(tmp_path / "first")
    loaded = load_tokenizer(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    loaded.save(tmp_path / "second")
    copy = build(tokenizer_model=tmp_path / "second")
    assert (type(copy), copy.vocab_size, copy.eod) == (type(tokenizer), tokenizer.vocab_size, tokenizer.eod)
    assert copy.encode(TEXT) == tokenizer.encode(TEXT)


def test_text_that_is_not_unicode_is_a_clear_error(tokenizer):
    with pytest.raises(DataError, match=r"lone surrogate.*character 2"):
        tokenizer.encode("ab\ud800")


def test_no_flags_and_no_folder_give_no_tokenizer(tmp_path):
    assert build(vocab_size=100) is None
    assert load_tokenizer(tmp_path) is None
    assert load_tokenizer(tmp_path / "absent") is None


@given(st.text())
def test_bytes_are_the_utf8_of_any_text(text):
    tokenizer = ByteTokenizer()
    assert (tokenizer.vocab_size, tokenizer.eod) == (257, 256)
    assert bytes(tokenizer.encode(text)) == text.encode()
    assert tokenizer.decode([*tokenizer.encode(text), 256, 0xC3]) == text + "\ufffd"


def test_the_null_tokenizer_reads_ids_and_adds_one_for_the_eod(tmp_path):
    build(100, tokenizer_type="NullTokenizer").save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eod) == (101, 100)
    assert tokenizer.decode(tokenizer.encode(" 5  17\n100 ")) == "5 17 100"
    with pytest.raises(ConfigError, match="--vocab-size"):
        build(tokenizer_type="NullTokenizer")


@pytest.mark.parametrize("text", ["101", "-1", "word"])
def test_the_null_tokenizer_refuses_what_is_not_one_of_its_ids(text):
    with pytest.raises(DataError, match=text):
        NullTokenizer(100).encode(text)


def test_transformers_reads_a_saved_copy_with_the_same_ids_and_chat_templates(hf_folder, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = build(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=hf_folder / "tokenizer.json")
    tokenizer.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eod) == (len(theirs), theirs.eos_token_id) == (301, 300)
    assert tokenizer.encode(TEXT + "<|end|>") == theirs.encode(TEXT + "<|end|>", add_special_tokens=False)
    assert theirs.chat_template == {"default": TEMPLATE, "tools": "tools"}


def test_code_that_comes_with_a_tokenizer_is_not_run(hf_folder, tmp_path):
    shutil.copy(hf_folder / "tokenizer.json", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(DataError, match="never run"):
        build(tokenizer_model=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2"])
def test_a_model_folder_without_tokenizer_files_is_refused(tmp_path, model_type):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(DataError, match="--tokenizer-model"):
        build(tokenizer_model=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gpt2_files_give_the_same_ids_however_they_were_saved(bpe_folder, tmp_path, encoding):
    for name in ("vocab.json", "merges.txt"):
        text = (bpe_folder / name).read_text("utf-8") + "\n"
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    tokenizer = build(vocab_file=tmp_path / "vocab.json", merge_file=tmp_path / "merges.txt")
    assert tokenizer.encode(TEXT) == build(tokenizer_model=bpe_folder).encode(TEXT)
    assert tokenizer.eod == 1
    assert tokenizer.eod not in tokenizer.encode("<|endoftext|>")


def test_gpt2_files_that_do_not_fit_each_other_or_the_text_are_refused(bpe_folder, tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    (tmp_path / "merges.txt").touch()
    with pytest.raises(DataError, match=r"--merge-file.*line 2"):
        build(vocab_file=tmp_path / "vocab.json", merge_file=bpe_folder / "merges.txt")
    with pytest.raises(DataError, match="lacks a token"):
        build(vocab_file=tmp_path / "vocab.json", merge_file=tmp_path / "merges.txt").encode("ab")


def test_llama2_is_sentencepiece_with_its_own_ids(sentencepiece_model):
    from sentencepiece import SentencePieceProcessor

    tokenizer = build(tokenizer_type="Llama2Tokenizer", tokenizer_model=sentencepiece_model.parent)
    assert (tokenizer.vocab_size, tokenizer.eod) == (300, 2)
    assert tokenizer.encode(TEXT) == SentencePieceProcessor(str(sentencepiece_model)).encode(TEXT)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff\xfe\x00 not a tokenizer"])
def test_a_missing_or_foreign_file_is_named(tmp_path, name, content):
    pytest.importorskip("tokenizers" if name.endswith("json") else "sentencepiece")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"--tokenizer-model.*{name}"):
        build(tokenizer_model=tmp_path / name)


def test_a_file_too_large_to_be_a_tokenizer_is_not_read(tmp_path):
    (tmp_path / "model.safetensors").touch()
    os.truncate(tmp_path / "model.safetensors", MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="larger than 256 MiB"):
        build(tokenizer_model=tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("package", "file"),
    [("transformers", "tokenizer_config.json"), ("tokenizers", "a.json"), ("sentencepiece", "a.model")],
)
def test_a_missing_package_gives_the_install_command(tmp_path, monkeypatch, package, file):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / file).touch()
    with pytest.raises(ConfigError, match=rf'{package}.*pip install "megatron-lite\[hf\]"'):
        build(tokenizer_model=tmp_path / file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"type": "Other"}, "unknown type 'Other'"),
        ({"vocab_size": "many"}, "damaged"),
        ({"vocab_size": 300}, "saved with 300"),
        ({"files": ["absent.json"]}, "cannot read .*absent.json"),
        ({"files": ["../elsewhere"]}, "outside its own folder"),
    ],
)
def test_a_damaged_saved_tokenizer_is_refused(tmp_path, change, message):
    ByteTokenizer().save(tmp_path)
    path = tmp_path / "description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DataError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GemmaTokenizerFast"])
def test_a_tokenizer_class_that_does_not_fit_the_file_loses_no_spaces(bpe_folder, tmp_path, label):
    transformers = pytest.importorskip("transformers")
    shutil.copy(bpe_folder / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label, "eos_token": "<s>"}))
    tokenizer = build(tokenizer_model=tmp_path)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT and tokenizer.eod == 0
    tokenizer.save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs.encode(TEXT, add_special_tokens=False) == tokenizer.encode(TEXT)
