"""Tokenizers that need no files and no library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from megatron_lite.data.tokenizer.base import Tokenizer, utf8
from megatron_lite.data.tokenizer.byte_level import END_OF_TEXT, byte_letters
from megatron_lite.errors import DataError


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text, and 256 ends a document.

    Attributes:
        vocabulary, merges: The same ids as a byte-level BPE, which is how other programs get them.
    """

    vocab_size = 257
    eod = 256
    vocabulary: Mapping[str, int] = {token: number for number, token in enumerate([*byte_letters(), END_OF_TEXT])}
    merges: Sequence[tuple[str, str]] = ()

    def encode(self, text: str) -> list[int]:
        return list(utf8(text))

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(token for token in self._known(ids) if token != self.eod).decode(errors="replace")


class NullTokenizer(Tokenizer):
    """For text that is already ids, such as "5 17 300". `NullTokenizer(n)` has n + 1 ids; n is the eod."""

    def __init__(self, ordinary_ids: int) -> None:
        self.vocab_size = ordinary_ids + 1
        self.eod = ordinary_ids

    def encode(self, text: str) -> list[int]:
        return [self._parse(word) for word in text.split()]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, self._known(ids)))

    def _parse(self, word: str) -> int:
        try:
            token = int(word)
        except ValueError:
            raise DataError(
                f"NullTokenizer reads ids separated by spaces, but the text has {word[:40]!r}. For "
                "ordinary text, give another tokenizer, such as --tokenizer-model bytes."
            ) from None
        if not 0 <= token < self.vocab_size:
            raise DataError(
                f"The text has the id {token}, but NullTokenizer with --vocab-size {self.eod} has ids 0 "
                f"to {self.eod}. Correct the text, or raise --vocab-size."
            )
        return token
