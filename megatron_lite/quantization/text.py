"""Cuts text into the windows that calibration and the report's perplexity use."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.errors import DataError

LEAST_TOKENS = 512
# Of a short calibration text, at most one window in this many is held out.
_HELD_OUT = 5


def cut_windows(
    tokens: Sequence[int],
    evaluation: Sequence[int] | None,
    length: int,
    calibration_tokens: int,
    evaluation_tokens: int,
) -> tuple[Tensor, Tensor]:
    """Windows of `length + 1` tokens: for calibration, spread over the whole text; and others to score."""
    fewest = -(-LEAST_TOKENS // length)
    least = length * (fewest + (evaluation is None)) + 1
    if len(tokens) < least:
        raise DataError(
            f"The calibration text has {len(tokens):,} token(s), too few to show a model's ranges. Give "
            f"--calibration-text at least {least:,}; {calibration_tokens:,} is better."
        )
    windows = _windows(tokens, length)
    wanted = max(evaluation_tokens // length, 1)
    if evaluation is None:
        count = min(wanted, max(len(windows) // _HELD_OUT, 1), len(windows) - fewest)
        windows, scored = windows[:-count], windows[-count:]
    elif len(evaluation) > length:
        scored = _windows(evaluation, length)[:wanted]
    else:
        raise DataError(
            f"--eval-text has {len(evaluation):,} token(s), but one window takes {length + 1:,}. Give more."
        )
    count = min(max(calibration_tokens // length, fewest), len(windows))
    return windows[torch.arange(count) * len(windows) // count], scored


def _windows(tokens: Sequence[int], length: int) -> Tensor:
    return torch.tensor(tokens).unfold(0, length + 1, length)
