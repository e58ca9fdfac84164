import contextlib
import functools
import json
import operator
import os
import re
import struct

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.checkpoint import Checkpoint, DamagedCheckpointError
from megatron_lite.checkpoint.manifest import MAX_MANIFEST_BYTES
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from tests.checkpoint.rewriting import as_version_1

FILES = ["manifest.json", "rank_00000.safetensors", "rank_00001.safetensors", "tokenizer/vocab.txt"]
WEIGHT = ("tensors", "weight")
CHUNK = (*WEIGHT, "chunks", 0)
REMOVED = object()


@pytest.fixture
def old_folder(tmp_path, save):
    return as_version_1(save(tmp_path))


@pytest.fixture(params=["version 1", "version 2"])
def folder(request, tmp_path, save):
    return as_version_1(save(tmp_path)) if request.param == "version 1" else save(tmp_path)


def edited(text, trail, value):
    """A manifest with one value changed and its own checksum off, so that the other checks must act."""
    document = json.loads(text) | {"checksum": None}
    parent = functools.reduce(operator.getitem, trail[:-1], document)
    parent[trail[-1]] = value
    if value is REMOVED:
        del parent[trail[-1]]
    return json.dumps(document)


def edit(folder, trail, value):
    path = folder / "manifest.json"
    path.write_text(edited(path.read_text(), trail, value))


def trails_in(value, trail=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*trail, key)
        yield from trails_in(value[key], (*trail, key))


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_format_version_1_is_read_from_bytes_laid_out_here(tmp_path):
    """Every release must read this. It uses none of the writer, so the two cannot drift together."""
    digest = xxhash.xxh3_64_hexdigest
    left, right = struct.pack("<2f", 1, 4), struct.pack("<4f", 2, 3, 5, 6)
    entries = (
        b'{"w[0:2,0:1]":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},'
        b'"w[0:2,1:3]":{"dtype":"F32","shape":[2,2],"data_offsets":[8,24]}}'
    )
    header = struct.pack("<Q", 192) + entries.ljust(192)
    name = "rank_00000.safetensors"
    chunks = [[name, 0, [0, 0], [2, 1], digest(left)], [name, 8, [0, 1], [2, 3], digest(right)]]
    document = {
        "format": "megatron-lite",
        "format_version": 1,
        "iteration": 5,
        "metadata": {"a": 1},
        "files": {name: {"size": 224, "header_size": 200, "checksum": digest(header)}},
        "extras": {"empty": {"size": 0, "checksum": "2d06800538d394c2"}},
        "tensors": {"w": {"shape": [2, 3], "dtype": "float32", "chunks": chunks}},
    }
    body = json.dumps(document)[1:].encode()
    (tmp_path / "manifest.json").write_bytes(f'{{"checksum":"{digest(body)}",\n'.encode() + body)
    (tmp_path / name).write_bytes(header + left + right)
    (tmp_path / "empty").touch()
    checkpoint = Checkpoint(tmp_path)
    checkpoint.verify()
    assert (checkpoint.iteration, checkpoint.metadata) == (5, {"a": 1})
    assert checkpoint.read("w").tolist() == [[1, 2, 3], [4, 5, 6]]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_flipped_bit_in_any_byte_is_found(folder):
    for path in files_in(folder):
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(CheckpointError, match=path.name if path.name != "manifest.json" else None):
                Checkpoint(folder).verify()
            flip(path, position)


def test_a_read_checks_the_chunks_it_touches_and_no_others(folder, weight):
    path = folder / "rank_00001.safetensors"
    flip(path, path.stat().st_size - 1)
    checkpoint = Checkpoint(folder)
    assert torch.equal(checkpoint.read("weight", Box((0, 0), (2, 6))), weight[:2])
    for box in Box((2, 3), (3, 4)), Box((2, 3), (4, 6)):
        with pytest.raises(DamagedCheckpointError, match=r"rank_00001.*weight from \[2, 3\].*checksum"):
            checkpoint.read("weight", box)


@pytest.mark.parametrize("name", FILES[2:])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: os.truncate(path, 3), "truncated"),
        (lambda path: os.truncate(path, 10_000), "has grown"),
        (os.unlink, "missing"),
        (lambda path: os.unlink(path) or os.mkfifo(path), "not a regular file"),
    ],
)
def test_a_file_of_the_wrong_size_or_kind_is_found_on_opening(folder, name, harm, cause):
    harm(folder / name)
    with pytest.raises(DamagedCheckpointError, match=f"{name} is damaged: .*{cause}"):
        Checkpoint(folder)


def test_a_file_truncated_after_opening_is_found_on_reading(folder):
    checkpoint = Checkpoint(folder)
    os.truncate(folder / FILES[1], 20)
    with pytest.raises(DamagedCheckpointError, match="truncated"):
        checkpoint.read("weight")


