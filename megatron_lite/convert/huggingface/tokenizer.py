"""Any of our tokenizers, as the files that `AutoTokenizer` loads."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from megatron_lite.convert.huggingface.config_file import json_bytes
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data.tokenizer import (
    ByteTokenizer,
    GPT2BPETokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from megatron_lite.data.tokenizer.byte_level import END_OF_TEXT, byte_level_backend
from megatron_lite.data.tokenizer.huggingface import PIPELINE_FILE, SETTINGS_FILE
from megatron_lite.data.tokenizer.sentencepiece import MODEL_FILE
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

# The class that takes tokenizer.json as it is, by the name that transformers 4 and 5 both know.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# In transformers 4 that class also gives token_type_ids unless it is told these, and `generate` refuses them.
_INPUT_NAMES = ["input_ids", "attention_mask"]
_CONVERTED = (ByteTokenizer, GPT2BPETokenizer, SentencePieceTokenizer)
_NEVER = -1e4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def write_tokenizer_files(model: StoredModel, folder: Path) -> list[str]:
    """Returns the files' names. There are none for a model with no tokenizer, or with NullTokenizer."""
    files = tokenizer_files(model.tokenizer)
    if files and model.config.max_position_embeddings != model.stored_config.max_position_embeddings:
        files[SETTINGS_FILE] = _lengthened(files[SETTINGS_FILE], model.config.max_position_embeddings or 0)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return sorted(files)


def tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, bytes]:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        # Without any byte-order mark, which `transformers` cannot read past.
        plain = tokenizer.pipeline().encode()
        return {**tokenizer.files, PIPELINE_FILE: plain, SETTINGS_FILE: json_bytes(_portable_settings(tokenizer))}
    if not isinstance(tokenizer, _CONVERTED):
        return {}
    if isinstance(tokenizer, SentencePieceTokenizer):
        pipeline, special = _sentencepiece(tokenizer)
    else:
        pipeline = byte_level_backend(tokenizer.vocabulary, tokenizer.merges)
        special = {} if tokenizer.eod is None else {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
    pipeline.add_special_tokens(list(special.values()))
    # In these tokenizers, a special token's spelling inside a text is ordinary text.
    settings = {"tokenizer_class": _PLAIN_CLASS, "split_special_tokens": True, "clean_up_tokenization_spaces": False}
    settings["model_input_names"] = _INPUT_NAMES
    return {**tokenizer.files, PIPELINE_FILE: pipeline.to_str().encode(), SETTINGS_FILE: json_bytes(settings | special)}


def tokenizer_class(tokenizer: Tokenizer | None) -> str | None:
    """The class that its files ask `AutoTokenizer` for. None if it has no files."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return _portable_settings(tokenizer)["tokenizer_class"]
    return _PLAIN_CLASS if isinstance(tokenizer, _CONVERTED) else None


def _portable_settings(tokenizer: HuggingFaceTokenizer) -> dict[str, Any]:
    """Its settings, in spellings that transformers 4 reads too."""
    settings = dict(tokenizer.settings)
    if not settings and tokenizer.eod is not None:
        settings["eos_token"] = tokenizer.decode([tokenizer.eod])
    if settings.get("tokenizer_class", "TokenizersBackend") == "TokenizersBackend":
        settings["tokenizer_class"] = _PLAIN_CLASS
    if settings["tokenizer_class"] == _PLAIN_CLASS:
        settings.setdefault("model_input_names", _INPUT_NAMES)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _lengthened(content: bytes, length: int) -> bytes:
    """Settings under which `truncation=True` keeps a text of the length that the run trained at."""
    settings = json.loads(content)
    if isinstance(settings.get("model_max_length"), int | float):
        settings["model_max_length"] = max(settings["model_max_length"], length)
    return json_bytes(settings)


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> tuple[Any, dict[str, str]]:
    library = import_extra("tokenizers", "Exporting a tokenizer")
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "Exporting a SentencePiece tokenizer").ModelProto()
    proto.ParseFromString(tokenizer.files[MODEL_FILE])
    trained = proto.trainer_spec
    rules = proto.normalizer_spec
    pieces = proto.pieces
    if trained.model_type == trained.WORD or trained.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise DataError(
            f"A SentencePiece model of whole words, or with its spaces unescaped or last, has no {PIPELINE_FILE} "
            "form. Export with --format megatron."
        )
    pipeline = library.Tokenizer(_sentencepiece_model(library, proto))
    if symbols := sorted((p.piece for p in pieces if p.type == p.USER_DEFINED), key=len, reverse=True):
        pattern = library.Regex("|".join(map(re.escape, symbols)))
        pipeline.pre_tokenizer = library.pre_tokenizers.Split(pattern, "isolated")

    normalizers = library.normalizers
    decoders = library.decoders
    inward = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    outward = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.remove_extra_whitespaces:
        inward.append(normalizers.Replace(library.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if rules.add_dummy_prefix:
        inward.append(normalizers.Prepend(_SPACE))
        outward.append(decoders.Strip(" ", 1, 0))
    pipeline.normalizer = normalizers.Sequence([*inward, normalizers.Replace(" ", _SPACE)])
    pipeline.decoder = decoders.Sequence(outward)
    ids = {"unk_token": trained.unk_id, "bos_token": trained.bos_id, "eos_token": trained.eos_id}
    return pipeline, {key: pieces[index].piece for key, index in ids.items() if 0 <= index < len(pieces)}


def _sentencepiece_model(library: Any, proto: Any) -> Any:
    trained = proto.trainer_spec
    pieces = proto.pieces
    scores = {p.piece: p.score for p in pieces if p.type in (p.NORMAL, p.USER_DEFINED)}
    if trained.model_type == trained.UNIGRAM:
        # In SentencePiece, text never spells a control or byte piece. Here only a low score keeps them out.
        scored = [(p.piece, scores.get(p.piece, _NEVER)) for p in pieces]
        return library.models.Unigram(scored, trained.unk_id, trained.byte_fallback)
    # SentencePiece joins any two neighbours that make a piece, the best piece first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return library.models.BPE(
        {p.piece: index for index, p in enumerate(pieces)},
        merges,
        unk_token=pieces[trained.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trained.byte_fallback,
        ignore_merges=any(p.type == p.USER_DEFINED for p in pieces),
    )
