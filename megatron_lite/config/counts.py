"""Parsers of counts such as 250B, and of Megatron-LM's `--step-batch-size-schedule`."""

from __future__ import annotations

import re
from decimal import Decimal
from functools import lru_cache

_COUNT = re.compile(r"((?:\d[\d_]{0,30}\.?|\.\d)\d{0,30}(?:e[+-]?\d{1,2})?)([kmbt]?)", re.IGNORECASE | re.ASCII)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_count(text: str) -> int:
    """Read "4096", "1e9" or "1.5T". Raises a ValueError that says what was expected."""
    found = _COUNT.fullmatch(text.strip())
    count = Decimal(found[1].replace("_", "")) * _SCALES[found[2].lower()] if found else None
    if count is None or count != int(count) or count >= 2**62:
        raise ValueError(f"{text[:50]!r} is not a whole number such as 4096, 500M, 250B or 1.5T")
    return int(count)


@lru_cache(maxsize=8)
def parse_batch_steps(text: str) -> tuple[tuple[int, int], ...]:
    """Read "0:768 250B:1536" as (tokens, batch size) pairs, in the order of their tokens."""
    steps = []
    for word in text.replace(",", " ").split():
        tokens, colon, size = word.partition(":")
        if not colon:
            raise ValueError('expected TOKENS:BATCH pairs, such as "0:768 250B:1536"')
        steps.append((parse_count(tokens), parse_count(size)))
    steps.sort()
    if not steps or steps[0][0] != 0:
        raise ValueError("it must give the first batch, as 0:BATCH")
    if len(dict(steps)) < len(steps):
        raise ValueError("two of its batches start at the same token")
    if not all(size for _, size in steps):
        raise ValueError("a batch has at least one sample")
    return tuple(steps)


def checked_batch_steps(text: str) -> str:
    """The flag's value stays text, so that a checkpoint and a notice show it as it was written."""
    parse_batch_steps(text)
    return " ".join(text.replace(",", " ").split())
