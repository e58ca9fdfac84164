import gzip
import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import storage
from megatron_lite.cli import main
from megatron_lite.config import DataConfig
from megatron_lite.data import (
    IndexedDataset,
    IndexedDatasetWriter,
    build_datasets,
    build_tokenizer,
    downloads,
    phased,
    ranges,
)
from megatron_lite.data.records import find_files
from megatron_lite.data.tokenizer.builtin import ByteTokenizer
from megatron_lite.errors import DataError
from megatron_lite.storage import locate, remote
from megatron_lite.training import train
from tests.jobs import GPT


def write_dataset(prefix, seed=0):
    """About four blocks of the cache."""
    tokens = np.random.default_rng(seed).integers(0, 100, (50, 10_000))
    with IndexedDatasetWriter(prefix, vocab_size=100) as writer:
        for document in tokens:
            writer.add_document(document)
    return tokens


def count_fetches(monkeypatch):
    fetches = []
    fetch = ranges.RemoteFile._fetch
    monkeypatch.setattr(ranges.RemoteFile, "_fetch", lambda *where: fetches.append(where) or fetch(*where))
    return fetches


def test_a_dataset_in_a_bucket_gives_the_same_samples_and_is_fetched_once(bucket, tmp_path, monkeypatch):
    fetches = count_fetches(monkeypatch)

    def samples(prefix):
        config = DataConfig(data_path=[prefix], split="8,1,1")
        splits = build_datasets(config, seq_length=64, vocab_size=100, eod=None, seed=1)
        return [split[index]["tokens"].tolist() for split in splits for index in range(20)]

    for prefix in (f"{bucket}/web", f"{tmp_path}/web"):
        tokens = write_dataset(prefix)
    assert samples(f"{bucket}/web") == samples(f"{bucket}/web.bin") == samples(f"{tmp_path}/web")
    copy = pickle.loads(pickle.dumps(IndexedDataset(f"{bucket}/web")))
    assert np.array_equal(copy[-1], tokens[-1]) and np.array_equal(copy.sequence_lengths, [10_000] * 50)
    assert len(fetches) == 5

    monkeypatch.setattr(ranges, "_RECHECK_SECONDS", 0)
    rewritten = write_dataset(f"{bucket}/web", seed=1)
    assert np.array_equal(IndexedDataset(f"{bucket}/web")[3], rewritten[3])
    (tmp_path / "cache" / "ranges").unlink()
    with pytest.raises(DataError, match="was replaced while in use"):
        copy[3]


def test_a_step_fetches_its_samples_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_LITE_RANGE_CACHE_GIB", "0")
    write_dataset(prefix := f"memory://{tmp_path.name}/web")
    batch = threading.Barrier(4, timeout=60)
    read = phased.read_checked

    def read_once_all_have_begun(*arguments):
        batch.wait()
        return read(*arguments)

    monkeypatch.setattr(phased, "read_checked", read_once_all_have_begun)
    assert train(f"{GPT} --train-data-path {prefix} --train-iters 1 --peak-tflops 1").consumed_samples == 4


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.booleans()), max_size=30), st.integers(0, 4))
def test_the_cache_stays_in_its_bounds_and_never_gives_another_block(tmp_path_factory, reads, slots):
    cache = ranges.RangeCache(tmp_path_factory.mktemp("cache") / "ranges", slots * (ranges.BLOCK_BYTES + 8))

    def read(wish):
        source, number, then_tear = wish
        block = bytes([source, number]) * (ranges.BLOCK_BYTES // 2 - number)
        assert cache.block(source << 40, number, len(block), lambda: block) == block
        if slots:
            assert cache.file.stat().st_size <= cache.limit
        if slots and then_tear:
            with cache.file.open("r+b") as file:
                os.pwrite(file.fileno(), b"torn", 1000)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(read, reads))


def test_a_missing_or_damaged_dataset_is_named(bucket):
    write_dataset(f"{bucket}/web_text")
    for wrong in (f"{bucket}/web", bucket):
        with pytest.raises(DataError, match=f"Did you mean {bucket}/web_text"):
            IndexedDataset(wrong)
    with pytest.raises(DataError, match=r"the bucket .*-not does not exist"):
        IndexedDataset(f"{bucket}-not/web")
    storage.put(locate(f"{bucket}/web_text.bin"), b"short")
    with pytest.raises(DataError, match="is truncated"):
        IndexedDataset(f"{bucket}/web_text")


def test_patterns_find_in_a_store_what_they_find_on_a_disk(tmp_path):
    url = f"memory://{tmp_path.name}"
    names = "a.jsonl a/b.jsonl a/c/d.txt a-b/e.json a/.hidden.json a/readme.md a/f.log z[1].jsonl"
    for name in names.split():
        storage.make_folder((tmp_path / name).parent)
        (tmp_path / name).write_text("{}")
    storage.copy_tree(tmp_path, locate(url))
    for pattern in ("", "a", "a/", "a*", "*/*.json*", "a/**/*.txt", "a/?.log", "z[1].jsonl", "[az]*.jsonl"):
        local = find_files([f"{tmp_path}/{pattern}"], "--input")
        assert find_files([f"{url}/{pattern}"], "--input") == [name.replace(str(tmp_path), url) for name in local]
    with pytest.raises(DataError, match="no file or folder matches"):
        find_files([f"{url}/b*"], "--input")


