"""Turns a record into a prompt and two replies, all strings or all messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_lite.data.chat.messages import Turn, parse_turn
from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.chat.template import common_length
from megatron_lite.data.chat.values import is_empty
from megatron_lite.data.records import describe_keys, kind_of
from megatron_lite.errors import DataError

SIDES = ("chosen", "rejected")


class TextPair(NamedTuple):
    """Plain text, which no chat template touches."""

    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    """Each side is a record of `prompt` and `completion`, with the pair's other keys, for the reader of chats."""

    chosen: dict[str, Any]
    rejected: dict[str, Any]


def parse_pair(record: Mapping[str, Any], omissions: set[Omission]) -> TextPair | ChatPair:
    """A record with no prompt has it at the start of both replies. A bad record is a `DataError`."""
    fields = {key: value for key, value in record.items() if value is not None}
    for side in SIDES:
        # To stop at once is a reply that one may reject.
        if side not in fields or (is_empty(fields[side]) and (side, fields[side]) != ("rejected", "")):
            found = f"its {side!r} is empty" if side in record else describe_keys(record)
            raise DataError(f"the pair has no {side} reply; {found}. Give it 'prompt', 'chosen' and 'rejected'")
    prompt_key = "conversations" if "conversations" in fields and "prompt" not in fields else "prompt"
    parts = {key: fields.pop(key, "") for key in (prompt_key, *SIDES)}
    for key, value in parts.items():
        if not isinstance(value, str | list | dict):
            raise DataError(f"{key!r} is {kind_of(value)}. Make it a string, or a list of messages")
    prompt, chosen, rejected = parts.values()
    if all(isinstance(value, str) for value in parts.values()):
        omissions.update(Omission(Kind.RECORD_KEY, key) for key, value in fields.items() if not is_empty(value))
        return TextPair(prompt, chosen, rejected) if prompt else _split_texts(chosen, rejected)

    # Published sets keep a copy of the chosen side under such keys, which the reader of chats would prefer.
    for key in ("messages", "conversations", "conversation", "instruction", "completion"):
        if not is_empty(fields.pop(key, None)):
            omissions.add(Omission(Kind.RECORD_KEY, key))
    context, *replies = _split_messages(
        prompt, _as_messages(chosen, "assistant"), _as_messages(rejected, "assistant"), omissions
    )
    if not any(turn.weight and (turn.text or turn.calls or turn.reasoning) for turn in _turns(replies[0])):
        raise DataError("the pair has no chosen reply. Give 'chosen' a message of the role 'assistant', with text")
    if not any(turn.weight for turn in _turns(replies[1])):
        raise DataError("the pair has no rejected reply. Give 'rejected' a message of the role 'assistant'")
    if [turn.role for turn in _turns(context)[-1:]] == ["user"]:
        for side, reply in zip(SIDES, replies, strict=True):
            if (role := _turns(reply)[0].role) in ("user", "system"):
                raise DataError(
                    f"after the prompt, {side!r} goes on with a message of the role {role!r}, so the two replies "
                    "answer different prompts. Repeat the prompt exactly on both sides, or on neither"
                )
    return ChatPair(*(fields | {"prompt": context, "completion": reply} for reply in replies))


def _split_texts(chosen: str, rejected: str) -> TextPair:
    """As in TRL: each reply keeps at least a character, and the space before its first word."""
    shared = common_length(chosen, rejected)
    if shared == min(len(chosen), len(rejected)):
        shared = max(shared - 1, 0)
    elif chosen[:shared].endswith(" "):
        shared -= 1
    return TextPair(chosen[:shared], chosen[shared:], rejected[shared:])


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return value if isinstance(value, list) else [value]


def _turns(messages: list[Any]) -> list[Turn]:
    return [turn for number, message in enumerate(messages, 1) for turn in parse_turn(message, number, set())]


def _split_messages(
    prompt: Any, chosen: list[Any], rejected: list[Any], omissions: set[Omission]
) -> tuple[list[Any], list[Any], list[Any]]:
    """The prompt and the two replies. Many published sets give the prompt, and repeat it in both replies."""
    shared = chosen[: min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)]
    given = _as_messages(prompt, "user") if prompt else []
    turns = _turns(shared)
    if isinstance(prompt, str) and any(turn.role == "user" for turn in turns):
        if prompt and not any(turn.text.strip() == prompt.strip() for turn in turns):
            omissions.add(Omission(Kind.RECORD_KEY, "prompt"))
    elif shared[: len(given)] != given:
        return given, chosen, rejected
    if not shared:
        raise DataError("the pair has no 'prompt', and its replies begin differently. Give both the same prompt")
    return shared, chosen[len(shared) :], rejected[len(shared) :]
