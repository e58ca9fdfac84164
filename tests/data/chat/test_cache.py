import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data import ByteTokenizer, build_datasets, cache, with_chat_template
from megatron_lite.data.chat import tokenizing
from megatron_lite.data.chat.cached_corpus import CachedCorpus
from megatron_lite.data.chat.corpus import Corpus, read_into
from megatron_lite.errors import DataError

pytest.importorskip("tokenizers")


def chat(question, reply, weight=1):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply, "weight": weight}]
    }


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def start(path, folder, seq_length=64, template="chatml", seed=1, **settings):
    """The labels of an epoch, and the notices."""
    notices = []
    config = DataConfig(sft_data_path=(str(path),), chat_template=template, data_cache_path=str(folder), **settings)
    train = build_datasets(
        config,
        seq_length=seq_length,
        vocab_size=300,
        eod=256,
        seed=seed,
        tokenizer=ByteTokenizer(),
        notify=notices.append,
    ).train
    train = pickle.loads(pickle.dumps(train))
    return [train[index]["labels"].tolist() for index in range(train.samples_per_epoch)], notices


@pytest.fixture
def chats(tmp_path):
    records = [chat("when?", "noon" * n) | {"note": n} for n in range(1, 20)]
    return write(tmp_path / "chats.jsonl", records)


@pytest.fixture
def builds(monkeypatch):
    calls, tokenize = [], tokenizing._tokenize
    monkeypatch.setattr(tokenizing, "_tokenize", lambda *arguments: calls.append(1) or tokenize(*arguments))
    return calls


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30), st.sampled_from([0, 0.5, 1])), max_size=12),
    st.integers(10, 70),
    st.booleans(),
)
def test_the_cached_corpus_is_the_one_that_is_cut_as_it_is_read(tmp_path_factory, shapes, max_tokens, truncate):
    folder = tmp_path_factory.mktemp("corpus")
    records = [chat("q" * question, "r" * reply, weight) for question, reply, weight in shapes]
    files = [str(write(folder / "a.jsonl", [*records[:5], {"bad": 1}])), str(write(folder / "b.jsonl", records[5:]))]
    tokenizer, _ = with_chat_template(ByteTokenizer(), "chatml")
    encoder = tokenizing.ChatEncoder(tokenizer, DataConfig(sft_skip_bad_lines=True))
    expected = Corpus(tokenizer.vocab_size, max_tokens, truncate)
    read_into(expected, files, tokenizer, encoder.template(), True, lambda size: None)
    store = cache.Cache(folder / "cache", pytest.fail)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "_BATCH_RECORDS", 3)
        for _ in ("cold", "warm"):
            entry, key = tokenizing.tokenized(files, encoder, store, "")
            corpus = CachedCorpus(entry, key, files, store, max_tokens=max_tokens, truncate=truncate)
            for name in ("checksum", "bad", "without_reply", "dropped", "truncated", "longest", "shortest_overlong"):
                assert getattr(corpus, name) == getattr(expected, name), name
            np.testing.assert_equal([corpus.lengths, corpus.targets], [expected.lengths, expected.targets])
            assert corpus.conversations_of(np.arange(corpus.num_records)).tolist() == list(range(len(expected)))
            for number in range(len(expected)):
                np.testing.assert_equal(corpus[number], expected[number])
                assert corpus.place(number) == expected.place(number)


def test_a_second_start_and_a_copy_elsewhere_tokenize_nothing_and_say_the_same(chats, tmp_path, builds):
    labels, notices = start(chats, tmp_path / "cache")
    assert any("dropped" in notice for notice in notices) and any("'note'" in notice for notice in notices)
    assert start(chats, tmp_path / "cache") == (labels, notices)
    copy = shutil.copy(chats, tmp_path / "copy.jsonl")
    assert start(copy, tmp_path / "cache") == (labels, [line.replace("chats.jsonl", "copy.jsonl") for line in notices])
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("change", "tokenizes"),
    [
        ({"seq_length": 80}, False),
        ({"seed": 2}, False),
        ({"split": "1,1"}, False),
        ({"sft_overlong": "truncate"}, False),
        ({"template": "llama3"}, True),
    ],
)
def test_other_settings_give_what_a_cold_cache_gives(chats, tmp_path, builds, change, tokenizes):
    before = start(chats, tmp_path / "cache")
    after = start(chats, tmp_path / "cache", **change)
    assert len(builds) == 1 + tokenizes
    assert before != after == start(chats, tmp_path / "cold", **change)


