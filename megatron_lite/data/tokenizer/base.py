"""The tokenizer interface, and what its implementations share."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from megatron_lite.errors import DataError

DESCRIPTION_FILE = "description.json"
DESCRIPTION_VERSION = 1
# Several times the largest published tokenizer; it stops a weights file given by mistake.
MAX_FILE_BYTES = 2**28


class Tokenizer(ABC):
    """Text to ids and back.

    Attributes:
        vocab_size: One more than the largest id.
        eod: The id that ends a document, if there is one.
        files: The tokenizer's own files, by name. They are held in memory because their source may be
            a checkpoint that is pruned before the next save.
    """

    vocab_size: int
    eod: int | None
    files: Mapping[str, bytes] = MappingProxyType({})

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """What `encode` gives for each text."""
        return [self.encode(text) for text in texts]

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Unknown ids are left out: a model may have more rows than the tokenizer."""

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end generation: the eod, and what ends a reply if a chat template was installed."""
        return () if self.eod is None else (self.eod,)

    @property
    def bos(self) -> int | None:
        """The id that starts a document, if there is one."""
        return None

    def usual_ends(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer's own library puts before and after a text, which `encode` leaves out."""
        return (), ()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a copy that `load_tokenizer` reads without the original files or the network."""
        description = {
            "version": DESCRIPTION_VERSION,
            "type": type(self).__name__,
            "vocab_size": self.vocab_size,
            "eod": self.eod,
            "files": sorted(self.files),
        }
        # The description goes last, so that an interrupted save does not pass for a whole one.
        contents = {**self.files, DESCRIPTION_FILE: (json.dumps(description, indent=2) + "\n").encode()}
        try:
            for name, content in contents.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except OSError as error:
            raise DataError(
                f"Cannot save the tokenizer in {folder}: {error.strerror}. Choose a folder that is "
                "writable and has room."
            ) from error

    def _known(self, ids: Iterable[int]) -> list[int]:
        return [token for token in map(int, ids) if 0 <= token < self.vocab_size]


def read_file(path: Path, origin: str) -> bytes:
    """The content of a tokenizer's file. `origin` is the flag or the folder that asked for it."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(
                f"{origin}: {path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a tokenizer's "
                "file. Check that it is the tokenizer and not the model's weights."
            )
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{origin}: cannot read {path}: {error.strerror}. Check the path.") from error


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"The text has a lone surrogate, {text[error.start]!a}, at character {error.start:,}. It is "
            "not valid Unicode: remove it, or read the file in its true encoding."
        ) from error


def first_line(error: Exception) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(" .:")
