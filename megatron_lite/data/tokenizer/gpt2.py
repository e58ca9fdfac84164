"""GPT-2's byte-level BPE, from its vocabulary and merges files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from megatron_lite.data.text_encoding import decode_text
from megatron_lite.data.tokenizer.base import Tokenizer, first_line, read_file, utf8
from megatron_lite.data.tokenizer.byte_level import END_OF_TEXT, byte_letters, byte_level_backend
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

_VOCAB_FILE = "vocab.json"
_MERGE_FILE = "merges.txt"


class GPT2BPETokenizer(Tokenizer):
    """`<|endoftext|>` is the eod, but those characters inside a text are ordinary text."""

    def __init__(self, files: Mapping[str, bytes], origin: str) -> None:
        import_extra("tokenizers", "GPT2BPETokenizer")
        self.files = files
        self._origin = origin
        try:
            self.vocabulary: Mapping[str, int] = json.loads(files[_VOCAB_FILE])
            self.merges = _parse_merges(files[_MERGE_FILE], self.vocabulary)
            self._backend = byte_level_backend(self.vocabulary, self.merges)
            self.vocab_size = max(self.vocabulary.values()) + 1
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise DataError(
                f"{origin} is not a GPT-2 tokenizer: {first_line(error)}. Give the vocab.json and the "
                "merges.txt of one tokenizer."
            ) from error
        self.eod = self.vocabulary.get(END_OF_TEXT)
        self._has_every_byte = all(letter in self.vocabulary for letter in byte_letters())

    @classmethod
    def from_files(cls, vocab_file: str, merge_file: str) -> Self:
        files = {
            _VOCAB_FILE: read_file(Path(vocab_file).expanduser(), "--vocab-file"),
            _MERGE_FILE: read_file(Path(merge_file).expanduser(), "--merge-file"),
        }
        return cls(files, f"--vocab-file {vocab_file} with --merge-file {merge_file}")

    def encode(self, text: str) -> list[int]:
        utf8(text)  # Names a character that the library would refuse without saying which.
        ids = self._backend.encode(text).ids
        # With no token for the unknown, BPE drops a byte that it lacks and says nothing.
        if not self._has_every_byte and self._backend.decode(ids) != text:
            raise DataError(
                f"{self._origin} lacks a token for some byte of the text that starts {text[:40]!r}. Use a "
                "vocabulary with all 256 bytes."
            )
        return ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if self._has_every_byte:
            with suppress(TypeError, UnicodeError):  # `encode` names the text at fault.
                return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]
        return super().encode_batch(texts)

    def pipeline(self) -> str:
        """The same encoding as the content of a tokenizer.json."""
        return self._backend.to_str()

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(self._known(ids))


def _parse_merges(content: bytes, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(decode_text(content).splitlines(), start=1):
        pair = tuple(line.split())
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
            raise ValueError(f"line {number} of the merges is not two tokens of the vocabulary that make a third")
        merges.append(pair)
    return merges
