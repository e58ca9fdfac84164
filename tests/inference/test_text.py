import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from megatron_lite.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer
from megatron_lite.errors import UserError
from megatron_lite.inference.text import encode_prompt, read_text, stream_text


@pytest.fixture
def llama_like():
    backend = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "▁a": 2, "▁b": 3, "?": 4}, unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return HuggingFaceTokenizer({"tokenizer.json": backend.to_str().encode()}, "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\ufeffcafé\r\nnaïve\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nnaïve\n"


@pytest.mark.parametrize(("encoding", "text", "cause"), [("cp1252", "a\ncafé", "line 2"), ("utf-16-le", "ab", "NUL")])
def test_an_unmarked_encoding_is_asked_for_rather_than_guessed(tmp_path, encoding, text, cause):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"{cause}.*--encoding {encoding}"):
        read_text(tmp_path / "text")
    assert read_text(tmp_path / "text", encoding) == text


def test_a_prompt_gets_the_special_tokens_that_its_tokenizer_asks_for(llama_like):
    assert encode_prompt(llama_like, "a b") == [0, 2, 3]
    assert encode_prompt(llama_like, "a b", special_tokens=False) == [2, 3]
    assert encode_prompt(llama_like, "") == [0]
    assert encode_prompt(ByteTokenizer(), "") == [ByteTokenizer.eod]


@pytest.mark.parametrize("words", [["x"], ["x", " "]], ids=["no token for 'a'", "the last token is a space"])
def test_the_special_tokens_go_around_a_prompt_whatever_the_vocabulary(words):
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(["<s>", "</s>", *words])}, []))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = HuggingFaceTokenizer({"tokenizer.json": backend.to_str().encode()}, "test")
    assert tokenizer.usual_ends() == ((0,), (1,))
    assert encode_prompt(tokenizer, "x") == [0, 2, 1]


def test_streamed_text_keeps_the_space_before_each_word(llama_like):
    assert list(stream_text(llama_like, [0, 2], [3, 2])) == [" b", " a"]


def test_streamed_text_never_splits_a_character():
    assert list(stream_text(ByteTokenizer(), [65], [*"a€b".encode(), 0xE2])) == ["a", "€", "b", "\ufffd"]
