"""The wording that the validator and the kinds of layer share."""

from __future__ import annotations

import math

from megatron_lite.errors import ConfigError

TP_FLAG = "--tensor-model-parallel-size"


def require(holds: object, message: str) -> None:
    if not holds:
        raise ConfigError(message)


def require_divides(size_flag: str, size: int, flag: str, value: int) -> None:
    if value % size:
        raise ConfigError(
            f"{flag} {value} is not divisible by {size_flag} {size}. Set {size_flag} to one of "
            f"{_divisors(value)}, or make {flag} a multiple of {size}."
        )


def _divisors(number: int) -> str:
    small = [n for n in range(1, min(math.isqrt(number), 10_000) + 1) if number % n == 0]
    found = sorted({*small, *(number // n for n in small)})
    shown = ", ".join(map(str, found[:10]))
    return f"{shown}, ..." if len(found) > 10 else shown
