"""Tells a URL from a local path."""

import os
import re
from pathlib import Path

from megatron_lite.errors import ConfigError

# One slash is enough: pathlib has already turned gs://bucket into gs:/bucket if the caller used it.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
# user:password@host, or a signed address.
_CREDENTIALS = re.compile(r"^[^:]+:/+[^/]*:.*@|\?[^/]*=")


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def refuse_credentials(text: str) -> None:
    """A URL is printed, and stored among a checkpoint's settings. So this message does not repeat it."""
    if is_url(text) and _CREDENTIALS.search(text):
        raise ConfigError(
            f"A {text.partition(':')[0]}:// URL has a password or a query in it, which would reach logs and "
            "checkpoints. Give the bucket and the name alone, and the credentials in the environment."
        )


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """Refuse a URL, which would otherwise become a local folder named after its scheme. `what` names the setting."""
    if is_url(path):
        refuse_credentials(os.fspath(path))
        raise ConfigError(
            f"{what} is {os.fspath(path)}, which is a URL, but must be on a file system. Give a local or mounted path."
        )
    return Path(path)
