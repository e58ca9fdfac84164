"""The ids that begin and end a text, from wherever a checkpoint records them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from megatron_lite.convert.stored_model import ORIGIN_KEY, StoredModel
from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.data.tokenizer.huggingface import GENERATION_FILE, SETTINGS_FILE
from megatron_lite.data.tokenizer.sentencepiece import MODEL_FILE
from megatron_lite.extras import import_extra


@dataclass(frozen=True)
class SpecialTokens:
    """`stops` has the tokenizer's end of text first, then its other stop tokens, then those of an imported model."""

    start: int | None
    stops: tuple[int, ...]
    padding: int | None
    unknown: int | None

    @classmethod
    def of(cls, model: StoredModel) -> SpecialTokens:
        named = _named_ids(model.tokenizer) if model.tokenizer else {}
        brought = model.metadata.origin.get(ORIGIN_KEY, {})
        imported = [brought.get(key) or {} for key in ("generation_config", "config")]

        def ids(role: str) -> tuple[int, ...]:
            found = [named.get(role)]
            if role == "eos" and model.tokenizer:
                found += model.tokenizer.stop_tokens
            for settings in imported:
                value = settings.get(f"{role}_token_id")
                found += value if isinstance(value, list) else [value]
            return tuple(dict.fromkeys(i for i in found if isinstance(i, int) and 0 <= i < model.config.vocab_size))

        start, padding, unknown = (next(iter(ids(role)), None) for role in ("bos", "pad", "unk"))
        return cls(start, ids("eos"), padding, unknown)


def reply_terminator(tokenizer: Tokenizer | None) -> int | None:
    """The token that ends a reply, if a run's chat template brought one. It heads the tokenizer's own list."""
    if tokenizer is None:
        return None
    stops = json.loads(tokenizer.files.get(GENERATION_FILE, b"{}")).get("eos_token_id")
    return stops[0] if isinstance(stops, list) and stops else None


def tokenizer_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    return json.loads(tokenizer.files.get(SETTINGS_FILE, b"{}"))


def _named_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    named = {"eos": tokenizer.eod}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        named |= {role: tokenizer.named_id(f"{role}_token") for role in ("bos", "pad", "unk")}
    elif MODEL_FILE in tokenizer.files:
        library = import_extra("sentencepiece", "A SentencePiece tokenizer")
        pieces = library.SentencePieceProcessor(model_proto=tokenizer.files[MODEL_FILE])
        named |= {"bos": pieces.bos_id(), "pad": pieces.pad_id(), "unk": pieces.unk_id()}
    return named
