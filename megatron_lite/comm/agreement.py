"""A step that every rank takes by itself, after which all go on or all raise the same error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron_lite.comm.group import Group
from megatron_lite.errors import UserError

# Every rank receives every report, padded to the longest.
_REPORT_LENGTH = 2000


def together(group: Group, step: Callable[[], Any], what: str, kind: type[UserError]) -> list[Any]:
    """Run `step`, which must not communicate. Returns its small JSON results by rank, unless it failed on any.

    Then every rank raises `kind`, marked as `agreed`, with the first failed rank's message.
    """
    cause = None
    result = None
    message = None
    try:
        result = step()
    except Exception as error:
        cause = error
        message = (str(error) if isinstance(error, UserError) else repr(error))[:_REPORT_LENGTH]
    results, messages = zip(*group.all_gather_json([result, message]), strict=True)
    if failed := [rank for rank, report in enumerate(messages) if report is not None]:
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        heading = f"{what} failed on rank {failed[0]}{others}. " if what else ""
        raise kind(heading + messages[failed[0]]).on_all_ranks() from cause
    return list(results)
