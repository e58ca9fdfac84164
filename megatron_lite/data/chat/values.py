"""Undoes what tables do to nested values: JSON inside strings, and Parquet's filled-in nulls."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import date, datetime, time
from typing import Any

from megatron_lite.data.chat.omissions import Kind, Omission
from megatron_lite.data.records import kind_of
from megatron_lite.data.records.record import TOO_DEEP, is_too_deep
from megatron_lite.errors import DataError

# Under these keys the user chooses the shape, and the template prints it as it is.
_FREE_FORM_KEYS = frozenset({"arguments", "parameters", "args", "input", "tools", "functions", "documents"})
_LARGEST_EXACT_FLOAT = 2**53


def is_empty(value: Any) -> bool:
    """Unlike 0 and false, these say nothing."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def decoded(value: Any, name: str) -> Any:
    """The value, or if it is a string, the JSON that it holds. `name` is for messages."""
    if not isinstance(value, str):
        return value
    try:
        result = json.loads(value)
    except (ValueError, RecursionError):
        raise DataError(f"{name} is a string that does not hold JSON. Write it as JSON") from None
    if is_too_deep(result):
        raise DataError(TOO_DEEP)
    return result


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects, from a list, a single object or nothing, with any level written as JSON in a string."""
    if isinstance(value, str) and not value.strip():
        return []
    value = decoded(value, name)
    items = [decoded(item, f"an entry of {name}") for item in (value if isinstance(value, list) else [value])]
    for item in items:
        if not (isinstance(item, dict) or is_empty(item)):
            raise DataError(f"{name} holds {kind_of(item)}. Make it a list of objects")
    return [item for item in items if item]


def restored_row(row: Mapping[str, Any], omissions: set[Omission]) -> dict[str, Any]:
    """A Parquet row as JSON would have held it.

    A column has one type for all rows. So each object has every key that any row has, with null, and
    an integer becomes a float if another row has a fraction there.
    """

    def restored(value: Any, free_form: bool) -> Any:
        if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
            value = dict(value)  # Arrow gives a map as pairs.
        if isinstance(value, list):
            return [restored(item, free_form) for item in value]
        if isinstance(value, dict):
            present = {key: item for key, item in value.items() if item is not None}
            result: Any = {key: restored(item, free_form or key in _FREE_FORM_KEYS) for key, item in present.items()}
            guessed = len(present) < len(value)
        else:
            result = _restored_scalar(value)
            guessed = result is not value
        if guessed and free_form:
            omissions.add(Omission(Kind.PARQUET))
        return result

    return {key: restored(value, key in _FREE_FORM_KEYS) for key, value in row.items()}


def _restored_scalar(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT:
        return int(value)
    # Arrow's JSON reader turns a string that looks like a date into a timestamp.
    if isinstance(value, datetime) and value.time() == time.min and value.tzinfo is None:
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    return value
