"""Turns a record of any known layout into a conversation, and notes every key that it does not use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_lite.data.chat.calls import parse_tools
from megatron_lite.data.chat.messages import Turn, parse_turn
from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.chat.template import Message as Message  # Released here.
from megatron_lite.data.chat.values import decoded, is_empty
from megatron_lite.data.records import describe_keys, kind_of
from megatron_lite.errors import DataError

MAX_MESSAGES = 2**11

# False and 0 also say that a record has none of these.
_OPTIONAL_KEYS = ("system", "history", "tools", "documents")
_RESERVED_SETTINGS = ("messages", "add_generation_prompt")


class Conversation(NamedTuple):
    """`settings` are the record's `chat_template_kwargs`."""

    turns: list[Turn]
    tools: list[dict[str, Any]]
    documents: list[Any]
    settings: dict[str, Any]

    @property
    def replies(self) -> list[int]:
        """The positions of the turns that take a loss."""
        return [position for position, turn in enumerate(self.turns) if turn.weight]


def parse_conversation(record: Mapping[str, Any], omissions: set[Omission]) -> Conversation:
    # Tables give every row every column, with null where it has no value. Each key is taken out as it is read.
    fields = {key: value for key, value in record.items() if value is not None}
    messages, context = _messages(fields, record)
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"the conversation has more than {MAX_MESSAGES:,} messages, the limit. Cut it into several")
    turns = []
    for position, message in enumerate(messages):
        for turn in parse_turn(message, position + 1, omissions):
            if position in context:
                turn.weight = 0.0
            turns.append(turn)

    fields = {key: value for key, value in fields.items() if (value if key in _OPTIONAL_KEYS else not is_empty(value))}
    if key := _first(fields, "system", "system_prompt"):
        system = _string(fields, key)
        if not any(turn.role == "system" for turn in turns):
            turns.insert(0, Turn("system", system))
        elif not any(turn.role == "system" and turn.text == system for turn in turns):
            omissions.add(Omission(Kind.SECOND_SYSTEM))
    settings = _settings(fields)
    tools = []
    if key := _first(fields, "tools", "functions"):
        tools = parse_tools(fields.pop(key), repr(key))
    documents = _list(fields, "documents") if "documents" in fields else []
    omissions.update(Omission(Kind.RECORD_KEY, key) for key in fields)
    return Conversation(turns, tools, documents, settings)


def _messages(fields: dict[str, Any], record: Mapping[str, Any]) -> tuple[list[Any], range]:
    """The record's messages, and the positions of those that are only context."""
    if key := _first(fields, "messages", "conversations", "conversation"):
        return [message for entry in _list(fields, key) for message in _unpaired(entry)], range(0)
    answer = _first(fields, "completion", "output", "response")
    if answer and "instruction" in fields:
        parts = [_string(fields, key) for key in ("instruction", "input", "context") if key in fields]
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part)}
        return [*_history(fields), question, *_side(fields, answer, "assistant")], range(0)
    if answer and (key := _first(fields, "prompt", "query")):
        history = _history(fields)
        prompt = _side(fields, key, "user")
        context = range(len(history), len(history) + len(prompt))
        return [*history, *prompt, *_side(fields, answer, "assistant")], context
    nulls = [repr(key) for key in record if key not in fields]
    raise DataError(
        f"the record is not a conversation; {describe_keys(record)}{f' ({nulls[0]} is null)' if nulls else ''}. Give "
        "it 'messages', or 'conversations', or 'prompt' and 'completion', or 'instruction' and 'output'"
    )


def _unpaired(entry: Any) -> list[Any]:
    """ms-swift's form of ShareGPT has a question and its reply in one object."""
    match entry:
        case {"human": question, "assistant": reply, **others} if question is not None and "role" not in others:
            return [{"role": "user", "content": question}, {**others, "role": "assistant", "content": reply}]
    return [entry]


def _side(fields: dict[str, Any], key: str, role: str) -> list[Any]:
    if isinstance(fields[key], list):
        return _list(fields, key)
    return [{"role": role, "content": _string(fields, key)}]


def _history(fields: dict[str, Any]) -> list[Any]:
    pairs = _list(fields, "history") if fields.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("'history' is not a list of [question, reply] pairs. Correct it")
    return [{"role": ("user", "assistant")[side], "content": pair[side]} for pair in pairs for side in (0, 1)]


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """`chat_template_kwargs`. Tools and documents among them move to `fields`, to be read as the record's."""
    given = decoded(fields.pop("chat_template_kwargs", None), "'chat_template_kwargs'")
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise DataError(f"'chat_template_kwargs' is {kind_of(given)}. Make it an object")
    settings = {key: value for key, value in given.items() if value is not None}
    if key := _first(settings, *_RESERVED_SETTINGS):
        raise DataError(f"'chat_template_kwargs' sets {key!r}, which training sets itself. Remove it")
    for key in ("tools", "documents"):
        value = settings.pop(key, None)
        if not is_empty(value) and fields.setdefault(key, value) != value:
            raise DataError(f"the record and its 'chat_template_kwargs' have different {key!r}. Keep one of the two")
    return settings


def _first(fields: Mapping[str, Any], *keys: str) -> str | None:
    return next((key for key in keys if key in fields), None)


def _string(fields: dict[str, Any], key: str) -> str:
    value = fields.pop(key)
    if not isinstance(value, str):
        raise DataError(f"{key!r} is {kind_of(value)}. Make it a string")
    return value


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    value = decoded(fields.pop(key), repr(key))
    if not isinstance(value, list):
        raise DataError(f"{key!r} is {kind_of(value)}. Make it a list")
    return value
