"""Hugging Face tokenizers.

`transformers` resolves a name or folder, since its classes may amend what tokenizer.json says. The result
is kept as files, so encoding, and loading a saved copy, need only the much lighter `tokenizers`.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from megatron_lite.data.text_encoding import decode_text
from megatron_lite.data.tokenizer.base import Tokenizer, first_line, read_file, utf8
from megatron_lite.errors import DataError
from megatron_lite.extras import import_extra

PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
MODEL_CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

# A tokenizer.json on its own does not say which token ends a text.
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_PROBE = "high tide at noon"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class HuggingFaceTokenizer(Tokenizer):
    """Its `files` are what `transformers` saves, chat templates included. `origin` is for messages."""

    def __init__(self, files: Mapping[str, bytes], origin: str) -> None:
        tokenizers = import_extra("tokenizers", "A Hugging Face tokenizer")
        self.files = files
        self.origin = origin
        try:
            self._backend = tokenizers.Tokenizer.from_str(self.pipeline())
            settings = json.loads(files.get(SETTINGS_FILE, b"{}"))
            names = [settings.get("eos_token")] if settings else list(_USUAL_EOD_TOKENS)
            names = [name["content"] if isinstance(name, dict) else name for name in names]
            vocabulary = self._backend.get_vocab(with_added_tokens=True)
            self.vocab_size = max(vocabulary.values()) + 1
            self.eod = next((vocabulary[name] for name in names if name in vocabulary), None)
            stops = json.loads(files.get(GENERATION_FILE, b"{}")).get("eos_token_id")
            self._stop_tokens = (stops,) if isinstance(stops, int) else tuple(stops or ())
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise DataError(
                f"{origin} is not a readable Hugging Face tokenizer: {first_line(error)}. Give a whole "
                f"{PIPELINE_FILE}, or the folder that holds one."
            ) from error
        # Some files ask for these, which would silently cut or pad every document.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        # `encode` adds no special tokens, so all that is left to it is to trim spaces off the offsets.
        self._post_processor = self._backend.post_processor
        self._backend.post_processor = None
        self.settings: Mapping[str, Any] = settings

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, bytes], str]]:
        # The library's own pickle loses `encode_special_tokens`.
        return type(self), (dict(self.files), self.origin)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*super().stop_tokens, *self._stop_tokens)))

    @property
    def bos(self) -> int | None:
        if self.named_token("bos_token") is not None:
            return self.named_id("bos_token")
        return next(iter(self.usual_ends()[0]), None)

    def usual_ends(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self._post_processor is None:
            return (), ()
        # One id that no token has stands for the text, since a vocabulary may lack or drop any real word.
        text = import_extra("tokenizers", "A Hugging Face tokenizer").Encoding()
        text.pad(1, pad_id=self.vocab_size)
        framed = self._post_processor.process(text).ids
        place = framed.index(self.vocab_size)
        return tuple(framed[:place]), tuple(framed[place + 1 :])

    def pipeline(self) -> str:
        """The content of its tokenizer.json."""
        return decode_text(self.files[PIPELINE_FILE])

    def named_token(self, key: str) -> str | None:
        """The token that its settings give under a key such as "pad_token"."""
        token = self.settings.get(key)
        if isinstance(token, dict):
            token = token.get("content")
        return token if isinstance(token, str) else None

    def named_id(self, key: str) -> int | None:
        """The id of that token, if it has one."""
        token = self.named_token(key)
        return None if token is None else self._backend.token_to_id(token)

    @property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole before any other rule applies, special ones included."""
        return {token.content: number for number, token in self._backend.get_added_tokens_decoder().items()}

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """From a name on the hub, a folder or a tokenizer.json. Code that comes with it is never run."""
        origin = f"--tokenizer-model {name}"
        path = Path(name).expanduser()
        if path.name in (PIPELINE_FILE, SETTINGS_FILE) and os.path.isfile(path):
            path = path.parent
        if os.path.isdir(path):
            if any(os.path.isfile(path / file) for file in (SETTINGS_FILE, MODEL_CONFIG_FILE)):
                return cls(_resolve(str(path), origin), origin)
            path /= PIPELINE_FILE
        elif not os.path.exists(path) and _HUB_NAME.fullmatch(name) and path.suffix not in (".json", ".model"):
            return cls(_resolve(name, origin), origin)
        return cls({PIPELINE_FILE: read_file(path, "--tokenizer-model")}, origin)

    def encode(self, text: str) -> list[int]:
        try:
            return self._backend.encode(text, add_special_tokens=False).ids
        except (TypeError, UnicodeError):
            utf8(text)  # Names the character at fault, if that is the cause.
            raise

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        with suppress(TypeError, UnicodeError):  # `encode` names the text at fault.
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return super().encode_batch(texts)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """For each text, its ids and the range of characters that each one covers."""
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [(encoding.ids, encoding.offsets) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(self._known(ids), skip_special_tokens=False)


def _read_back(loaded: Any) -> str:
    try:
        return str(loaded.decode(loaded.encode(_PROBE, add_special_tokens=False))).strip()
    except Exception:  # A vocabulary that is not for English may refuse these words.
        return ""


def _faithful(loaded: Any, transformers: Any, name: str, origin: str) -> Any:
    """`loaded`, or the tokenizer as its file has it, if only that one gives back the text.

    Some releases of `transformers` rebuild a tokenizer from its class's name. A byte-level vocabulary that
    is labelled LlamaTokenizerFast, as DeepSeek's are, then has no token for a space.
    """
    if (text := _read_back(loaded)) == _PROBE:
        return loaded
    try:
        plain = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    except Exception as error:  # As in `_resolve`.
        if text != _PROBE.replace(" ", ""):
            return loaded
        raise DataError(
            f"{origin} loses the spaces of a text when it is loaded as a {type(loaded).__name__}. Correct "
            f"'tokenizer_class' in its {SETTINGS_FILE}, or give a folder that has a {PIPELINE_FILE}."
        ) from error
    return plain if _read_back(plain) == _PROBE else loaded


def _resolve(name: str, origin: str) -> dict[str, bytes]:
    """The files of the tokenizer that `transformers` makes of `name`."""
    transformers = import_extra("transformers", origin)
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub client and each tokenizer class raise their own kinds.
        advice = "Check the name, the network and your access to it, or give a local folder."
        if "trust_remote_code" in str(error):
            advice = f"That code is never run here: give a folder with a plain {PIPELINE_FILE}."
        elif os.path.isdir(name):
            advice = "Check that the folder has all of the tokenizer's files, whole."
        raise DataError(f"{origin} cannot be loaded: {first_line(error)}. {advice}") from error
    # Given a model's config alone, `transformers` makes up a tokenizer of little but special tokens.
    if len(loaded.get_vocab().keys() - loaded.get_added_vocab().keys()) <= 1:
        raise DataError(f"{origin} has no vocabulary. Give a name or folder that has a {PIPELINE_FILE}.")
    loaded = _faithful(loaded, transformers, name, origin)
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if PIPELINE_FILE not in files:
        raise DataError(
            f"{origin} is a {type(loaded).__name__}, which has no {PIPELINE_FILE} form. If it has a "
            "SentencePiece model, give that file as --tokenizer-model."
        )
    return files
