"""SentencePiece models, such as Llama 2's tokenizer.model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from megatron_lite.data.tokenizer.base import Tokenizer, read_file, utf8
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

MODEL_FILE = "tokenizer.model"


class SentencePieceTokenizer(Tokenizer):
    """The vocabulary is exactly the model's pieces, and the eod is its end-of-sentence piece."""

    def __init__(self, files: Mapping[str, bytes], origin: str) -> None:
        sentencepiece = import_extra("sentencepiece", "A SentencePiece tokenizer")
        self.files = files
        self._backend = sentencepiece.SentencePieceProcessor()
        try:
            self._backend.LoadFromSerializedProto(files[MODEL_FILE])
        except (KeyError, RuntimeError, ValueError) as error:
            raise DataError(
                f"{origin} is not a whole SentencePiece model. If it is of another kind (Llama 3's "
                f"{MODEL_FILE} is), give the model's Hugging Face name or folder as --tokenizer-model."
            ) from error
        self.vocab_size = self._backend.get_piece_size()
        self.eod = self._backend.eos_id() if self._backend.eos_id() >= 0 else None

    @classmethod
    def from_file(cls, name: str) -> Self:
        """From a model file, or from the folder that holds a tokenizer.model."""
        path = Path(name).expanduser()
        if os.path.isdir(path):
            path /= MODEL_FILE
        return cls({MODEL_FILE: read_file(path, "--tokenizer-model")}, f"--tokenizer-model {path}")

    @property
    def bos(self) -> int | None:
        return self._backend.bos_id() if self._backend.bos_id() >= 0 else None

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(utf8(text))

    def decode(self, ids: Iterable[int]) -> str:
        known = self._known(ids)
        return self._backend.decode(known) if known else ""
