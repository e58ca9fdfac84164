"""Format version 2's index: what a rank reads of it, and what it refuses."""

import copy
import json
import os
import struct
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
import xxhash

from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Chunk, DamagedCheckpointError, Shard, index
from megatron_lite.checkpoint.merging import Rounds
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import local
from tests.checkpoint.rewriting import FirstPart


def save_wide(root, ranks):
    """Each rank has one element of "shared", and a tensor of its own."""
    with CheckpointWriter(root, 1) as writer:
        for rank in range(ranks):
            value = torch.tensor([rank])
            shards = [Shard("shared", (ranks,), Box((rank,), (rank + 1,)), value)]
            writer.write_file(rank, [*shards, Shard(f"own.{rank}", (1,), Box.whole((1,)), value)])
        return writer.commit({})


@pytest.fixture
def requests(monkeypatch):
    """The names of the files that the store is asked about."""
    names = []
    for name in ("read", "reading", "size", "names"):
        real = getattr(local, name)
        monkeypatch.setattr(local, name, lambda path, *a, real=real: names.append(path.name) or real(path, *a))
    return names


def test_format_version_2_is_read_from_bytes_laid_out_here(tmp_path):
    """Every release must read this. It uses none of the writer, so the two cannot drift together."""
    digest = xxhash.xxh3_64_hexdigest
    left, right = struct.pack("<2f", 1, 4), struct.pack("<4f", 2, 3, 5, 6)
    header = struct.pack("<Q", 8) + b"{}      "
    table = struct.pack(
        "<16Q", 7, 16, 0, int(digest(left), 16), 0, 0, 2, 1, 7, 16, 8, int(digest(right), 16), 0, 1, 2, 3
    )
    files = json.dumps({"rank_00007.safetensors": {"size": 40, "header_size": 16, "checksum": digest(header)}}).encode()
    kinds = [{"shape": [2, 3], "dtype": "float32"}]
    fields = {"kinds": kinds, "names": ["w"], "kind": [0], "rows": [2], "order": [0], "checksums": digest(table)}
    page = zlib.compress(json.dumps(fields).encode())
    part = {"tables_size": 128, "list_size": len(files), "list_checksum": digest(files), "files": 1, "file_bytes": 40}
    part |= {"page_size": len(page), "page_checksum": digest(page)}
    document = {"format": "megatron-lite", "format_version": 2, "iteration": 5, "folder": "below", "metadata": {"a": 1}}
    body = json.dumps(document | {"extras": {}, "index": {"index_00000.bin": part}})[1:].encode()
    (tmp_path / "manifest.json").write_bytes(f'{{"checksum":"{digest(body)}",\n'.encode() + body)
    (tmp_path / "below").mkdir()
    (tmp_path / "below/catalog.bin").write_bytes(page)
    (tmp_path / "below/index_00000.bin").write_bytes(table + files)
    (tmp_path / "below/rank_00007.safetensors").write_bytes(header + left + right)
    checkpoint = Checkpoint(tmp_path)
    checkpoint.verify()
    assert (checkpoint.iteration, checkpoint.metadata) == (5, {"a": 1})
    assert checkpoint.read("w").tolist() == [[1, 2, 3], [4, 5, 6]]
    assert checkpoint.tensors["w"].chunks[1] == Chunk("rank_00007.safetensors", 8, Box((0, 1), (2, 3)), digest(right))


def test_opening_and_reading_ask_no_more_of_the_store_as_the_ranks_grow(tmp_path, requests):
    def asked(ranks):
        save_wide(tmp_path / str(ranks), ranks)
        requests.clear()
        checkpoint = Checkpoint(tmp_path / str(ranks))
        assert checkpoint.read("shared", Box((5,), (7,))).tolist() == [5, 6]
        return Counter(name.partition("_")[0] for name in requests[1:])

    few = asked(17)
    assert few == asked(100)
    assert few["index"] == 1 and "iter" not in few


def test_no_step_of_a_commit_asks_about_more_than_its_group(tmp_path, monkeypatch, requests):
    counts = []

    def counting(step):
        def run(*arguments):
            requests.clear()
            step(*arguments)
            counts.append(len(requests))
            requests.clear()

        return run

    monkeypatch.setattr(Rounds, "merge_group", counting(Rounds.merge_group))
    monkeypatch.setattr(Rounds, "write_part", counting(Rounds.write_part))
    save_wide(tmp_path, 100)
    assert counts == [20] * 20 and len(requests) < 20


def test_tensors_are_a_mapping_in_the_order_of_writing(tmp_path):
    checkpoint = copy.deepcopy(Checkpoint(save_wide(tmp_path, 12)))
    assert list(checkpoint.tensors) == ["shared", *(f"own.{rank}" for rank in range(12))]
    assert dict(checkpoint.shapes) == {name: info.shape for name, info in checkpoint.tensors.items()}
    assert checkpoint.tensors == Checkpoint(tmp_path).tensors
    assert not any(name in checkpoint.tensors for name in ("own.12", "\ud800", None))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 3)], ids=["missing", "truncated"])