def test_preprocess_reads_from_and_writes_to_a_bucket(bucket, tmp_path):
    raw = tmp_path / "raw"
    raw.mkdir()
    (raw / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "high tide"}\n' * 100))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["low", "water"]}), raw / "b.parquet")
    ByteTokenizer().save(tmp_path / "tokenizer")
    storage.copy_tree(tmp_path, locate(bucket))
    for root in (tmp_path, bucket):
        flags = f"--input {root}/raw --output-prefix {root}/out --tokenizer-model {root}/tokenizer --workers 1"
        assert main(["preprocess", *flags.split()]) == 0
    for name in ("out_text_document.bin", "out_text_document.idx"):
        assert storage.read(locate(bucket) / name) == (tmp_path / name).read_bytes()
    assert main(["preprocess", *flags.split()]) == 2


def test_conversations_come_from_a_bucket_and_are_read_again_only_when_they_change(bucket, relay):
    def targets(reply):
        config = DataConfig(sft_data_path=[f"{bucket}/chats"], chat_template="chatml", tokenizer_model="bytes")
        tokenizer = build_tokenizer(config, None)
        sample = build_datasets(config, seq_length=99, vocab_size=259, eod=256, seed=1, tokenizer=tokenizer).train[0]
        return reply in "".join(map(chr, sample["labels"][sample["loss_mask"] > 0]))

    def write(reply):
        chat = {"messages": [{"role": "user", "content": "When?"}, {"role": "assistant", "content": reply}]}
        storage.put(locate(f"{bucket}/chats/a.jsonl"), json.dumps(chat).encode())

    write("noon")
    assert targets("noon")
    write("dusk")
    assert targets("dusk")
    relay.verdict = lambda method, path: "500" if method == "GET" and path.endswith(".jsonl") else None
    assert targets("dusk")


def test_two_downloads_that_no_lock_keeps_apart_give_whole_files(tmp_path, monkeypatch):
    """The default cache is in the home folder, which nodes may share with locks that each keeps to itself."""
    monkeypatch.setenv("MEGATRON_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(downloads, "taking_turns", nullcontext)
    model = storage.locate(f"memory://{tmp_path.name}/model")
    for name in "ab":
        storage.put(model / name, name.encode())
    copy_files = storage.copy_files

    def killed_at_once(source, draft, names):
        draft.mkdir(exist_ok=True)
        raise KeyboardInterrupt

    def overtaken_by(other):
        def copy(source, draft, names):
            copy_files(source, draft, ["a"])
            monkeypatch.setattr(storage, "copy_files", other)
            with suppress(KeyboardInterrupt):
                downloads.local_copy(model)
            copy_files(source, draft, ["b"])

        return copy

    for other in (killed_at_once, copy_files):
        monkeypatch.setattr(storage, "copy_files", overtaken_by(other))
        folder = downloads.local_copy(model)
        assert storage.files(folder) == {"a": 1, "b": 1}
        assert storage.names(folder.parent) == [folder.name]
        storage.delete_tree(folder)


def test_a_killed_download_makes_room_before_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_LITE_CACHE", str(tmp_path))
    storage.put(file := storage.locate(f"memory://{tmp_path.name}/weights"), b"tide")
    target = downloads.local_copy(file).parent
    draft = target.rename(target.with_name(f".{target.name}.{os.uname().nodename}.{2**22 + 1}.0a.partial"))
    seen = []
    monkeypatch.setattr(downloads, "notify", lambda _: seen.append(draft.exists()))
    assert (downloads.local_copy(file).read_bytes(), seen) == (b"tide", [False])


def test_a_dataset_outlives_an_upload_that_fails_to_replace_it(bucket, relay, monkeypatch):
    monkeypatch.setattr(remote, "_PART_BYTES", 0)
    monkeypatch.setattr(remote, "_MOST_PARTS", 1)
    with IndexedDatasetWriter(f"{bucket}/web", vocab_size=100) as writer:
        writer.add_document([1, 2, 3])
    relay.verdict = lambda method, path: "500" if method == "PUT" and "web.bin" in path else None
    with pytest.raises(DataError, match="Cannot write"), IndexedDatasetWriter(f"{bucket}/web", 100) as writer:
        writer.add_document(np.zeros(3 << 20, np.uint16))  # Large enough to go in parts.
    assert IndexedDataset(f"{bucket}/web")[0].tolist() == [1, 2, 3]

    monkeypatch.setattr(remote, "_PART_BYTES", 50 << 20)
    relay.verdict = lambda method, path: None
    with IndexedDatasetWriter(f"{bucket}/web", vocab_size=100) as writer:
        writer.add_document([4, 5])
    assert IndexedDataset(f"{bucket}/web")[0].tolist() == [4, 5]
