"""Finds the replies in a conversation that was rendered once, whole, and what that rendering lacks.

A plain conversation is rendered once more, with a placeholder for each message. One with tools or
reasoning is rendered with marks, and its replies' edges come from comparisons: a reply starts where the
text parts from that of a placeholder in its place, and ends where the conversation could have ended.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.dialect import Dialect
from megatron_lite.data.chat.marks import Fragment, Mark, MarkedConversation, Rendering, printable_keys, text_omission
from megatron_lite.data.chat.messages import Turn
from megatron_lite.data.chat.omissions import Kind
from megatron_lite.data.chat.template import PLACEHOLDER, common_length
from megatron_lite.errors import DataError

_NUMBERED_PLACEHOLDER = re.compile(rf"{PLACEHOLDER[0]}(\d+){PLACEHOLDER[1]}")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
# Besides the frame itself, a call or reasoning may change about one tag next to it.
_TAG_LENGTH = 32


class Span(NamedTuple):
    """Characters of the reply at position `turn`."""

    turn: int
    start: int
    end: int


def find_replies(dialect: Dialect, conversation: Conversation, text: str) -> tuple[list[Span], list[Fragment]]:
    """Each reply of `text`, from the generation prompt through its terminator, and the fragments that `text` lacks."""
    if _is_plain(dialect, conversation) and (found := _verbatim_replies(dialect, conversation, text)):
        return found
    marked = MarkedConversation(dialect, conversation, text)
    spans = [span for position in conversation.replies for span in _marked_reply(dialect, marked, position)]
    return spans, marked.left_out()


def _is_plain(dialect: Dialect, conversation: Conversation) -> bool:
    if conversation.tools or conversation.documents:
        return False
    reads = dialect.template.reads
    for turn in conversation.turns:
        if turn.calls or turn.reasoning or ("</think>" in turn.text and reads("think")):
            return False
        if turn.others and any(map(reads, printable_keys(turn))):
            return False
    return True


def _verbatim_replies(
    dialect: Dialect, conversation: Conversation, text: str
) -> tuple[list[Span], list[Fragment]] | None:
    """For the usual case that each message is copied, at most trimmed. Otherwise None."""
    turns = conversation.turns
    wanted = [position for position, turn in enumerate(turns) if turn.weight or turn.text.strip()]
    stand_ins = list(turns)
    for position in wanted:
        stand_ins[position] = Turn(turns[position].role, f"{PLACEHOLDER[0]}{position}{PLACEHOLDER[1]}")
    try:
        first, *rest = _NUMBERED_PLACEHOLDER.split(dialect.render(conversation._replace(turns=stand_ins)))
    except DataError:
        return None
    shown = [int(number) for number in rest[::2]]
    if not text.startswith(first) or not set(shown) <= set(wanted):
        return None
    spans = []
    start = len(first)
    for position, gap in zip(shown, rest[1::2], strict=True):
        content = turns[position].text
        copy = next((form for form in (content, content.strip()) if text.startswith(form + gap, start)), None)
        if copy is None:
            return None
        if turns[position].weight:
            end = _through_terminator(dialect, text, start + len(copy))
            spans.append(Span(position, _after_header(dialect, text, start), end))
        start += len(copy) + len(gap)
    if start != len(text) or [span.turn for span in spans] != conversation.replies:
        return None
    missing = sorted(set(wanted) - set(shown))
    return spans, [Fragment(text_omission(turns[position]), position, turns[position].text) for position in missing]


def _after_header(dialect: Dialect, text: str, start: int) -> int:
    """What the template puts between the generation prompt and a reply is the model's to write."""
    header, lead, _, _ = dialect.frame
    if lead and (found := text.rfind(header, max(start - len(header) - len(lead), 0), start)) >= 0:
        return found + len(header)
    return start


def _through_terminator(dialect: Dialect, text: str, end: int) -> int:
    return end + max((len(ending) for ending in dialect.frame.terminators if text.startswith(ending, end)), default=0)