@pytest.mark.parametrize("setting", ["sft_mask_empty_reasoning", "sft_reasoning_per_reply"])
def test_each_setting_for_reasoning_has_an_entry_of_its_own(setting):
    tokenizer, _ = with_chat_template(ByteTokenizer(), "chatml")
    off, on = (tokenizing.ChatEncoder(tokenizer, DataConfig(**{setting: value})).key() for value in (False, True))
    assert off != on


@pytest.mark.parametrize("remembers_digests", [False, True])
def test_a_file_rewritten_with_its_size_and_date_is_read_again(chats, tmp_path, monkeypatch, remembers_digests):
    if remembers_digests:
        monkeypatch.setattr(cache, "_BLOCK_BYTES", 64)
        monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    before, facts = start(chats, tmp_path / "cache"), chats.stat()
    assert any((tmp_path / "cache").glob("digest-*")) == remembers_digests
    chats.write_text(chats.read_text().replace("noon", "dusk"))
    os.utime(chats, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert before != start(chats, tmp_path / "cache") == start(chats, tmp_path / "cold")


def test_bad_records_that_one_run_skipped_stop_the_next(tmp_path):
    path = write(tmp_path / "chats.jsonl", [chat("a", "b"), {"messages": 3}])
    start(path, tmp_path / "cache", sft_skip_bad_lines=True)
    with pytest.raises(DataError, match=r"line 2: .*--sft-skip-bad-lines"):
        start(path, tmp_path / "cache")


@pytest.mark.parametrize("has_locks", [True, False])
def test_racing_starts_agree(chats, tmp_path, builds, monkeypatch, has_locks):
    def refuse(*_):
        raise OSError("no locks")

    if not has_locks:
        monkeypatch.setattr(cache.fcntl, "flock", refuse)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: start(chats, tmp_path / "cache"), range(4))
    assert others == [first] * 3
    assert len(builds) == 1 or not has_locks
    assert not list((tmp_path / "cache").glob("*.tmp"))


@pytest.mark.parametrize("size", [0, 10, 200])
def test_an_entry_that_was_cut_short_is_built_again(chats, tmp_path, size):
    expected = start(chats, tmp_path / "cache")
    for path in (tmp_path / "cache").iterdir():
        os.truncate(path, min(size, path.stat().st_size - 1))
    assert start(chats, tmp_path / "cache") == expected


def test_a_cache_that_cannot_be_written_is_one_warning(chats, tmp_path):
    labels, notices = start(chats, chats / "below a file")
    assert sum("--data-cache-path" in notice for notice in notices) == 1
    assert labels == start(chats, tmp_path / "cache")[0]


def test_workers_give_the_same_entry_and_leave_an_unguarded_script_alone(chats, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
from megatron_lite.config.data import DataConfig
from megatron_lite.data import ByteTokenizer, with_chat_template
from megatron_lite.data.cache import Cache, cache_folder
from megatron_lite.data.chat import tokenizing
print("started")
tokenizing._BATCH_RECORDS, tokenizing._BYTES_PER_WORKER, tokenizing.usable_cores = 4, 1, lambda: 2
encoder = tokenizing.ChatEncoder(with_chat_template(ByteTokenizer(), "chatml")[0], DataConfig())
tokenizing.tokenized([{str(chats)!r}], encoder, Cache(cache_folder({str(tmp_path / "workers")!r}), print), "")
""")
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "started\n"
    start(chats, tmp_path / "alone")
    (entry,) = (tmp_path / "workers").iterdir()
    assert entry.read_bytes() == (tmp_path / "alone" / entry.name).read_bytes()


def test_a_file_that_changes_while_it_is_tokenized_is_not_kept_under_its_old_content(chats, tmp_path, monkeypatch):
    original = chats.read_bytes()
    expected = start(chats, tmp_path / "other")
    tokenize = tokenizing._tokenize
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "_tokenize", lambda *given: write(chats, [chat("who?", "I")]) and tokenize(*given))
        with pytest.raises(DataError, match=r"chats\.jsonl changed while"):
            start(chats, tmp_path / "cache")
    chats.write_bytes(original)
    assert start(chats, tmp_path / "cache") == expected


def test_a_digest_does_not_trust_the_attributes_that_nfs_remembers(tmp_path, monkeypatch):
    """Only opening a file makes the client ask the server again."""
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    store = cache.Cache(tmp_path / "cache", pytest.fail)
    path = tmp_path / "large"
    path.write_bytes(bytes(2**20))
    first = store.digest(str(path))
    remembered = os.stat(path)
    path.write_bytes(bytes(2**20 + 1))
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda name, **options: remembered if name == str(path) else stat(name, **options))
    assert store.digest(str(path)) != first
