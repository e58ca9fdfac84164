"""Makes the tokenizer that the flags name, or the one that was saved in a folder."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from megatron_lite.config.data import DataConfig
from megatron_lite.data.downloads import local_copy
from megatron_lite.data.tokenizer.base import DESCRIPTION_FILE, DESCRIPTION_VERSION, Tokenizer, read_file
from megatron_lite.data.tokenizer.builtin import ByteTokenizer, NullTokenizer
from megatron_lite.data.tokenizer.gpt2 import GPT2BPETokenizer
from megatron_lite.data.tokenizer.huggingface import (
    MODEL_CONFIG_FILE,
    PIPELINE_FILE,
    SETTINGS_FILE,
    HuggingFaceTokenizer,
)
from megatron_lite.data.tokenizer.sentencepiece import MODEL_FILE, SentencePieceTokenizer
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.paths import is_url

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_RESTORE = "Restore the folder from a copy, or give the tokenizer as --tokenizer-model."


def build_tokenizer(config: DataConfig, vocab_size: int | None) -> Tokenizer | None:
    """The tokenizer that the flags name, or None if they name none.

    Args:
        config: Its `tokenizer_model`, `tokenizer_type`, `vocab_file` and `merge_file` count.
        vocab_size: Only NullTokenizer reads it.

    Example:
        build_tokenizer(DataConfig(tokenizer_model="bytes"), None)
    """
    config.validate()
    kind = config.tokenizer_type
    model = _on_this_machine(config.tokenizer_model)
    if kind is None and model:
        folder = Path(model).expanduser()
        if os.path.isfile(folder / DESCRIPTION_FILE):
            return load_tokenizer(folder)
        kind = _recognise(model)
    elif kind is None and config.vocab_file:
        kind = "GPT2BPETokenizer"

    match kind:
        case "ByteTokenizer":
            return ByteTokenizer()
        case "NullTokenizer":
            if vocab_size is None or vocab_size < 1:
                raise ConfigError("--tokenizer-type NullTokenizer needs a --vocab-size of at least 1.")
            return NullTokenizer(vocab_size)
        case "HuggingFaceTokenizer":
            return HuggingFaceTokenizer.from_pretrained(model)
        case "GPT2BPETokenizer":
            return GPT2BPETokenizer.from_files(_on_this_machine(config.vocab_file), _on_this_machine(config.merge_file))
        case "SentencePieceTokenizer" | "Llama2Tokenizer" | "GPTSentencePieceTokenizer":
            return SentencePieceTokenizer.from_file(model)
    return None


def _on_this_machine(given: str | None) -> str:
    name = str(given or "")
    return str(local_copy(name, without=_WEIGHT_SUFFIXES)) if is_url(name) else name


def _recognise(model: str) -> str:
    if model == "bytes":
        return "ByteTokenizer"
    path = Path(model).expanduser()
    if os.path.isdir(path):
        names = (PIPELINE_FILE, SETTINGS_FILE, MODEL_CONFIG_FILE)
        described = any(os.path.isfile(path / name) for name in names)
        is_sentencepiece = os.path.isfile(path / MODEL_FILE) and not described
    else:
        is_sentencepiece = os.path.isfile(path) and path.suffix != ".json"
    return "SentencePieceTokenizer" if is_sentencepiece else "HuggingFaceTokenizer"


def load_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer | None:
    """The tokenizer that `Tokenizer.save` wrote, or None if the folder is absent or empty."""
    folder = Path(folder)
    if not folder.is_dir() or not any(folder.iterdir()):
        return None
    origin = f"The tokenizer in {folder}"
    description = _read_description(folder / DESCRIPTION_FILE, origin)
    files = {name: read_file(folder / name, origin) for name in description["files"]}
    tokenizer: Tokenizer
    match description["type"]:
        case "ByteTokenizer":
            tokenizer = ByteTokenizer()
        case "NullTokenizer":
            tokenizer = NullTokenizer(description["vocab_size"] - 1)
        case "HuggingFaceTokenizer":
            tokenizer = HuggingFaceTokenizer(files, origin)
        case "GPT2BPETokenizer":
            tokenizer = GPT2BPETokenizer(files, origin)
        case "SentencePieceTokenizer":
            tokenizer = SentencePieceTokenizer(files, origin)
        case unknown:
            raise DataError(f"{origin} has the unknown type {unknown!r}. {_RESTORE}")
    if (tokenizer.vocab_size, tokenizer.eod) != (description["vocab_size"], description["eod"]):
        raise DataError(
            f"{origin} has {tokenizer.vocab_size} ids and the eod {tokenizer.eod}, but it was saved with "
            f"{description['vocab_size']} and {description['eod']}. {_RESTORE}"
        )
    return tokenizer


def _read_description(path: Path, origin: str) -> dict[str, Any]:
    content = read_file(path, origin)
    try:
        description = json.loads(content)
    except (ValueError, RecursionError):
        description = None
    match description:
        case {"version": int(version)} if version != DESCRIPTION_VERSION:
            raise DataError(
                f"{path} has format version {version}, but this release reads {DESCRIPTION_VERSION}. "
                "Upgrade megatron-lite."
            )
        case {"type": str(), "vocab_size": int(), "eod": int() | None, "files": list(names)}:
            if all(map(_stays_inside, names)):
                return description
            raise DataError(f"{path} lists a file outside its own folder. {_RESTORE}")
    raise DataError(f"{path} is damaged: it does not describe a tokenizer. {_RESTORE}")


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str) or "\0" in name:
        return False
    return not Path(name).is_absolute() and ".." not in Path(name).parts
