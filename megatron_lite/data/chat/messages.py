"""Gives one turn of a record one spelling: its role, text, reasoning, tool calls and weight."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.data.chat.calls import Call, parse_calls
from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.chat.values import is_empty
from megatron_lite.data.records import describe_keys, kind_of
from megatron_lite.errors import DataError

MIN_WEIGHT = 1e-6
MAX_WEIGHT = 1e6

# The text of a turn with one of these roles is the call, as JSON.
_CALL_ROLES = ("function_call", "tool_call", "tool_calls")
_RESULT_ROLES = ("tool", "function", "ipython", "observation", "observations", "tool_response", "function_response")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys((*_RESULT_ROLES, "tool_result", "tool_results"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@dataclass
class Turn:
    """One message, whatever its record called things.

    Attributes:
        number: Its place in the record, from 1.
        weight: What each of its tokens counts in the loss. It is 0 for all but replies.
        call_id: For a tool's result, the `id` of its call.
        is_call_only: Its role said that it is a call, so it may belong to the reply before it.
        others: Keys that only a template can give a meaning.
    """

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    number: int = 0
    weight: float = 0.0
    call_id: Any = None
    is_call_only: bool = False
    others: Mapping[str, Any] = field(default_factory=dict)


def split_reasoning(text: str) -> tuple[str, str, str]:
    """A text as three parts that add up to it: what opens a leading <think> block, its inside, and the rest."""
    head, closing, answer = text.partition("</think>")
    if not closing:
        return "", "", text
    before, opening, inside = head.partition("<think>")
    if not opening:  # The generation prompt may have opened it.
        return "", head, closing + answer
    if before.strip():
        return "", "", text
    return before + opening, inside, closing + answer


def with_reasoning_apart(text: str) -> tuple[str, str]:
    """The inside of a leading <think> block, and the answer after it."""
    opening, inside, rest = split_reasoning(text)
    if not (opening or inside):
        return "", text
    return inside.strip(), rest.removeprefix("</think>").lstrip()


def parse_turn(given: Any, number: int, omissions: set[Omission]) -> list[Turn]:
    """Usually one turn. Tools' results that are parts of a user's message become turns of their own."""
    where = f"message {number}"
    if not isinstance(given, dict):
        raise DataError(f"{where} is {kind_of(given)}. Write it as an object with 'role' and 'content'")
    fields = {key: value for key, value in given.items() if not is_empty(value)}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    if speaker is None:
        raise DataError(f"{where} has no 'role'; {describe_keys(given)}. Give it one")
    spelling = str(speaker).strip().lower().replace("-", "_")
    if spelling not in _ROLES:
        raise DataError(f"{where} has the role {str(speaker)[:40]!r}. Use system, user, assistant or tool")
    turn = Turn(_ROLES[spelling], number=number, is_call_only=spelling in _CALL_ROLES)
    content = fields.pop("content" if "content" in fields else "value", None)
    results: list[Turn] = []
    if isinstance(content, str) and not turn.is_call_only:
        turn.text = content
    elif content is not None:
        results = _read_content(turn, content, omissions)

    if turn.role == "assistant":
        turn.weight = 1.0
    if fields:
        _read_other_keys(turn, fields, omissions)

    has_content = given.get("content") is not None or given.get("value") is not None
    may_be_null = turn.role in ("system", "tool") and not fields.keys() - {"name"}
    if not (has_content or may_be_null or turn.text or turn.calls or turn.reasoning):
        raise DataError(f"{where} has no 'content', or a null one; {describe_keys(given)}. Give it its text")
    if results and not turn.text:
        omissions.update(Omission(Kind.MESSAGE_KEY, key) for key in fields)
        return results
    return [*results, turn]


def _read_other_keys(turn: Turn, fields: dict[str, Any], omissions: set[Omission]) -> None:
    """Takes out of `fields` what has a meaning here. The rest is for the template."""
    weight = _weight(fields, f"message {turn.number}")
    if turn.role == "assistant":
        if weight is not None:
            turn.weight = weight
        _read_reply_keys(turn, fields, omissions)
    elif weight:
        omissions.add(Omission(Kind.WEIGHT, turn.role))
    if turn.role == "tool":
        turn.call_id = fields.pop("tool_call_id", None)
    turn.others = fields


def _read_reply_keys(turn: Turn, fields: dict[str, Any], omissions: set[Omission]) -> None:
    for key in ("tool_calls", "function_call"):
        if key in fields:
            calls = parse_calls(fields.pop(key), f"{key!r} of message {turn.number}", omissions)
            # Some logs give a call under both keys.
            known = [(call.name, call.arguments) for call in turn.calls]
            turn.calls += [call for call in calls if (call.name, call.arguments) not in known]
    for key in REASONING_KEYS:
        if isinstance(fields.get(key), str):
            reasoning = fields.pop(key)
            if not turn.reasoning.strip():
                turn.reasoning = reasoning
            elif reasoning != turn.reasoning:
                omissions.add(Omission(Kind.MESSAGE_KEY, key))
    if not turn.reasoning.strip():
        turn.reasoning = ""
    if not turn.text and isinstance(fields.get("refusal"), str):
        turn.text = fields.pop("refusal")


def _weight(fields: dict[str, Any], where: str) -> float | None:
    """The product of the weights and switches, which are taken out of `fields`. None if there are none."""
    factors = [_factor(fields.pop(key), key, where) for key in _WEIGHT_KEYS if key in fields]
    if "masked" in fields:
        factors.append(0.0 if _factor(fields.pop("masked"), "masked", where) else 1.0)
    return math.prod(factors) if factors else None


def _factor(value: Any, key: str, where: str) -> float:
    number = value
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            number = json.loads(value.lower())
    if not isinstance(number, int | float) or not (number == 0 or MIN_WEIGHT <= number <= MAX_WEIGHT):
        raise DataError(
            f"{key!r} of {where} is {repr(value)[:40]}. Make it true, false, 0, or a number from {MIN_WEIGHT:g} to "
            f"{MAX_WEIGHT:g}"
        )
    return float(number)


def _read_content(turn: Turn, content: Any, omissions: set[Omission]) -> list[Turn]:
    """Fills in `turn` from content that is more than its text. Returns the tools' results among its parts."""
    if turn.is_call_only:
        _read_written_calls(turn, content, omissions)
        return []
    parts = content if isinstance(content, list) else [content]
    if turn.role == "tool" and not all(map(_is_part, parts)):
        turn.text = json.dumps(content, ensure_ascii=False, default=str)
        return []
    results = [_read_part(turn, part, omissions) for part in parts]
    return [result for result in results if result]


