"""Sizes, tables and text, as people read them."""

import re
import sys
from collections.abc import Sequence

# A terminal would obey these, and not show them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text`, with escapes for what standard output cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size / 2**10:.1f} KiB"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
