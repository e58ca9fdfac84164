"""Paths that users give for output."""

import os
import re
from pathlib import Path

from megatron_lite.errors import ConfigError

# One slash is enough: pathlib has already turned gs://bucket into gs:/bucket if the caller used it.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """Refuse a URL, which would otherwise become a local folder named after its scheme. `what` names the setting."""
    if is_url(path):
        raise ConfigError(
            f"{what} is {os.fspath(path)}, which is a URL, but must be on a file system. Give a local or mounted path."
        )
    return Path(path)
