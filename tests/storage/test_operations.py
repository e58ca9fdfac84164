import asyncio
import gc
import random
import secrets
import sys
import traceback
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import store_servers
from megatron_lite import storage
from megatron_lite.checkpoint.lock import locked
from megatron_lite.errors import ConfigError
from megatron_lite.storage import Url, locate, remote
from megatron_lite.storage.client import calling, forget_clients


def behaves_as_a_store(root):
    folder = root / "a b[1]"
    assert (storage.names(folder), storage.files(folder), storage.is_folder(folder)) == ([], {}, False)
    for ask in (storage.read, storage.size):
        with pytest.raises(FileNotFoundError):
            ask(folder / "note")

    storage.check_writable(folder)
    storage.put(folder / "note", b"old")
    storage.put(folder / "note", b"high tide")
    storage.put(folder / "empty", b"", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.put(folder / "note", b"other", exclusive=True)
    storage.make_folder(folder / "below")
    with storage.create(folder / "below" / "é", seekable=True) as file:
        file.write(b"..cd")
        file.seek(0)
        file.write(b"ab")

    ranges = [(0, None), (5, 4), (5, 99), (9, 1), (99, None), (2, 0)]
    assert [storage.read(folder / "note", *r) for r in ranges] == [b"high tide", b"tide", b"tide", b"", b"", b""]
    assert storage.read(folder / "empty") == b""
    memory = bytearray(6)
    with storage.reading(folder / "note") as reader:
        assert (reader.read_into(5, memoryview(memory)), memory) == (4, b"tide\0\0")
    with storage.open_stream(folder / "note") as stream:
        stream.seek(-4, 2)
        assert stream.read() == b"tide"
    assert sorted(storage.names(folder)) == ["below", "empty", "note"]
    assert storage.names(folder / "note") == []
    assert storage.files(folder) == {"below/é": 4, "empty": 0, "note": 9}
    assert [storage.exists(folder / name) for name in ("note", "below", "not")] == [True, False, False]
    assert [storage.is_folder(folder / name) for name in ("note", "below", "bel")] == [False, True, False]

    storage.copy_tree(folder, root / "a b", last=("note",))
    storage.delete(folder / "absent", folder / "note", folder / "empty", folder / "absent too")
    assert storage.files(folder) == {"below/é": 4}
    assert storage.read(root / "a b" / "below" / "é") == b"abcd"
    storage.delete_tree(root / "a b")
    assert storage.files(root) == {"a b[1]/below/é": 4}


def test_a_local_folder_is_a_store(tmp_path):
    behaves_as_a_store(tmp_path)


def test_any_file_system_of_fsspec_is_a_store():
    behaves_as_a_store(locate(f"memory://{secrets.token_hex(4)}"))


def test_a_bucket_is_a_store(bucket):
    behaves_as_a_store(locate(bucket))


def test_a_listing_shows_what_another_process_has_just_written(bucket):
    folder = locate(bucket) / "run"
    storage.put(folder / "first", b"1")
    assert storage.names(folder) == ["first"]
    other = fsspec.filesystem("s3", skip_instance_cache=True)
    other.pipe_file(str(folder / "second"), b"2")
    assert sorted(storage.names(folder)) == ["first", "second"]


@given(st.lists(st.text("ab.-_ é", min_size=1).filter(lambda name: name.strip(".")), min_size=2, max_size=4))
def test_a_url_is_taken_apart_as_a_path_is(parts):
    url = locate("s3://" + "/".join(parts))
    assert url == locate(f"{url}/") == locate(Path(str(url))) == url.parent / url.name
    assert (url.name, str(url.parent)) == (parts[-1], "s3://" + "/".join(parts[:-1]))
    with pytest.raises(TypeError):
        Path(url)


@given(st.lists(st.tuples(st.integers(0, 150_000) | st.integers(65_530, 65_540), st.integers(0, 70_000))))
def test_reading_ahead_changes_no_byte(ranges):
    content = random.Random(0).randbytes(140_000)
    storage.put(file := locate("memory://ahead/file"), content)
    files = storage.ReadAhead()
    assert [files.read(file, *span) for span in ranges] == [content[start : start + size] for start, size in ranges]


def test_names_that_are_no_store(tmp_path):
    assert locate(f"file://{tmp_path}") == locate(str(tmp_path)) == tmp_path
    for text, cause in [
        ("s3://", "no name in a store"),
        ("s3://bucket/../other", "no name in a store"),
        ("https://example.invalid/run", "web address"),
        ("s3://key:hidden/too@bucket/run", "password or a query"),
        ("s3://bucket/run?X-Amz-Signature=hidden", "password or a query"),
        ("s4://bucket/run", "fsspec cannot open"),
    ]:
        with pytest.raises(ConfigError, match=cause) as caught:
            storage.names(locate(text))
        assert "hidden" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    forget_clients()
    with pytest.raises(ConfigError, match=r'pip install "megatron-lite\[s3\]"'):
        storage.names(Url("s3", ("bucket",)))


def unfinished_uploads(url):
    with calling(url) as client:
        return sorted(upload["Key"] for upload in client.list_multipart_uploads(url.parts[0]))


def test_a_large_file_goes_in_parts_and_appears_whole_or_not_at_all(bucket):
    root = locate(bucket)
    block = secrets.token_bytes(3 << 20)
    with calling(root) as client:
        client.default_block_size = 5 << 20
    with storage.create(root / "whole") as file:
        for _ in range(3):
            file.write(block)
        assert (unfinished_uploads(root), storage.files(root)) == (["whole"], {})
    assert storage.read(root / "whole") == block * 3
    for count in (1, 2):
        with pytest.raises(KeyboardInterrupt), storage.create(root / "cut") as file:
            file.write(block * count)
            raise KeyboardInterrupt
    del file
    gc.collect(0)
    assert (unfinished_uploads(root), list(storage.files(root))) == ([], ["whole"])


def test_a_file_of_known_size_takes_no_more_parts_than_a_store_allows(bucket, relay, monkeypatch):
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    monkeypatch.setattr(remote, "_MOST_PARTS", 2)
    monkeypatch.setattr(storage.operations, "_REQUEST_BYTES", 1 << 20)
    with calling(locate(bucket)) as client:
        client.default_block_size = 5 << 20
    parts = []
    relay.verdict = lambda method, path: parts.append("partNumber" in path)
    with storage.create(locate(bucket) / "large", seekable=True) as file:
        file.write(bytes(11 << 20))
    assert (sum(parts), storage.size(locate(bucket) / "large")) == (2, 11 << 20)


def test_a_new_job_aborts_only_the_uploads_of_saves_to_its_folder(bucket):
    root = locate(bucket)
    of_a_save = "iter_0000001/data_0123456789abcdef/rank_00000.safetensors"
    others = ["run/iter_0000001/hf/weights", "run/iter_0000001_hf/weights", f"run2/{of_a_save}"]
    with calling(root) as client:
        for key in (f"run/{of_a_save}", *others):
            client.call_s3("create_multipart_upload", Bucket=root.name, Key=key)
    with locked(root / "run"):
        assert unfinished_uploads(root) == others


LOOKS = [storage.names, storage.files, storage.read, storage.size, storage.exists, storage.check_writable]


def never_looks_empty(url, cause):
    for look in LOOKS:
        with pytest.raises(OSError, match=cause) as caught:
            look(url)
        assert not isinstance(caught.value, FileNotFoundError)
        printed = "".join(traceback.format_exception(caught.value))
        assert "dummy" not in printed


def test_a_missing_bucket_never_looks_empty(bucket):
    never_looks_empty(locate(f"{bucket}-not/run"), f"the bucket {bucket[5:]}-not does not exist")
    with pytest.raises(OSError, match="does not exist"):
        storage.is_folder(locate(f"{bucket}-not"))


def test_a_store_that_fails_never_looks_empty(bucket, relay):
    relay.verdict = lambda method, path: "500"
    never_looks_empty(locate(bucket) / "run", "Injected|Internal Server Error")
    relay.verdict = lambda method, path: "404"
    never_looks_empty(locate(bucket) / "run", "no S3 server")


def test_by_default_a_request_outlasts_a_hiccup(bucket, relay, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    pauses = []
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    monkeypatch.setattr(random, "random", lambda: 0.5)
    relay.verdict = lambda method, path: "500" if sum(pauses) < 10 else None
    storage.put(locate(bucket) / "note", b"tide")
    assert sum(pauses) >= 10


@contextmanager
def checking_credentials(request, endpoint):
    """moto checks none until it is told to."""

    def allow_unchecked(count):
        if request.node.callspec.params["endpoint"] == "moto":
            headers = {"Content-Type": "text/plain"}
            urllib.request.urlopen(urllib.request.Request(f"{endpoint}/moto-api/reset-auth", count, headers)).close()

    allow_unchecked(b"0")
    try:
        yield
    finally:
        allow_unchecked(b"inf")


def test_refused_or_missing_credentials_are_named_but_not_shown(request, endpoint, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-stranger")
    with checking_credentials(request, endpoint):
        never_looks_empty(locate(bucket) / "run", "refuses the credentials")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    forget_clients()
    never_looks_empty(locate(bucket) / "run", "no credentials from AWS_ACCESS_KEY_ID")


def test_an_error_that_quotes_a_secret_is_cleaned(bucket):
    with pytest.raises(OSError) as caught, calling(locate(bucket)):
        raise ValueError(f"{store_servers.SECRET} at http://me:word@host/a?token=word, Credential=word/s3")
    assert caught.value.strerror == "$AWS_SECRET_ACCESS_KEY at http://host/a Credential=(hidden)"
