"""The tokenizer's part of a GGUF's metadata: vocabulary, special tokens and chat templates."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_lite.convert.gguf.vocabulary import Kind, Vocabulary, refuse_tokenizer, steps_of, vocabulary_of
from megatron_lite.convert.special_tokens import SpecialTokens
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import Tokenizer
from megatron_lite.data.chat.sources import own_templates
from megatron_lite.data.tokenizer import HuggingFaceTokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

# llama.cpp insists on a merge. No text reaches this one, since nothing makes either of its halves.
_IDLE_MERGE = "<|no merges|>"
_STOP_KEYS = 3


def add_tokenizer(writer: GGUFWriter, model: StoredModel) -> None:
    tokenizer = model.tokenizer
    rows = model.config.vocab_size
    vocabulary = vocabulary_of(tokenizer)
    if tokenizer is None or vocabulary is None:
        writer.add_tokenizer_model("none")
        return
    if tokenizer.vocab_size > rows:
        refuse_tokenizer(f"it has {tokenizer.vocab_size} ids, but the model's vocab_size is {rows}")
    _add_vocabulary(writer, vocabulary, rows)
    special = SpecialTokens.of(model)
    # A model that learned a new template ends its replies with the tokenizer's stop tokens, and those come first.
    if 1 < len(tokenizer.stop_tokens) <= _STOP_KEYS:
        special = replace(special, stops=special.stops[:_STOP_KEYS])
    _add_special_tokens(writer, special)
    if isinstance(tokenizer, HuggingFaceTokenizer) and (templates := own_templates(tokenizer)):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def text_steps(tokenizer: Tokenizer | None) -> frozenset[str]:
    """The types of the normalisers and splitters in its tokenizer.json, such as NFC."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return frozenset()
    pipeline = json.loads(tokenizer.pipeline())
    return frozenset(step["type"] for key in ("normalizer", "pre_tokenizer") for step in steps_of(pipeline.get(key)))


def _add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary, rows: int) -> None:
    """llama.cpp needs a token for each row of the embedding, also where the tokenizer has none."""
    tokens = [vocabulary.tokens.get(i, (f"[PAD{i}]", Kind.UNUSED)) for i in range(rows)]
    writer.add_tokenizer_model(vocabulary.algorithm)
    writer.add_tokenizer_pre(vocabulary.splitter)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    writer.add_add_bos_token(vocabulary.adds_start)
    writer.add_add_eos_token(vocabulary.adds_end)
    if vocabulary.algorithm == "gpt2":
        writer.add_token_merges(vocabulary.merges or [_IDLE_MERGE])
        return
    writer.add_token_scores([vocabulary.scores.get(i, 0.0) for i in range(rows)])
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_remove_extra_whitespaces(vocabulary.trims_spaces)
    if vocabulary.character_map:
        writer.add_precompiled_charsmap(vocabulary.character_map)


def _add_special_tokens(writer: GGUFWriter, special: SpecialTokens) -> None:
    """Start and end are always stated: llama.cpp would otherwise take ordinary tokens for them."""
    if not special.stops:
        refuse_tokenizer("it has no eos_token to end a text")
    writer.add_bos_token_id(special.stops[0] if special.start is None else special.start)
    stop_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if len(special.stops) > len(stop_keys):
        refuse_tokenizer(f"its eos_token_id lists {len(special.stops)} stop tokens, and a GGUF holds three")
    for add, token in zip(stop_keys, special.stops, strict=False):
        add(token)
    if special.padding is not None:
        writer.add_pad_token_id(special.padding)
    if special.unknown is not None:
        writer.add_unk_token_id(special.unknown)
