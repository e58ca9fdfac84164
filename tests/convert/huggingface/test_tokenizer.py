import io
import itertools
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers

from megatron_lite.convert.huggingface.tokenizer import tokenizer_files
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.data.chat.install import with_chat_template
from megatron_lite.data.tokenizer import (
    ByteTokenizer,
    GPT2BPETokenizer,
    HuggingFaceTokenizer,
    NullTokenizer,
    SentencePieceTokenizer,
)
from tests.convert.engine_models import save_model
from tests.convert.huggingface import hf_models as hf
from tests.jobs import GPT, LLAMA

CORPUS = [*Path(pytest.__file__).read_text().splitlines(), *[f"{n} < {n + 1} | 3 / 2 > 1" for n in range(20)]]
TEXTS = [
    "from pytest import raises, 12345 times",
    "  two  spaces \n\tand a tab ",
    "na\u00efve \ufb01 \u65e5\u672c\u8a9e \U0001f642",
    "a<|endoftext|>b</s>c<s><mark>d <mark>",
    "".join(map(chr, range(256))),
    "",
]


def trained_bpe():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 300, show_progress=False, special_tokens=["<|endoftext|>"])
    return trained


def gpt2_bpe(folder):
    return GPT2BPETokenizer.from_files(*trained_bpe().save_model(str(folder)))


def bare_pipeline(_):
    return HuggingFaceTokenizer({"tokenizer.json": trained_bpe().to_str().encode()}, "test")


def pieces(**options):
    def train(_):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **options
        )
        return SentencePieceTokenizer({"tokenizer.model": model.getvalue()}, "test")

    return train


_LIKE_LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TOKENIZERS = {
    "bytes": lambda _: ByteTokenizer(),
    "gpt2": gpt2_bpe,
    "tokenizer.json": bare_pipeline,
    "llama 2": pieces(model_type="bpe", vocab_size=400, **_LIKE_LLAMA),
    "user symbols": pieces(model_type="bpe", vocab_size=150, user_defined_symbols=["<mark>"]),
    "unigram": pieces(model_type="unigram", vocab_size=120),
}
# `AutoTokenizer` looks at the model's family too.
FAMILIES = {"gpt2": GPT, "llama": LLAMA, "mistral": f"{LLAMA} --window-size 3,0", "qwen": f"{LLAMA} --add-qkv-bias"}


@pytest.mark.parametrize(("kind", "family"), [*zip(TOKENIZERS, itertools.cycle(FAMILIES)), ("llama 2", "llama")])
def test_auto_tokenizer_gives_our_ids(kind, family, tmp_path):
    ours = TOKENIZERS[kind](tmp_path)
    flags = f"{FAMILIES[family]} --num-layers 1 --vocab-size {ours.vocab_size}"
    exported = hf.export(hf.saved_from_scratch(tmp_path / "saved", flags, tokenizer=ours), tmp_path / "exported")
    theirs = transformers.AutoTokenizer.from_pretrained(exported)
    for text in TEXTS:
        assert theirs(text).input_ids == ours.encode(text), text
    assert theirs.decode(ours.encode(TEXTS[0])) == ours.decode(ours.encode(TEXTS[0]))
    assert len(theirs) == ours.vocab_size
    # Without these, transformers 4 adds token_type_ids, which `generate` refuses.
    settings = json.loads((exported / "tokenizer_config.json").read_text())
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]
    assert theirs.eos_token_id == transformers.GenerationConfig.from_pretrained(exported).eos_token_id == ours.eod


def test_a_family_that_forces_its_own_tokenizer_is_the_last_resort_and_warns(tmp_path):
    flags = f"{LLAMA} --add-qkv-bias --window-size 3,0 --vocab-size 257"
    saved = hf.saved_from_scratch(tmp_path / "saved", flags, tokenizer=ByteTokenizer())
    with pytest.warns(UserWarning, match="PreTrainedTokenizerFast"):
        exported = hf.export(saved, tmp_path / "exported")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(exported)
    assert theirs(TEXTS[2]).input_ids == list(TEXTS[2].encode())


def test_a_model_without_text_exports_no_tokenizer(tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", LLAMA, tokenizer=NullTokenizer(100))
    exported = hf.export(saved, tmp_path / "exported")
    assert not list(exported.glob("tokenizer*"))
    assert hf.load(exported).config.eos_token_id == 100


def test_template_and_stop_tokens_survive_import_training_and_export(tmp_path):
    original = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained_bpe().to_str()),
        eos_token="<|endoftext|>",
        extra_special_tokens=["<|end|>"],
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}",
    )
    model = hf.random_model("llama", vocab_size=len(original), eos_token_id=0, pad_token_id=5)
    model.generation_config.update(eos_token_id=[0, 300], do_sample=True, temperature=0.6)
    for part in (original, model):
        part.save_pretrained(tmp_path / "source")

    def train(engine):
        engine.train_step(hf.BATCH)
        engine.save(tmp_path / "trained")

    hf.on_checkpoint(import_checkpoint(tmp_path / "source", tmp_path / "imported"), train)
    exported = hf.export(tmp_path / "trained", tmp_path / "exported")
    chat, tokenizer = [{"role": "user", "content": "Hi"}], transformers.AutoTokenizer.from_pretrained(exported)
    assert tokenizer.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]
    assert tokenizer.all_special_ids == original.all_special_ids
    loaded = hf.load(exported)
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.temperature) == ([0, 300], 0.6)
    assert (loaded.config.eos_token_id, loaded.config.pad_token_id) == (0, 5)


@pytest.mark.parametrize("more", ["", "{{ eos_token }}"], ids=["as the eod", "beside the eod"])
def test_the_end_of_a_reply_is_the_first_stop_token_of_a_model_trained_from_scratch(more, tmp_path):
    turns = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(more + turns + "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}")
    tokenizer, _ = with_chat_template(ByteTokenizer(), str(tmp_path / "chat.jinja"))
    save_model(tmp_path / "saved", tokenizer, vocab_size=tokenizer.vocab_size)
    exported = hf.export(tmp_path / "saved", tmp_path / "exported")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((exported / name).read_text())["eos_token_id"] == [tokenizer.added_tokens["<|end|>"], 256]


def test_a_longer_run_raises_the_tokenizers_limit_too(tmp_path):
    files = bare_pipeline(None).files | {"tokenizer_config.json": b'{"model_max_length": 4}'}
    flags = f"{LLAMA} --vocab-size 300 --max-position-embeddings 4"
    saved = hf.saved_from_scratch(tmp_path / "saved", flags, tokenizer=HuggingFaceTokenizer(files, "test"))
    exported = hf.export(saved, tmp_path / "exported")
    longest = transformers.AutoConfig.from_pretrained(exported).max_position_embeddings
    assert transformers.AutoTokenizer.from_pretrained(exported).model_max_length == longest > 4


def test_a_byte_order_mark_stays_out_of_an_export(tmp_path):
    marked = HuggingFaceTokenizer({"tokenizer.json": trained_bpe().to_str().encode("utf-8-sig")}, "test")
    for name, content in tokenizer_files(marked).items():
        (tmp_path / name).write_bytes(content)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0]) == marked.encode(TEXTS[0])
