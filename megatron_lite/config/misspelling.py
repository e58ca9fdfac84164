"""Tells a misspelled flag from another flag that only looks like one of ours."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


def likely_meant(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` misspells: by its dashes and capitals, or within one of its words.

    A name with a word more or less is another flag, as --q-lora-rank is to --lora-rank. So is one with other digits.
    """
    words = _words(name[:100])
    found = []
    for candidate in known:
        theirs = _words(candidate)
        # Other frameworks say --tensor-parallel-size.
        if "".join(words) in ("".join(theirs), "".join(theirs).replace("modelparallel", "parallel")):
            return candidate
        if len(theirs) == len(words):
            differing = [pair for pair in zip(words, theirs, strict=True) if pair[0] != pair[1]]
            if len(differing) == 1 and _is_slip(*differing[0]):
                found.append(candidate)
    return next(iter(difflib.get_close_matches("-".join(words), found, n=1, cutoff=0)), None)


def _words(name: str) -> list[str]:
    return re.split("[-_]+", name.lower().strip("-"))


def _is_slip(written: str, right: str) -> bool:
    if re.findall(r"\d", written) != re.findall(r"\d", right):
        return False
    is_shortened = len(written) >= 3 and right.startswith(written)
    return is_shortened or difflib.SequenceMatcher(None, written, right).ratio() >= 0.75
