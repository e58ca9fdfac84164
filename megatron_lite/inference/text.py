"""Text on its way into a model and out of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import DataConfig
from megatron_lite.data import Tokenizer, build_tokenizer
from megatron_lite.data.text_encoding import encoding_of
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.models.stored import Metadata, stored_tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def read_text(path: Path, encoding: str | None = None, flag: str = "--text") -> str:
    """A text file without its byte-order mark, with line ends as Python's text mode gives them."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Give {flag} a text file.") from None
    if not encoding:
        # Only a byte-order mark counts. Any other name is a guess from NUL bytes, which a binary file has too.
        found = encoding_of(content)
        encoding = found if found in ("utf-16", "utf-32") else "utf-8"
    advice = "Give plain text as UTF-8, or name its encoding, as in --encoding"
    try:
        text = content.decode(encoding)
    except LookupError:
        raise ConfigError(f"--encoding {encoding} is unknown. Use one of Python's names, such as cp1252.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise DataError(f"{path}, line {line:,}, is not {encoding} text. {advice} cp1252.") from None
    if "\0" in text:
        raise DataError(f"{path} has NUL characters, so it is not {encoding} text. {advice} utf-16-le.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def choose_tokenizer(checkpoint: Checkpoint, flags: DataConfig) -> Tokenizer:
    """The one that the flags name, or else the checkpoint's."""
    size = Metadata.of(checkpoint).model().vocab_size
    tokenizer = build_tokenizer(flags, size - 1)  # NullTokenizer adds one id.
    if tokenizer and tokenizer.vocab_size > size:
        raise ConfigError(
            f"The tokenizer has {tokenizer.vocab_size:,} ids, but the model in {checkpoint.path} has {size:,}. "
            "Give --tokenizer-model the one that the model was trained with."
        )
    if (tokenizer := tokenizer or stored_tokenizer(checkpoint)) is None:
        raise ConfigError(
            f"{checkpoint.path} has no tokenizer. Give the one that its data was made with as --tokenizer-model "
            "(a Hugging Face name or folder, or bytes), or --tokenizer-type NullTokenizer to write ids."
        )
    return tokenizer


def encode_prompt(tokenizer: Tokenizer, prompt: str, special_tokens: bool = True) -> list[int]:
    """As `transformers` encodes it, so with Llama's BOS. An empty prompt starts a new document."""
    tokens = tokenizer.encode(prompt)
    if special_tokens:
        before, after = tokenizer.usual_ends()
        tokens = [*before, *tokens, *after]
    return tokens or ([] if tokenizer.eod is None else [tokenizer.eod])


def stream_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to the prompt, as soon as each character is whole.

    A token's text depends on its neighbours: a character may span several, and SentencePiece drops the
    space of a first word. So each run of tokens is decoded behind the run before it.
    """
    before = list(prompt)
    pending: list[int] = []

    def added() -> str:
        return tokenizer.decode([*before, *pending])[len(tokenizer.decode(before)) :]

    for token in tokens:
        pending.append(token)
        if (text := added()) and not text.endswith(_INCOMPLETE):
            yield text
            before = pending
            pending = []
    if text := added():
        yield text
