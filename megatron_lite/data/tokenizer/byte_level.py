"""GPT-2's byte-level BPE, in which a token is spelled with one printable character for each of its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.extras import import_extra

END_OF_TEXT = "<|endoftext|>"


def byte_letters() -> list[str]:
    """By byte. A printable Latin-1 byte stands for itself, and the others take the code points from U+0100 on."""
    others = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(others)) for byte in range(256)]


def byte_level_backend(vocabulary: Mapping[str, int], merges: Sequence[tuple[str, str]]) -> Any:
    """A `tokenizers.Tokenizer`, with no special tokens."""
    tokenizers = import_extra("tokenizers", "A byte-level BPE tokenizer")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(vocabulary), list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
