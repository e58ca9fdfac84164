"""A tokenizer in llama.cpp's terms.

A GGUF holds no tokenizer code: it names one of llama.cpp's algorithms, and for byte-level BPE one of its
patterns that split words. A tokenizer that none of them reproduces is refused.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizer import ByteTokenizer, GPT2BPETokenizer, HuggingFaceTokenizer, SentencePieceTokenizer
from megatron_lite.data.tokenizer.sentencepiece import MODEL_FILE
from megatron_lite.errors import ConfigError
from megatron_lite.extras import import_extra

_SPACE = "\u2581"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the steps that split words, and whether a word that is in the vocabulary skips the merges.
_SPLITTERS = {
    (("gpt-2 words",), False): "gpt-2",
    (("single digits", "gpt-2 words"), False): "smollm",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
}


class Kind(IntEnum):
    """GGUF's token types, which are also SentencePiece's."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """What llama.cpp needs to turn text into ids.

    Attributes:
        algorithm: gpt2 (byte-level BPE), llama (SentencePiece's BPE) or t5 (its unigram model).
        tokens: Text and kind by id. Ids may be missing.
        scores: By id; the higher is merged first.
    """

    algorithm: str
    tokens: dict[int, tuple[str, Kind]]
    splitter: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    character_map: bytes = b""
    adds_space: bool = False
    trims_spaces: bool = False
    adds_start: bool = False
    adds_end: bool = False


def vocabulary_of(tokenizer: Tokenizer | None) -> Vocabulary | None:
    """None for a model that knows only ids."""
    match tokenizer:
        case ByteTokenizer() | GPT2BPETokenizer():
            ids = tokenizer.vocabulary
            tokens = {i: (text, Kind.CONTROL if i == tokenizer.eod else Kind.NORMAL) for text, i in ids.items()}
            return Vocabulary("gpt2", tokens, "gpt-2", [" ".join(pair) for pair in tokenizer.merges])
        case SentencePieceTokenizer():
            return _from_sentencepiece(tokenizer.files[MODEL_FILE])
        case HuggingFaceTokenizer():
            return _from_pipeline(tokenizer.pipeline())
    return None


def refuse_tokenizer(reason: str) -> NoReturn:
    raise ConfigError(f"llama.cpp cannot reproduce this model's tokenizer: {reason}. Use --format hf instead.")


def _from_sentencepiece(content: bytes) -> Vocabulary:
    model = import_extra("sentencepiece.sentencepiece_model_pb2", "A SentencePiece tokenizer").ModelProto()
    model.ParseFromString(content)
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    if trainer.treat_whitespace_as_suffix:
        refuse_tokenizer("it sets treat_whitespace_as_suffix")
    if trainer.model_type == trainer.BPE:
        if not trainer.byte_fallback:
            refuse_tokenizer("it is a SentencePiece BPE model without byte_fallback")
        if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
            refuse_tokenizer("it is a SentencePiece BPE model with a normalization rule or remove_extra_whitespaces")
    elif trainer.model_type != trainer.UNIGRAM or trainer.byte_fallback:
        refuse_tokenizer("its SentencePiece model_type is neither BPE, nor unigram without byte_fallback")
    return Vocabulary(
        "llama" if trainer.model_type == trainer.BPE else "t5",
        {i: (piece.piece, Kind(piece.type)) for i, piece in enumerate(model.pieces)},
        scores={i: piece.score for i, piece in enumerate(model.pieces)},
        character_map=normalizer.precompiled_charsmap,
        adds_space=normalizer.add_dummy_prefix,
        trims_spaces=normalizer.remove_extra_whitespaces,
    )


def _from_pipeline(text: str) -> Vocabulary:
    backend = import_extra("tokenizers", "A Hugging Face tokenizer").Tokenizer.from_str(text)
    backend.no_padding()
    backend.no_truncation()
    pipeline = json.loads(backend.to_str())  # Written afresh, it has every default spelt out.
    model = pipeline["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        refuse_tokenizer(f"its {model['type']} model is neither byte-level BPE nor SentencePiece's BPE")
    tokens = {i: (token, Kind.NORMAL) for token, i in model["vocab"].items()}
    for added in pipeline["added_tokens"]:
        tokens[added["id"]] = (added["content"], Kind.CONTROL if added["special"] else Kind.USER_DEFINED)
    normalizers = steps_of(pipeline["normalizer"])
    splitters = steps_of(pipeline["pre_tokenizer"])
    build = _with_byte_fallback if model["byte_fallback"] else _byte_level
    vocabulary = build(model, tokens, normalizers, splitters)
    marks = backend.encode("a").special_tokens_mask or [0]
    vocabulary.adds_start = bool(marks[0])
    vocabulary.adds_end = bool(marks[-1])
    return vocabulary


def steps_of(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normaliser or a splitter of tokenizer.json, as a flat list."""
    if step and step["type"] == "Sequence":
        inner = step["normalizers"] if "normalizers" in step else step["pretokenizers"]
        return [leaf for part in inner for leaf in steps_of(part)]
    return [step] if step else []


def _byte_level(
    model: dict[str, Any], tokens: dict[int, tuple[str, Kind]], normalizers: list[Any], splitters: list[Any]
) -> Vocabulary:
    # llama.cpp never normalises. Qwen asks for NFC, which nearly all text is in already.
    if other := [step["type"] for step in normalizers if step["type"] != "NFC"]:
        refuse_tokenizer(f"its normalizer has a {other[0]} step")
    splitter = _SPLITTERS.get((tuple(map(_describe_splitter, splitters)), model["ignore_merges"]))
    if splitter is None:
        refuse_tokenizer("its pre_tokenizer does not split words as GPT-2, SmolLM, Llama 3 or Qwen2 does")
    return Vocabulary("gpt2", tokens, splitter, [" ".join(pair) for pair in model["merges"]])


def _describe_splitter(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2 words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"


def _with_byte_fallback(
    model: dict[str, Any], tokens: dict[int, tuple[str, Kind]], normalizers: list[Any], splitters: list[Any]
) -> Vocabulary:
    """A SentencePiece model in Hugging Face's form, in which the order of the merges replaces the scores."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    match splitters:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False} as step] if not normalizers:
            adds_space = step["prepend_scheme"] != "never"
        case [] if normalizers in ([replace], [{"type": "Prepend", "prepend": _SPACE}, replace]):
            adds_space = len(normalizers) == 2
        case _:
            refuse_tokenizer("its normalizer and pre_tokenizer do not mark spaces as Llama 2's do")
    scores = dict.fromkeys(tokens, -float(len(model["merges"])))
    for rank, pair in reversed(list(enumerate(model["merges"]))):
        scores[model["vocab"]["".join(pair)]] = -float(rank)
    for i, (token, _) in tokens.items():
        if token == model["unk_token"]:
            tokens[i] = (token, Kind.UNKNOWN)
        elif _BYTE_TOKEN.fullmatch(token):
            tokens[i] = (token, Kind.BYTE)
    return Vocabulary("llama", tokens, scores=scores, adds_space=adds_space)