def _is_part(value: Any) -> bool:
    """Tells a part of a message from the data that a tool returned."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video", "file")
    return isinstance(value, str) or (isinstance(value, dict) and value.get("type") in kinds)


def _read_part(turn: Turn, part: Any, omissions: set[Omission]) -> Turn | None:
    """Text parts are joined, because a text model's template would print the list as Python does."""
    if isinstance(part, str):
        turn.text += part
        return None
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise DataError(f"the content of message {turn.number} is {kind_of(part)}. Make it a string")
    kind = part["type"]
    key = next((key for key in ("text", kind, "value", "content") if isinstance(part.get(key), str)), None)
    used = {"type", key}
    result = None
    if key and kind in (*_TEXT_PARTS, "refusal"):
        turn.text += part[key]
    elif key and kind in ("thinking", "reasoning") and turn.role == "assistant":
        turn.reasoning += part[key]
    elif kind == "tool_use" and turn.role == "assistant":
        turn.calls += parse_calls(part, f"message {turn.number}", omissions)
        used = set(part)
    elif kind == "tool_result" and turn.role == "user":
        message = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
        [result] = parse_turn(message, turn.number, omissions)
        used = {"type", "content", "tool_use_id"}
    else:
        raise DataError(f"message {turn.number} has a part of type {kind[:40]!r} without text. Keep only text")
    unused = (name for name, value in part.items() if name not in used and not is_empty(value))
    omissions.update(Omission(Kind.MESSAGE_KEY, f"content.{name}") for name in unused)
    return result


def _read_written_calls(turn: Turn, content: Any, omissions: set[Omission]) -> None:
    """LLaMA-Factory lets a <think> block come before the JSON, and <tool_call> tags around it."""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        turn.reasoning, content = with_reasoning_apart(content)
        if tagged := _TAGGED_CALL.findall(content):
            turn.text = _TAGGED_CALL.sub("", content).strip()
            content = tagged
    turn.calls = parse_calls(content, f"message {turn.number}", omissions)