def test_progress_adds_up_to_the_size_of_the_files(folder):
    steps = []
    Checkpoint(folder).verify(steps.append)
    sizes = [path.stat().st_size for path in files_in(folder) if path.name != "manifest.json"]
    assert sum(steps) == Checkpoint(folder).nbytes == sum(sizes)


def test_a_newer_format_asks_for_an_upgrade_and_is_not_called_damage(folder):
    (folder / "manifest.json").write_text('{"format": "megatron-lite", "format_version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade") as caught:
        Checkpoint(folder)
    assert not isinstance(caught.value, DamagedCheckpointError)


def test_a_deliberate_edit_and_an_unknown_field_are_accepted(folder):
    edit(folder, ("metadata", "shift"), 5)
    edit(folder, ("added_later",), {})
    assert Checkpoint(folder).metadata == {"shift": 5}


@pytest.mark.parametrize("section", ["files", "extras"])
@pytest.mark.parametrize("path", ["../outside", "{root}/outside", "tokenizer/../../outside", "..\\outside"])
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, folder, section, path):
    (tmp_path / "outside").touch()
    entry = {"size": 0, "header_size": 0, "checksum": xxhash.xxh3_64_hexdigest(b"")}
    if section in json.loads((folder / "manifest.json").read_text()):
        edit(folder, (section, path.format(root=tmp_path)), entry)
    else:
        edit(folder, ("folder",), path.format(root=tmp_path))
    with pytest.raises(DamagedCheckpointError, match="not a plain path inside"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("trail", "value", "cause"),
    [
        (("format",), "other", "not a megatron-lite manifest"),
        (("iteration",), True, "the iteration is True"),
        (("checksum",), REMOVED, "fails its own checksum"),
        (("metadata", "deep"), json.loads("[" * 40 + "]" * 40), "nests deeper"),
        ((*WEIGHT, "dtype"), "object", "unknown dtype"),
        ((*WEIGHT, "dtype"), "float16", "do not fill"),
        ((*WEIGHT, "shape"), [4, 7], "no chunk holds element [0, 6]"),
        ((*WEIGHT, "shape"), [4, 5], "outside its shape"),
        ((*WEIGHT, "shape"), [2**40, 2**40], "limit of 2^48 elements"),
        ((*WEIGHT, "shape"), [1] * 100, "100 dimensions"),
        (CHUNK, REMOVED, "gap"),
        ((*CHUNK, 0), "../outside", "does not list"),
        ((*CHUNK, 1), -24, "do not fill"),
        ((*CHUNK, 2), [-1, 0], "outside its shape"),
        ((*CHUNK, 2), [0.0, 0], "not an integer"),
        ((*CHUNK, 3), [3, 3], "overlap"),
        (WEIGHT, {"shape": [2**40], "dtype": "int8", "chunks": [[FILES[1], 0, [0], [2**40], ""]]}, "limit"),
    ],
)
def test_an_invalid_manifest_of_version_1_is_refused_with_its_cause(old_folder, trail, value, cause):
    edit(old_folder, trail, value)
    with pytest.raises(DamagedCheckpointError, match=f"manifest.json is damaged: .*{re.escape(cause)}"):
        Checkpoint(old_folder)


@pytest.mark.parametrize("data", [b"", b"[]", b'{"format":', b"\xff", b"[" * 10**6, b"9" * 10**6], ids=len)
def test_a_manifest_that_is_no_json_object_is_refused(folder, data):
    (folder / "manifest.json").write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match=r"manifest\.json"):
        Checkpoint(folder)


def test_an_absurdly_large_manifest_is_refused_by_its_size(folder):
    os.truncate(folder / "manifest.json", MAX_MANIFEST_BYTES + 1)
    with pytest.raises(DamagedCheckpointError, match="over the limit"):
        Checkpoint(folder)
    (folder / "manifest.json").unlink()


def test_a_fuzzed_manifest_gives_the_right_values_or_a_checkpoint_error(folder, weight):
    original = (folder / "manifest.json").read_text()
    words = st.sampled_from([*FILES, "float32", "bool", "", "\0", "\ud800", "size", "shape"])
    leaves = st.none() | st.booleans() | st.integers(-1, 30) | st.integers() | st.floats() | words
    values = leaves | st.lists(leaves, max_size=5) | st.dictionaries(words, leaves, max_size=2)

    @settings(max_examples=250)
    @given(st.sampled_from(list(trails_in(json.loads(original)))), values | st.just(REMOVED))
    def check(trail, value):
        (folder / "manifest.json").write_text(edited(original, trail, value))
        with contextlib.suppress(CheckpointError):
            checkpoint = Checkpoint(folder)
            assert torch.equal(checkpoint.read("weight"), weight)
            checkpoint.verify()

    check()