def _marked_reply(dialect: Dialect, marked: MarkedConversation, position: int) -> list[Span]:
    text, places = marked.whole
    own, displaced = _own_marks(marked, position)
    start = _start(dialect, marked, position)
    end = _end(dialect, marked, position, own, has_displaced_text=bool(displaced))
    if start is None or end is None or start > end or (own and not start <= places[own[0]] <= places[own[-1]] <= end):
        raise DataError(
            f"{dialect.template.origin} does not render message {marked.conversation.turns[position].number} in one "
            'place, so that reply cannot be told from the prompt. Give the message "weight": 0, or use another '
            "--chat-template"
        )
    spans = [Span(position, start, end)]
    for mark in displaced:
        if mark.is_end and (opening := places.get(mark._replace(is_end=False))) is not None:
            spans.append(Span(position, opening, _through_terminator(dialect, text, places[mark])))
    return spans


def _own_marks(marked: MarkedConversation, position: int) -> tuple[list[Mark], list[Mark]]:
    """The reply's marks before any other turn's, and after. Gemma 4 prints results between a call and its text."""
    own: list[Mark] = []
    displaced: list[Mark] = []
    is_interrupted = False
    for mark in marked.whole.marks:
        fragment = marked.fragments[mark.fragment]
        if mark.repeat or not fragment.is_spoken:
            continue
        if fragment.turn == position:
            (displaced if is_interrupted else own).append(mark)
        elif own:
            is_interrupted = True
    return own, displaced


def _start(dialect: Dialect, marked: MarkedConversation, position: int) -> int | None:
    turns = marked.conversation.turns
    beginning = [*turns[:position], Turn("assistant", PLACEHOLDER, others=turns[position].others)]
    header, lead, _, _ = dialect.frame
    # Later turns can depend on this one, as a tool's result names the call. Then leave them out.
    for later in (turns[position + 1 :], []):
        other = marked.render(marked.conversation._replace(turns=[*beginning, *later]))
        if other is None or other.text.count(PLACEHOLDER) != 1:
            continue
        start, unmatched = _agreement(marked, other, other.text.index(PLACEHOLDER))
        if unmatched <= len(header) + len(lead) + _TAG_LENGTH:
            return _after_header(dialect, marked.whole.text, start)
    return None


def _end(
    dialect: Dialect, marked: MarkedConversation, position: int, own: list[Mark], *, has_displaced_text: bool
) -> int | None:
    text, places = marked.whole
    turns = marked.conversation.turns
    if own and own[-1].is_end and marked.fragments[own[-1].fragment].omission.kind is Kind.TEXT:
        end = _through_terminator(dialect, text, places[own[-1]])
        if text[places[own[-1]] : end].strip():
            return end
    other: Rendering | None = marked.whole
    if position + 1 < len(turns):
        last = replace(turns[position], text="") if has_displaced_text else turns[position]
        other = marked.render(marked.conversation._replace(turns=[*turns[:position], last]))
    if other is None:
        return None
    end, unmatched = _agreement(marked, other, len(other.text.removesuffix(dialect.trailer)))
    if unmatched > max(map(len, dialect.frame.terminators)) + len(dialect.frame.lead) + _TAG_LENGTH:
        return None
    if not unmatched and any(ending and text.endswith(ending, 0, end) for ending in dialect.frame.terminators):
        return end
    return _through_terminator(dialect, text, end)


def _agreement(marked: MarkedConversation, other: Rendering, stop: int) -> tuple[int, int]:
    """How far the true text goes along with `other` up to `stop`, and how many characters that falls short.

    They are compared from the last mark that both have, since a template may rewrite the turns before it.
    """
    text, places = marked.whole
    ours, theirs = 0, 0
    for mark, place in reversed(other.marks.items()):
        if place <= stop and mark in places and marked.fragments[mark.fragment].is_spoken:
            ours, theirs = places[mark], place
            break
    expected = other.text[theirs:stop]
    length = common_length(expected, text[ours : ours + len(expected)])
    # Two different tags may begin alike.
    if length < len(expected) and (tag := _UNFINISHED_TAG.search(expected, max(length - _TAG_LENGTH, 0), length)):
        length = tag.start()
    return ours + length, len(expected) - length
