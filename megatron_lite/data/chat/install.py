"""Writes a chat template into a tokenizer's files, so that checkpoints and exports carry it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from megatron_lite.data.chat.dialect import Dialect
from megatron_lite.data.chat.sources import TEMPLATE_FILE, VARIANTS_FOLDER, given_template, own_templates
from megatron_lite.data.chat.template import ChatTemplate, template_origin
from megatron_lite.data.tokenizer import ByteTokenizer, GPT2BPETokenizer, HuggingFaceTokenizer, Tokenizer
from megatron_lite.data.tokenizer.byte_level import END_OF_TEXT, byte_level_backend
from megatron_lite.data.tokenizer.huggingface import GENERATION_FILE, PIPELINE_FILE, SETTINGS_FILE
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.extras import import_extra

# What counts as a special token in a template: <|name|>, with plain or full-width bars, and Gemma's forms.
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581.-]+[|\uff5c]>|<(?:start|end)_of_turn>|<\|\w+>|<\w+\|>|<\|\"\|>")


def with_chat_template(tokenizer: Tokenizer, template: str | None) -> tuple[HuggingFaceTokenizer, tuple[str, ...]]:
    """A tokenizer that is ready for conversations, and the special tokens that it gained.

    Every old token keeps its id, and the new ones follow. What ends a reply joins `stop_tokens`, and becomes the `eod`
    unless the template itself prints `eos_token`. Applied to its own result, it changes nothing.

    Args:
        tokenizer: A Hugging Face, GPT-2 or byte tokenizer. It is not changed.
        template: "chatml", "llama3" or a Jinja file's path; or None for the tokenizer's own.

    Example:
        tokenizer, added = with_chat_template(ByteTokenizer(), "chatml")
    """
    if template is None and not isinstance(tokenizer, HuggingFaceTokenizer):
        raise DataError(
            f"A {type(tokenizer).__name__} has no chat template. Give one with --chat-template: chatml, llama3, or "
            "a Jinja file."
        )
    source = None if template is None else given_template(template)
    result = _as_hugging_face(tokenizer)
    origin = template_origin(template)
    # A model learned its own template as its tokenizer cuts it, so only a new template adds tokens.
    if source is not None and source != own_templates(result).get("default"):
        kept = {name: content for name, content in result.files.items() if not name.startswith(VARIANTS_FOLDER)}
        settings = {key: value for key, value in result.settings.items() if key != "chat_template"}
        result = _changed(result, {**kept, TEMPLATE_FILE: source.encode(), SETTINGS_FILE: _to_json(settings)})
        result = _with_special_tokens(result, _special_tokens(ChatTemplate(result, origin)))
    result = _with_stop_tokens(result, ChatTemplate(result, origin))
    return result, tuple(token for token, number in result.added_tokens.items() if number >= tokenizer.vocab_size)


def chat_tokenizer(tokenizer: Tokenizer, template: str | None, vocab_size: int) -> HuggingFaceTokenizer:
    """`with_chat_template`, for a model that has `vocab_size` ids and can gain no more."""
    result, _ = with_chat_template(tokenizer, template)
    if result.vocab_size > vocab_size:
        raise ConfigError(
            f"With its chat template's special tokens the tokenizer has {result.vocab_size:,} ids, but the model "
            f"has {vocab_size:,}. Raise --vocab-size, or choose a --chat-template that adds no tokens."
        )
    return result


def _as_hugging_face(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """The same ids, in the one form that can hold a template."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if tokenizer.settings:
            return tokenizer
        pipeline = tokenizer.pipeline()
    elif isinstance(tokenizer, ByteTokenizer | GPT2BPETokenizer):
        pipeline = byte_level_backend(tokenizer.vocabulary, tokenizer.merges).to_str()
    else:
        raise ConfigError(
            f"A {type(tokenizer).__name__} cannot hold a chat template. Give the model's Hugging Face name or "
            "folder as --tokenizer-model."
        )
    eos = None if tokenizer.eod is None else tokenizer.decode([tokenizer.eod]) or END_OF_TEXT
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, "eos_token": eos}
    files = {PIPELINE_FILE: pipeline.encode(), SETTINGS_FILE: _to_json(settings)}
    return _with_special_tokens(HuggingFaceTokenizer(files, "The tokenizer"), [eos] if eos else [])


def _special_tokens(template: ChatTemplate) -> list[str]:
    """Those in its source, and those that it puts together from a role's name."""
    texts = [template.source]
    for roles in (("user", "assistant"), ("system", "user", "assistant")):
        with suppress(DataError):
            texts.append(template.render([{"role": role, "content": "."} for role in roles]))
    return list(dict.fromkeys(_SPECIAL_TOKEN.findall("\n".join(texts))))


def _with_special_tokens(tokenizer: HuggingFaceTokenizer, tokens: Sequence[str]) -> HuggingFaceTokenizer:
    known = tokenizer.added_tokens
    if not (missing := [token for token in tokens if token not in known]):
        return tokenizer
    tokenizers = import_extra("tokenizers", "A chat template")
    backend = tokenizers.Tokenizer.from_str(tokenizer.pipeline())
    backend.add_special_tokens([tokenizers.AddedToken(token, special=True, normalized=False) for token in missing])
    pipeline = backend.to_str()
    settings = dict(tokenizer.settings)
    if "added_tokens_decoder" in settings:  # Where it exists, `transformers` prefers it to tokenizer.json.
        settings["added_tokens_decoder"] = {entry.pop("id"): entry for entry in json.loads(pipeline)["added_tokens"]}
    return _changed(tokenizer, {**tokenizer.files, PIPELINE_FILE: pipeline.encode(), SETTINGS_FILE: _to_json(settings)})


def _with_stop_tokens(tokenizer: HuggingFaceTokenizer, template: ChatTemplate) -> HuggingFaceTokenizer:
    token = template.frame.stop_token
    dialect = Dialect(template, {})
    tokens = (token, dialect.call_terminator) if token else dialect.turn_openers or ()
    ids = [tokenizer.added_tokens[name] for name in tokens if name]
    if set(ids) <= set(tokenizer.stop_tokens):
        return tokenizer
    settings = dict(tokenizer.settings)
    if token and ids[0] not in tokenizer.stop_tokens and "eos_token" not in template.source:
        settings["eos_token"] = token
    generation = {"eos_token_id": list(dict.fromkeys([*ids, *tokenizer.stop_tokens]))}
    return _changed(
        tokenizer, {**tokenizer.files, SETTINGS_FILE: _to_json(settings), GENERATION_FILE: _to_json(generation)}
    )


def _changed(tokenizer: HuggingFaceTokenizer, files: Mapping[str, bytes]) -> HuggingFaceTokenizer:
    return HuggingFaceTokenizer(files, tokenizer.origin)


def _to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()
