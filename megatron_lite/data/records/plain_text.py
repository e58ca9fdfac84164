"""Records from plain text: a file, a paragraph or a line each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TextIO

from megatron_lite.data.records.record import BadRecord, Place, Record, encoding_problem

PIECE_CHARACTERS = 2**16
_CONTEXT_CHARACTERS = 32
# The last place where a word ends before a space, or else before other white space. No usual token spans the first.
_CUTS = (re.compile(r".*\w(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class _Document:
    """Collects lines, and gives them out in pieces of bounded length."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._parts: list[str] = []
        self._size = 0
        self._context = ""

    def add(self, text: str) -> Iterator[Record]:
        self._parts.append(text)
        self._size += len(text)
        while self._size > PIECE_CHARACTERS:
            held = "".join(self._parts)
            matches = (cut.match(held, 0, PIECE_CHARACTERS) for cut in _CUTS)
            end = next((match.end() for match in matches if match), PIECE_CHARACTERS)
            yield Record(self._place, {"text": held[:end]}, continued=True, context=self._context)
            self._context = (held[:end][-_CONTEXT_CHARACTERS:].split() or [" "])[-1]
            self._place = self._place._replace(number=self._place.number + held.count("\n", 0, end))
            self._parts = [held[end:]]
            self._size = len(held) - end

    def finish(self, ending: str) -> Record:
        return Record(self._place, {"text": "".join(self._parts).rstrip("\n") + ending}, context=self._context)


def read_text(path: str, stream: TextIO, unit: str) -> Iterator[Record | BadRecord]:
    """Blank lines around a document are not part of it. A whole file ends with exactly one newline."""
    ending = "\n" if unit == "file" else ""
    document: _Document | None = None
    blank_lines: list[str] = []
    number = 0
    whole = True
    while line := stream.readline(PIECE_CHARACTERS):
        starts_line, whole = whole, line.endswith("\n")
        number += starts_line
        problem = "it has a NUL byte, so it is not text. Leave the file out" if "\0" in line else encoding_problem(line)
        if problem:
            yield BadRecord(Place(path, number), problem)
            while not whole and (line := stream.readline(PIECE_CHARACTERS)):
                whole = line.endswith("\n")
            continue
        is_blank = starts_line and len(line) < PIECE_CHARACTERS and line.isspace()
        if document and starts_line and (unit == "line" or (unit == "paragraph" and is_blank)):
            yield document.finish(ending)
            document = None
        if is_blank and not document:
            continue
        if is_blank and len(blank_lines) < PIECE_CHARACTERS:
            blank_lines.append(line)
            continue
        document = document or _Document(Place(path, number))
        yield from document.add("".join([*blank_lines, line]))
        blank_lines.clear()
    if document:
        yield document.finish(ending)
