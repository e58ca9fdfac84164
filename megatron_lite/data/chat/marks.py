"""Finds where a template puts each fragment of a conversation, and which fragments it leaves out.

The conversation is rendered with a numbered mark at both ends of every fragment. Without its marks, that
rendering must be the true one. So no text is searched for, and a message that quotes another, or the
template's own markers, cannot mislead.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.dialect import Dialect
from megatron_lite.data.chat.messages import Turn, split_reasoning
from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.errors import DataError

# Digits pass unchanged through JSON, Python's `repr` and changes of case.
_FIRST_PREFIX = 9_073_418_265_071
_NUMBER_DIGITS = 7
_SPOKEN_KINDS = (Kind.TEXT, Kind.REASONING, Kind.CALL)


class Fragment(NamedTuple):
    """A text of the conversation. `turn` is its turn's position, or None for a tool or a document."""

    omission: Omission
    turn: int | None
    text: str

    @property
    def is_spoken(self) -> bool:
        """Whether it is what a user, a tool or the model says in its turn. The rest may be printed anywhere."""
        return self.omission.kind in _SPOKEN_KINDS


class Mark(NamedTuple):
    """`repeat` counts the earlier places of the same mark, as when a result repeats the name of its call."""

    fragment: int
    is_end: bool
    repeat: int


class Rendering(NamedTuple):
    """A text without marks, and where each stood, in order."""

    text: str
    marks: dict[Mark, int]


class MarkedConversation:
    """`whole` is the true rendering, with the marks of every fragment that can carry them."""

    def __init__(self, dialect: Dialect, conversation: Conversation, text: str) -> None:
        self._dialect = dialect
        self._original = conversation
        self._prefix = next(str(prefix) for prefix in count(_FIRST_PREFIX) if str(prefix) not in text)
        self._pattern = re.compile(rf"{self._prefix}(\d{{{_NUMBER_DIGITS}}})([01])")
        self.fragments: list[Fragment] = []
        self._chosen: Container[int] | None = None
        self.conversation = self._marked()
        whole = self.render(self.conversation)
        if whole is None or whole.text != text:
            # The template looks into some fragments, as for a closing "/nothink". Those go without marks.
            self._chosen = {number for number in range(len(self.fragments)) if self._changes_nothing(number, text)}
            self.conversation = self._marked()
            whole = self.render(self.conversation)
        if whole is None or whole.text != text:
            self._chosen = ()
            self.conversation = self._marked()
            whole = Rendering(text, {})
        self.whole = whole

    def render(self, conversation: Conversation) -> Rendering | None:
        """None if the template refuses the conversation."""
        try:
            first, *rest = self._pattern.split(self._dialect.render(conversation))
        except DataError:
            return None
        texts = [first]
        position = len(first)
        marks: dict[Mark, int] = {}
        repeats: dict[tuple[str, str], int] = {}
        for number, side, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            repeat = repeats[number, side] = repeats.get((number, side), -1) + 1
            marks[Mark(int(number), side == "1", repeat)] = position
            texts.append(text)
            position += len(text)
        return Rendering("".join(texts), marks)

    def left_out(self) -> list[Fragment]:
        """The fragments that the rendering lacks, in whole or in part."""
        return [
            fragment for number, fragment in enumerate(self.fragments) if fragment.text and not self._is_shown(number)
        ]

    def _is_shown(self, number: int) -> bool:
        fragment = self.fragments[number]
        if self._chosen is not None and number not in self._chosen:
            # It changes the rendering, so the template reads it. Only a message has to be there word for word.
            return fragment.omission.kind not in (Kind.TEXT, Kind.REASONING) or fragment.text in self.whole.text
        start, end = (self.whole.marks.get(Mark(number, is_end, 0)) for is_end in (False, True))
        if start is None or end is None:
            return False
        shown = self.whole.text[start:end]
        # A template may escape characters, or change the spaces between words.
        return shown == fragment.text or len("".join(shown.split())) >= len("".join(fragment.text.split()))

    def _changes_nothing(self, number: int, text: str) -> bool:
        self._chosen = {number}
        rendering = self.render(self._marked())
        return rendering is not None and rendering.text == text

    def _marked(self) -> Conversation:
        self.fragments = []
        turns = [self._marked_turn(turn, position) for position, turn in enumerate(self._original.turns)]
        tools = [self._marked_tool(tool) for tool in self._original.tools]
        documents = [self._marked_document(document) for document in self._original.documents]
        return self._original._replace(turns=turns, tools=tools, documents=documents)

    def _marked_turn(self, turn: Turn, position: int) -> Turn:
        said = text_omission(turn)
        opening, thought, rest = split_reasoning(turn.text) if turn.role == "assistant" else ("", "", turn.text)
        if opening or thought:
            thought = self._mark(thought, Omission(Kind.REASONING), position)
            text = f"{opening}{thought}</think>{self._mark(rest.removeprefix('</think>'), said, position)}"
        else:
            # Even an empty result must be told from the reply that a template prints around it.
            text = self._mark(turn.text, said, position, even_if_empty=turn.role == "tool")
        reasoning = self._mark(turn.reasoning, Omission(Kind.REASONING), position)
        calls = [call._replace(name=self._mark(call.name, Omission(Kind.CALL), position)) for call in turn.calls]
        others = dict(turn.others)
        for key in printable_keys(turn):
            if isinstance(others[key], str):
                others[key] = self._mark(others[key], Omission(Kind.MESSAGE_KEY, key), position)
        return replace(turn, text=text, reasoning=reasoning, calls=calls, others=others)

    def _marked_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        match tool:
            case {"function": {"name": str(name)} as function}:
                return {**tool, "function": {**function, "name": self._mark(name, Omission(Kind.TOOLS), None)}}
            case {"type": str(kind)}:
                return {**tool, "type": self._mark(kind, Omission(Kind.TOOLS), None)}
        return tool

    def _marked_document(self, document: Any) -> Any:
        if isinstance(document, str):
            return self._mark(document, Omission(Kind.DOCUMENTS), None)
        if isinstance(document, dict) and (keys := [key for key in document if isinstance(document[key], str)]):
            body = max(keys, key=lambda key: len(document[key]))
            return {**document, body: self._marked_document(document[body])}
        return document

    def _mark(self, text: str, omission: Omission, turn: int | None, *, even_if_empty: bool = False) -> str:
        """The marks go inside any outer spaces, so that a template can still trim those."""
        core = text.strip()
        if not (core or even_if_empty):
            return text
        number = len(self.fragments)
        self.fragments.append(Fragment(omission, turn, core))
        if self._chosen is not None and number not in self._chosen:
            return text
        mark = f"{self._prefix}{number:0{_NUMBER_DIGITS}}"
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}{mark}0{core}{mark}1{text[start + len(core) :]}"


def text_omission(turn: Turn) -> Omission:
    """What to report if the turn's text is left out."""
    return Omission(Kind.SYSTEM) if turn.role in ("system", "developer") else Omission(Kind.TEXT, turn.role)


def printable_keys(turn: Turn) -> list[str]:
    """The turn's other keys, but for a result's `name`, which only says which call it answers."""
    return [key for key in turn.others if (turn.role, key) != ("tool", "name")]
