"""Records from JSON: one object a line, or objects over many lines, inside an array or not."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from megatron_lite.data.records.record import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LONG,
    BadRecord,
    Place,
    Record,
    encoding_problem,
    is_too_deep,
    kind_of,
)
from megatron_lite.errors import DataError

# Not strict, so that a tab typed into a string is a tab.
_DECODER = json.JSONDecoder(strict=False)
# Joining files leaves byte-order marks between records, and Windows' `copy` adds a Ctrl-Z.
_FILLER = re.compile(r"[\s\ufeff\x1a]*")
_BLOCK = 2**16
# A literal or an escape that the end of the buffer cuts is reported at most this far before that end.
_MARGIN = 32


def starts_with_object(head: str) -> bool:
    """Whether this start of a file is JSON records, as opposed to prose that opens with a bracket."""
    return re.match(r'\s*(\[\s*)?\{\s*"(\\.|[^"\\\n])*"\s*:', head) is not None


def read_json(path: str, head: str, stream: TextIO) -> Iterator[Record | BadRecord]:
    head = head.lstrip()
    if head.startswith("[") or _spans_lines(head):
        return _Scanner(path, stream).records()
    return _read_lines(path, stream)


def _spans_lines(head: str) -> bool:
    if re.match(r"\{[ \t]*\n(?!\{)", head):
        return True
    try:
        return "\n" in head[: json.JSONDecoder().raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return False


def _read_lines(path: str, stream: TextIO) -> Iterator[Record | BadRecord]:
    number = 0
    while line := stream.readline(MAX_CHARACTERS + 1):
        number += 1
        place = Place(path, number)
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            yield BadRecord(place, TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
        else:
            yield from _parse_line(place, line)


def _parse_line(place: Place, line: str) -> list[Record | BadRecord]:
    """Usually one record. Joining a file that lacks its final newline puts two on a line."""
    records = []
    position = _skip(line, 0)
    while position < len(line):
        try:
            value, end = _DECODER.raw_decode(line, position)
        except (ValueError, RecursionError) as error:
            column = min(getattr(error, "pos", 0) + 1, len(line.rstrip("\n")) + 1)
            return [BadRecord(place, _explain(error, column, "Each line must be one whole JSON object"))]
        record = _record(place, value, line[position:end])
        if isinstance(record, BadRecord):
            return [record]
        records.append(record)
        position = _skip(line, end + line.startswith(",", end))
    return list(records)


def _skip(text: str, position: int) -> int:
    match = _FILLER.match(text, position)
    return match.end() if match else position


def _explain(error: Exception, column: int | None, advice: str) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits to read. Put it in quotes"
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    where = f" at column {column}" if column else ""
    return f"this is not valid JSON ({cause[0].lower()}{cause[1:]}{where}). {advice}"


def _record(place: Place, value: Any, source: str) -> Record | BadRecord:
    if not isinstance(value, dict):
        return BadRecord(place, f'the record is {kind_of(value)}. Write it as an object, such as {{"text": "..."}}')
    if len(source) > MAX_CHARACTERS:
        return BadRecord(place, TOO_LONG)
    if source.count("{") + source.count("[") > MAX_DEPTH and is_too_deep(value):
        return BadRecord(place, TOO_DEEP)
    problem = encoding_problem(source)
    return BadRecord(place, problem) if problem else Record(place, value)


class _Scanner:
    """Holds one value at a time. A syntax error is final, since nothing marks where the next record starts."""

    def __init__(self, path: str, stream: TextIO) -> None:
        self._path = path
        self._stream = stream
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._exhausted = False

    def records(self) -> Iterator[Record | BadRecord]:
        while character := self._next_character():
            if character == "[":
                yield from self._array()
            else:
                yield self._value()
            if self._next_character() == ",":
                self._advance(self._position + 1)

    def _array(self) -> Iterator[Record | BadRecord]:
        self._advance(self._position + 1)
        while (character := self._next_character()) != "]":
            if not character:
                raise self._fault("the file ends before its array is closed. Copy or write it again")
            yield self._value()
            character = self._next_character()
            if character == ",":
                self._advance(self._position + 1)
            elif character not in ("]", ""):
                raise self._fault(f"a comma or ']' must follow a record, not {character!r}. Correct it")
        self._advance(self._position + 1)

    def _value(self) -> Record | BadRecord:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                if self._exhausted or end + _MARGIN <= len(self._buffer):
                    record = _record(Place(self._path, self._line), value, self._buffer[self._position : end])
                    self._advance(end)
                    return record
            except json.JSONDecodeError as error:
                may_be_cut = error.pos + _MARGIN > len(self._buffer) or error.msg.startswith("Unterminated")
                if self._exhausted or not may_be_cut:
                    near = self._buffer[max(error.pos - 20, self._position) : error.pos + 20]
                    self._advance(error.pos)
                    raise self._fault(_explain(error, None, f"Correct it near {near!r}")) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(_explain(error, None, "")) from None
            if len(self._buffer) - self._position > MAX_CHARACTERS + _MARGIN:
                raise self._fault(TOO_LONG)
            self._refill()

    def _next_character(self) -> str:
        while True:
            self._advance(_skip(self._buffer, self._position))
            if self._position < len(self._buffer) or self._exhausted:
                return self._buffer[self._position : self._position + 1]
            self._refill()

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _refill(self) -> None:
        # Doubling keeps the repeated attempts at a long record linear in its length.
        rest = self._buffer[self._position :]
        block = self._stream.read(max(_BLOCK, min(len(rest), MAX_CHARACTERS - len(rest))))
        self._buffer = rest + block
        self._position = 0
        self._exhausted = not block

    def _fault(self, problem: str) -> DataError:
        return DataError(str(BadRecord(Place(self._path, self._line), problem)))
