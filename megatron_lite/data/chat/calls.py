"""Gives tool calls and the definitions of tools one spelling, that of OpenAI's chat API."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.chat.values import decoded, is_empty, objects
from megatron_lite.data.records import describe_keys
from megatron_lite.errors import DataError

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("id", "call_id", "tool_call_id")


class Call(NamedTuple):
    """One tool call.

    Attributes:
        arguments: Decoded. A string only if the record's is not JSON.
        written: The arguments as the record wrote them, if that was as a string.
        others: Keys of the call that only a template can give a meaning.
    """

    name: str
    arguments: Any
    written: str | None = None
    id: Any = None
    others: Mapping[str, Any] = {}


def parse_calls(value: Any, where: str, omissions: set[Omission]) -> list[Call]:
    return [_call(entry, where, omissions) for entry in objects(value, where) if not _is_blank(entry)]


def _is_blank(entry: dict[str, Any]) -> bool:
    """A table that is written out as JSON gives a message without a call one whose fields are all empty."""
    return all(_is_blank(value) if isinstance(value, dict) else is_empty(value) for value in entry.values())


def _call(entry: dict[str, Any], where: str, omissions: set[Omission]) -> Call:
    outer = {key: value for key, value in entry.items() if not is_empty(value)}
    inner = outer
    if functions := objects(outer.pop("function", None), where):
        inner = {key: value for key, value in functions[0].items() if not is_empty(value)}
    name = inner.pop("name", None)
    if not isinstance(name, str):
        raise DataError(f"{where} has a call without a 'name'; {describe_keys(entry)}. Give it the tool's name")
    given = next((inner.pop(key) for key in _ARGUMENT_KEYS if key in inner), None)
    identity = next((outer.pop(key) for key in _ID_KEYS if key in outer), None)
    if inner is not outer:
        omissions.update(Omission(Kind.MESSAGE_KEY, f"function.{key}") for key in inner)
    # A streamed call has its position in the list as `index`.
    others = {key: value for key, value in outer.items() if key not in ("type", "index")}
    return Call(name, *_arguments(given), identity, others)


def _arguments(given: Any) -> tuple[Any, str | None]:
    """The arguments' value, and their text if it can be trained on as it is."""
    if not isinstance(given, str):
        return ({} if given is None else given), None
    try:
        value = decoded(given.strip() or "null", "'arguments'")
    except DataError:
        return given, given
    if is_empty(value):
        return {}, None
    if isinstance(value, str):  # Encoded twice, by a script that took it for an object.
        with suppress(DataError):
            value = decoded(value, "'arguments'")
        return value, None
    # A model should write "é", and not the escape that `json.dumps` makes of it by default.
    return value, None if "\\u" in given else given


def parse_tools(value: Any, name: str) -> list[dict[str, Any]]:
    return [_tool(entry, name) for entry in objects(value, name)]


def _tool(entry: dict[str, Any], name: str) -> dict[str, Any]:
    if functions := objects(entry.get("function"), name):
        outer = entry
        function = functions[0]
    elif "name" in entry and entry.get("type") in (None, "function"):
        outer = {}
        function = {key: value for key, value in entry.items() if key != "type"}
    else:
        return entry  # A tool that is built into the model, such as {"type": "code_interpreter"}.
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = decoded(function["parameters"] or "{}", f"'parameters' in {name}")
    if "type" not in outer:
        outer = {"type": "function", **outer}
    return {**outer, "function": function}
