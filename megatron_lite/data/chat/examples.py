"""From a record to the texts that are trained on, with their targets, and an account of what they lack."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from megatron_lite.data.chat.conversation import Conversation, parse_conversation
from megatron_lite.data.chat.dialect import Dialect, think_block
from megatron_lite.data.chat.marks import Fragment, printable_keys
from megatron_lite.data.chat.messages import with_reasoning_apart
from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.chat.replies import Span, find_replies
from megatron_lite.data.chat.template import ChatTemplate
from megatron_lite.data.chat.values import restored_row
from megatron_lite.data.records import Record
from megatron_lite.data.tokenizer.base import utf8
from megatron_lite.errors import DataError

_REMEMBERED_DIALECTS = 64
# Its opening tag may be a part of the generation prompt.
_EMPTY_REASONING = re.compile(
    r"\s*(<(\w+:)?think(ing)?>|\[THINK\]|<\|channel>thought)?\s*(</(\w+:)?think(ing)?>|\[/THINK\]|<channel\|>)\s*"
)
_SPACES = re.compile(r"\s*")
# Hides a tag from a template that would cut it out. It is as long as the word, so no position moves.
_DISGUISED_THINK = "th\ufdd3nk>"


class Target(NamedTuple):
    """Characters that take a loss, and what each of their tokens counts."""

    start: int
    end: int
    weight: float


class Example(NamedTuple):
    text: str
    targets: list[Target]

    def token_weights(self, offsets: list[tuple[int, int]]) -> np.ndarray:
        """From the range of characters that each token covers, its weight as a target."""
        starts, ends = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2).T
        weights = np.zeros(len(offsets), np.float32)
        for start, end, weight in self.targets:
            # A token counts if it has any character of the reply, such as its first word with the space before.
            if start < end:
                weights[(ends > start) & (starts < end)] = weight
        return weights


class _Rendered(NamedTuple):
    conversation: Conversation
    text: str
    spans: list[Span]
    left_out: list[Fragment]

    @property
    def without_reasoning(self) -> set[int]:
        """The replies whose reasoning the text lacks."""
        lost = {fragment.turn for fragment in self.left_out if fragment.omission.kind is Kind.REASONING}
        return {position for position in self.conversation.replies if position in lost}


class ExampleMaker:
    """For one thread at a time. The two switches are those of the --sft flags with the same names."""

    def __init__(self, template: ChatTemplate, *, reasoning_per_reply: bool, mask_empty_reasoning: bool) -> None:
        self._template = template
        self._reasoning_per_reply = reasoning_per_reply
        self._mask_empty_reasoning = mask_empty_reasoning
        self._dialects: dict[str, Dialect] = {}

    def make(self, record: Record) -> tuple[list[Example], set[Omission]]:
        """One example, or with `reasoning_per_reply` perhaps several. A bad record is a `DataError`."""
        omissions: set[Omission] = set()
        fields = restored_row(record.fields, omissions) if record.place.unit == "row" else record.fields
        conversation = parse_conversation(fields, omissions)
        if not conversation.replies:
            return [Example("", [])], omissions
        dialect = self._dialect(conversation)
        conversation = dialect.adapted(conversation)
        whole = _render(dialect, conversation)
        omissions.update(_unread(dialect, conversation, whole.text))
        for fragment in whole.left_out:
            if fragment.omission.kind is not Kind.REASONING:
                omissions.add(fragment.omission)
            elif fragment.turn not in conversation.replies:
                omissions.add(Omission(Kind.CONTEXT_REASONING))
        if _has_unended_call(dialect, whole):
            omissions.add(Omission(Kind.CALL_END))
        renderings = [whole]
        if whole.without_reasoning and self._reasoning_per_reply:
            renderings = _with_own_reasoning(dialect, whole, omissions)
        elif whole.without_reasoning:
            omissions.add(Omission(Kind.REASONING))
        return [self._example(dialect, rendered) for rendered in renderings], omissions

    def _dialect(self, conversation: Conversation) -> Dialect:
        key = repr(conversation.settings)
        if key not in self._dialects:
            if len(self._dialects) >= _REMEMBERED_DIALECTS:
                self._dialects.clear()
            self._dialects[key] = Dialect(self._template, conversation.settings)
        return self._dialects[key]

    def _example(self, dialect: Dialect, rendered: _Rendered) -> Example:
        text = rendered.text
        turns = rendered.conversation.turns
        targets = []
        for position, start, end in rendered.spans:
            if openers := dialect.turn_openers:
                if position + 1 == len(turns):
                    after_reply, after_call = openers
                    text += after_call if turns[position].calls else after_reply
                end = _through_opener(text, end, openers)
            if self._mask_empty_reasoning and (empty := _EMPTY_REASONING.match(text, start, end)):
                start = empty.end()
            targets.append(Target(start, end, turns[position].weight))
        return Example(text, targets)


def _render(dialect: Dialect, conversation: Conversation) -> _Rendered:
    text = dialect.render(conversation)
    utf8(text)
    return _Rendered(conversation, text, *find_replies(dialect, conversation, text))


def _has_unended_call(dialect: Dialect, rendered: _Rendered) -> bool:
    """A template that ends no reply at all has a notice of its own."""
    turns = rendered.conversation.turns
    calling = [span for span in rendered.spans if turns[span.turn].calls]
    if not calling or dialect.frame.stop_token is None:
        return False
    endings = (*dialect.frame.terminators, dialect.frame.stop_token, dialect.call_terminator)
    stops = [ending for ending in endings if ending and ending.strip()]
    ended = {turn for turn, start, end in calling if any(stop in rendered.text[start:end] for stop in stops)}
    return any(span.turn not in ended for span in calling)


def _through_opener(text: str, end: int, openers: tuple[str, str]) -> int:
    spaces = _SPACES.match(text, end)
    following = spaces.end() if spaces else end
    return next((following + len(opener) for opener in openers if text.startswith(opener, following)), end)


def _unread(dialect: Dialect, conversation: Conversation, text: str) -> list[Omission]:
    """What the template has no use for. Marks follow only texts, and these may be of any type."""
    reads = dialect.template.reads
    found = [Omission(Kind.VARIABLE, key) for key in conversation.settings if not reads(key)]
    unmarked_keys = set()
    for turn in conversation.turns:
        for key in printable_keys(turn):
            if not reads(key):
                found.append(Omission(Kind.MESSAGE_KEY, key))
            elif not isinstance(turn.others[key], str):
                unmarked_keys.add(key)
        for call in turn.calls:
            found += [Omission(Kind.MESSAGE_KEY, f"tool_calls.{key}") for key in call.others if not reads(key)]
            if call.arguments and dialect.drops_arguments:
                found.append(Omission(Kind.ARGUMENTS))
    unused = (key for key in unmarked_keys if _without_key(dialect, conversation, key) == text)
    return [*found, *(Omission(Kind.MESSAGE_KEY, key) for key in unused)]


def _without_key(dialect: Dialect, conversation: Conversation, key: str) -> str | None:
    """The rendering if no message had `key`, or None if the template cannot do without it."""
    turns = [
        replace(turn, others={name: value for name, value in turn.others.items() if name != key})
        for turn in conversation.turns
    ]
    try:
        return dialect.render(conversation._replace(turns=turns))
    except DataError:
        return None


def _with_own_reasoning(dialect: Dialect, whole: _Rendered, omissions: set[Omission]) -> list[_Rendered]:
    """Each reply is trained once, in the longest beginning of the conversation that shows its reasoning."""
    renderings = []
    rendered = whole
    while True:
        waiting = rendered.without_reasoning
        last = len(rendered.conversation.turns) - 1
        if last in waiting:
            waiting.remove(last)
            if dialect.has_room_for_think_block:
                rendered = _with_think_block(dialect, rendered.conversation)
            if last in rendered.without_reasoning:
                omissions.add(Omission(Kind.LAST_REASONING))
        if spans := [span for span in rendered.spans if span.turn not in waiting]:
            renderings.append(rendered._replace(spans=spans))
        if not waiting:
            return renderings[::-1]
        turns = whole.conversation.turns[: max(waiting) + 1]
        turns = [turn if position in waiting else replace(turn, weight=0.0) for position, turn in enumerate(turns)]
        rendered = _render(dialect, whole.conversation._replace(turns=turns))


def _with_think_block(dialect: Dialect, conversation: Conversation) -> _Rendered:
    """The rendering with the last reply's reasoning before its text, for a template that has no place for it."""
    *earlier, last = conversation.turns
    inline, answer = with_reasoning_apart(last.text)
    block = think_block("\n\n".join(filter(None, (last.reasoning, inline))))
    disguised = replace(last, text=block.replace("think>", _DISGUISED_THINK) + answer, reasoning="")
    rendered = _render(dialect, conversation._replace(turns=[*earlier, disguised]))
    if _DISGUISED_THINK not in rendered.text:  # Some templates print no text beside a call.
        return _render(dialect, conversation)
    return rendered._replace(text=rendered.text.replace(_DISGUISED_THINK, "think>"))
