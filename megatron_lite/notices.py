"""What the user should know but need not act on at once. It goes to standard error, through `logging`.

To send it elsewhere, replace the handlers of the logger `megatron_lite.notices`.
"""

from __future__ import annotations

import logging
import sys
from contextlib import suppress


class _StandardError(logging.Handler):
    """Unlike a `StreamHandler`, this follows a program that replaces `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The console may be a file on a full disk, and then there is nowhere to say so.
            print(self.format(record), file=sys.stderr, flush=True)


_logger = logging.getLogger(__name__)
_logger.setLevel(logging.INFO)
_logger.addHandler(_StandardError())
_logger.propagate = False  # A script that has called `logging.basicConfig` would see each notice twice.


def notify(*notices: str) -> None:
    """Give each notice from this process. The caller chooses the rank that speaks."""
    for notice in notices:
        _logger.info(notice)