@pytest.mark.parametrize("name", ["rank_00003.safetensors", "the table's"])
def test_among_many_files_a_harmed_one_is_found_by_whoever_reads_it(tmp_path, harm, name):
    folder = save_wide(tmp_path, 20)
    name = index.part_file_name(index.name_key("shared") % 4) if name == "the table's" else name
    harm(folder / name)
    checkpoint = Checkpoint(folder)
    attempts = [lambda: checkpoint.read("shared"), lambda: checkpoint.read("shared", out=torch.zeros(20))]
    for attempt in (*attempts, checkpoint.verify):
        with pytest.raises(DamagedCheckpointError, match=f"{name} is damaged: .*(missing|truncated)"):
            attempt()


def test_a_run_passes_over_a_checkpoint_whose_catalog_is_damaged(tmp_path, save):
    save(tmp_path, 100)
    (save(tmp_path, 200) / "catalog.bin").unlink()
    notices = []
    with pytest.raises(CheckpointError, match="iter_0000100 does not describe a model"):
        WeightSource.of_run(tmp_path, notices.append)
    assert "iter_0000200" in notices[0] and "catalog.bin" in notices[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"names": [""]}, "printable"),
        ({"kind": [1]}, '"kind" does not give'),
        ({"rows": [True]}, '"rows" does not give'),
        ({"rows": [3]}, "do not fill index_00000.bin"),
        ({"checksums": "0"}, "hexadecimal"),
        ({"kinds": [{"shape": [4, 6], "dtype": "object"}]}, "unknown dtype"),
        ({"kinds": [{"shape": [2**40, 2**40], "dtype": "int8"}]}, "limit of 2\\^48"),
        ({"kinds": [{"shape": [2**20, 2**20], "dtype": "int8"}]}, "but their files have"),
        ({"names": ["w", "w"], "kind": [0, 0], "rows": [2, 2], "order": [0, 1], "checksums": "0" * 32}, "twice"),
    ],
)
def test_an_invalid_catalog_is_refused_on_opening(tmp_path, save, changes, cause):
    part = FirstPart(folder := save(tmp_path))
    part.rewrite(page=json.dumps(json.loads(part.page) | changes).encode())
    with pytest.raises(DamagedCheckpointError, match=f"catalog.bin is damaged: .*{cause}"):
        Checkpoint(folder)


def test_a_catalog_that_is_well_formed_but_not_the_manifests_is_refused(tmp_path, save):
    catalog = save(tmp_path) / "catalog.bin"
    # This marks another level of compression, which zlib's own checksum does not cover.
    catalog.write_bytes(b"\x78\x01" + catalog.read_bytes()[2:])
    with pytest.raises(DamagedCheckpointError, match="page 0 fails its checksum"):
        Checkpoint(tmp_path)


def test_a_catalog_that_inflates_without_end_is_refused(tmp_path, save, monkeypatch):
    FirstPart(folder := save(tmp_path)).rewrite(page=b" " * 100_000)
    monkeypatch.setattr(index, "MAX_CATALOG_BYTES", 10_000)
    with pytest.raises(DamagedCheckpointError, match="inflates to more than the limit"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (index.RANK, 9, "rank_00009.safetensors is damaged: the file is missing"),
        (index.OFFSET, 2**64 - 1, "beyond the end"),
        (index.OFFSET, 2**40, "truncated"),
        (index.HEADER_SIZE, 0, "fails its checksum"),
        (index.BOUNDS, 1, "exactly once"),
        (index.BOUNDS + 2, 3, "exactly once"),
        (index.BOUNDS + 3, 2**63, "outside its shape"),
    ],
)
def test_an_invalid_table_gives_no_values(tmp_path, save, column, value, cause):
    part = FirstPart(folder := save(tmp_path))
    table = np.frombuffer(part.tables, "<u8").copy()
    table[column] = value
    part.rewrite(tables=table.tobytes())
    with pytest.raises(DamagedCheckpointError, match=cause):
        Checkpoint(folder).read("weight")
    with pytest.raises(DamagedCheckpointError):
        Checkpoint(folder).verify()


def test_a_file_that_shrinks_before_the_commit_stops_it(tmp_path, weight):
    with CheckpointWriter(tmp_path, 1) as writer:
        writer.write_file(0, [Shard("w", (4, 6), Box.whole((4, 6)), weight)])
        writer.write_file(200, [])
        assert writer.files_written() == 2
        os.truncate(next(tmp_path.glob(".*/rank_00000.safetensors")), 1)
        with pytest.raises(CheckpointError, match="has 1 bytes"):
            writer.commit({})
