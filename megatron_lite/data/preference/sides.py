"""Tokenizes a pair: for each side, the ids of the prompt with the reply, and each id's weight as a target."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.data.chat.examples import ExampleMaker
from megatron_lite.data.chat.install import chat_tokenizer
from megatron_lite.data.chat.omissions import Omission
from megatron_lite.data.chat.template import ChatTemplate, common_length, template_origin
from megatron_lite.data.chat.values import restored_row
from megatron_lite.data.preference.pairs import SIDES, ChatPair, TextPair, parse_pair
from megatron_lite.data.records import Place, Record
from megatron_lite.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron_lite.errors import ConfigError, DataError


class Side(NamedTuple):
    ids: list[int]
    weights: np.ndarray

    def cut(self, length: int) -> Side:
        return Side(self.ids[:length], self.weights[:length])


class PairEncoder:
    """Messages go the way of any chat. Strings are tokenized as TRL does, and need no chat template."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._vocab_size = vocab_size
        self._usual_ends = tokenizer.usual_ends()

    def encode(self, record: Record) -> tuple[list[Side], set[Omission]]:
        """The chosen and the rejected side, and what they lack of the record. A bad record is a `DataError`."""
        omissions: set[Omission] = set()
        fields = restored_row(record.fields, omissions) if record.place.unit == "row" else record.fields
        pair = parse_pair(fields, omissions)
        sides = self._of_texts(pair) if isinstance(pair, TextPair) else self._of_chats(pair, record.place, omissions)
        for name, side in zip(SIDES, sides, strict=True):
            side.weights[:1] = 0  # Nothing predicts the first token.
            if not side.weights.any():
                raise DataError(f"the {name} reply has no token to train on. Give the pair a prompt, and it some text")
        return sides, omissions

    def _of_texts(self, pair: TextPair) -> list[Side]:
        """A token that spans the end of the prompt belongs to the reply."""
        eod = self._tokenizer.eod
        if eod is None:
            raise ConfigError("A reply ends with the end-of-text token, but this tokenizer has none. Give another.")
        before, after = self._usual_ends
        prompt, *texts = self._tokenizer.encode_batch([pair.prompt + end for end in ("", pair.chosen, pair.rejected)])
        prompt_length = len(before) + min(common_length(prompt, ids) for ids in texts)
        sides = []
        for ids in texts:
            ending = [] if ids[-1:] == [eod] else [eod]
            whole = [*before, *ids, *ending, *after]
            sides.append(Side(whole, (np.arange(len(whole)) >= prompt_length).astype(np.float32)))
        return sides

    @cached_property
    def _chat(self) -> tuple[HuggingFaceTokenizer, ExampleMaker]:
        given = self._config.chat_template
        try:
            tokenizer = chat_tokenizer(self._tokenizer, given, self._vocab_size)
            template = ChatTemplate(tokenizer, template_origin(given))
        except DataError as error:  # No record is at fault, so none may be skipped for it.
            raise ConfigError(f"The pairs are messages, which need a chat template. {error}") from error
        mask = self._config.sft_mask_empty_reasoning
        return tokenizer, ExampleMaker(template, reasoning_per_reply=False, mask_empty_reasoning=mask)

    def _of_chats(self, pair: ChatPair, place: Place, omissions: set[Omission]) -> list[Side]:
        tokenizer, maker = self._chat
        examples = []
        for name, fields in zip(SIDES, pair, strict=True):
            try:
                (example,), left_out = maker.make(Record(place, fields))
            except DataError as error:
                raise DataError(f"with the {name} reply, {error}") from error
            omissions.update(left_out)
            examples.append(example)
        encoded = tokenizer.encode_with_offsets([example.text for example in examples])
        return [
            Side(ids, example.token_weights(offsets)) for example, (ids, offsets) in zip(examples, encoded, strict=True)
        ]
