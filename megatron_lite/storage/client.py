"""fsspec's client for each kind of store, and what its errors mean."""

from __future__ import annotations

import errno
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from megatron_lite.errors import ConfigError
from megatron_lite.extras import import_extra
from megatron_lite.storage.location import StoreError, Url

_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Shorter values are stand-ins such as "test", and to hide them would garble the message.
_SHORTEST_SECRET = 8
_CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound")
_CONNECTION_ERRORS = ("EndpointConnectionError", "ConnectTimeoutError", "ReadTimeoutError", "ConnectionClosedError")
_WHERE_CREDENTIALS_ARE = "from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or the machine's role"
_RETRY_VARIABLES = ("AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE")
# About 15 s in all. Left alone, a recent client gives up within 0.2 s, and a store's hiccup would end the job. Its
# newer modes also ration the retries, which 16 requests side by side use up at once.
_RETRIES = {"mode": "legacy", "total_max_attempts": 6}

# Clients that are not built on asyncio are not safe in threads.
_one_at_a_time = threading.RLock()
_connecting = threading.Lock()


class PastTheEndError(StoreError):
    """A range that starts after a file's last byte."""


@contextmanager
def calling(url: Url) -> Iterator[Any]:
    """The client for `url`. Whatever it raises in the block leaves as an `OSError` that is safe to print."""
    with _connecting:
        client = _client(url.scheme, os.getpid())
    try:
        with nullcontext() if client.async_impl else _one_at_a_time:
            yield client
    except Exception as error:
        # The original holds the request and the reply, and those name the credentials.
        raise _explained(error, url) from None


def forget_clients() -> None:
    """The next call reads the endpoint and the credentials again."""
    _client.cache_clear()


@functools.cache
def _client(scheme: str, process: int) -> Any:
    """One for each `process`, since a client does not survive a fork. fsspec would make one for each thread."""
    import fsspec

    options = {}
    if scheme in ("s3", "s3a"):
        import_extra("s3fs", f"A URL that starts with {scheme}://", "s3")
        if not any(map(os.environ.get, _RETRY_VARIABLES)):
            users_own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": dict(_RETRIES)} | users_own
    try:
        # Other ranks write too, so a listing that was kept would be wrong.
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True, **options)
    except ImportError as error:
        raise ConfigError(f"A URL that starts with {scheme}:// needs another package: {error}.") from None
    except (ValueError, TypeError, OSError) as error:
        raise ConfigError(
            f"fsspec cannot open a URL that starts with {scheme}://: {_without_secrets(str(error))}. Give a local "
            "path, or a URL such as s3://BUCKET/NAME."
        ) from None


def _explained(error: Exception, url: Url) -> OSError:
    kind = type(error).__name__
    code, operation = _reply_in(error)
    text = _without_secrets(getattr(error, "strerror", None) or str(error) or kind).rstrip(".")
    if code == "NoSuchBucket":
        return StoreError(f"the bucket {url.parts[0]} does not exist")
    # S3 says what it lacks, except in its answer to a HEAD, which has no body.
    if code == "404" and not operation.startswith("Head"):
        return StoreError('what answers is no S3 server, or a gateway with none behind it ("404 Not Found")')
    if code == "InvalidRange":
        return PastTheEndError(text)
    if code in ("PreconditionFailed", "ConditionalRequestConflict") or isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "it exists already")
    if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
        return FileNotFoundError(errno.ENOENT, "no such file", str(url))
    if kind in _CREDENTIAL_ERRORS:
        return PermissionError(errno.EACCES, f"there are no credentials {_WHERE_CREDENTIALS_ARE} ({text})")
    if isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"the store refuses the credentials ({text})")
    if kind in _CONNECTION_ERRORS:
        return StoreError(f"the store does not answer ({text})")
    return StoreError(" ".join(text.split()))


def _reply_in(error: BaseException | None) -> tuple[str | None, str]:
    """S3's own names for an error and for the request. s3fs gives a missing bucket and a missing file one class."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("Error", {}).get("Code"), getattr(error, "operation_name", "")
        error = error.__cause__
    return None, ""


def _without_secrets(text: str) -> str:
    for name in _SECRET_VARIABLES:
        secret = os.environ.get(name, "").strip()
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"${name}")
    text = re.sub(r"://[^\s/]*@", "://", text)
    text = re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", text)
    return re.sub(r"(Credential|Signature)=[^\s,]*", r"\1=(hidden)", text)
