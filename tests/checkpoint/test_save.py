import errno
import os
import resource
import shutil
import stat

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard, container, save_checkpoint
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.testing import FakeProcessGroup, run_ranks


def rows(start, stop, shape=(3, 2), dtype=torch.float32, name="w"):
    box = Box((start, 0), (stop, shape[1]))
    return Shard(name, shape, box, torch.full(box.shape, start, dtype=dtype))


def own_row(group):
    return [rows(group.rank(), group.rank() + 1)]


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.fixture
def failure_of(tmp_path, save):
    """Runs a save on three ranks. Each must get the same error, with the folder already as it was."""
    save(tmp_path, 100)
    before = contents(tmp_path)

    def failure_of(attempt):
        def run(group):
            with pytest.raises(CheckpointError) as caught:
                attempt(group)
            assert contents(tmp_path) == before
            return str(caught.value)

        (message,) = set(run_ranks(run, 3))
        return message

    return failure_of


def test_ranks_write_one_checkpoint_with_a_file_for_each_that_has_data(tmp_path):
    calls = []

    def run(group):
        def extras(folder):
            calls.append(group.rank())
            (folder / "note").write_text("hello")

        shards = own_row(group) if group.rank() < 3 else []
        path = save_checkpoint(tmp_path / "new", 7, shards, {"by": group.rank()}, group, extras=extras)
        return path, Checkpoint(path).read("w")[:, 0].tolist()

    path = tmp_path / "new" / "iter_0000007"
    assert run_ranks(run, 4) == [(path, [0, 1, 2])] * 4
    assert calls == [0]
    assert (Checkpoint(path).iteration, Checkpoint(path).metadata) == (7, {"by": 0})
    assert os.listdir(path.parent) == [path.name]
    files = [f"rank_0000{rank}.safetensors" for rank in range(3)]
    assert sorted(os.listdir(path)) == [
        "catalog.bin",
        "index_00000.bin",
        "index_00001.bin",
        "manifest.json",
        "note",
        *files,
    ]


def test_traffic_does_not_grow_with_the_number_of_chunks(tmp_path):
    def traffic(count):
        def run(group):
            sizes, launch = [], group.launch
            group.launch = lambda call: sizes.append(call.outputs[0].numel()) or launch(call)
            shards = [rows(0, 3, name=f"{group.rank()}.{index}") for index in range(count)]
            save_checkpoint(tmp_path, 1, shards, {}, group)
            return sizes

        return run_ranks(run, 2)

    assert traffic(1) == traffic(50)


@pytest.mark.parametrize("iteration", [100, 200])
def test_a_full_disk_on_one_rank_fails_every_rank(tmp_path, monkeypatch, failure_of, iteration):
    append = container.TensorFile.append

    def fill_up(self, key, tensor):
        if key == "w[1:2,0:2]":
            raise OSError(errno.ENOSPC, "No space left on device")
        return append(self, key, tensor)

    monkeypatch.setattr(container.TensorFile, "append", fill_up)
    message = failure_of(lambda group: save_checkpoint(tmp_path, iteration, own_row(group), {}, group))
    assert "failed on rank 1." in message
    assert "rank_00001.safetensors: No space left on device. Free some space" in message


@pytest.mark.parametrize("iteration", [100, 200])
@pytest.mark.parametrize(("call", "nth"), [*(("fsync", nth) for nth in range(0, 12, 2)), ("rename", 0)])
def test_an_io_error_at_any_step_changes_nothing(tmp_path, monkeypatch, failure_of, iteration, call, nth):
    real, count = getattr(os, call), iter(range(100))

    def fail_once(*arguments):
        if next(count) == nth:
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(os, call, fail_once)
    message = failure_of(lambda group: save_checkpoint(tmp_path, iteration, own_row(group), {}, group))
    assert "Input/output error" in message


def test_a_write_that_the_system_refuses_gives_its_reason(tmp_path, failure_of):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def attempt(group):
        resource.setrlimit(resource.RLIMIT_FSIZE, (container.HEADER_ROOM, limits[1]))
        try:
            save_checkpoint(tmp_path, 100, own_row(group), {}, group)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert "rank_00000.safetensors: File too large" in failure_of(attempt)


def test_a_root_that_cannot_be_made_fails_every_rank(tmp_path, failure_of):
    root = tmp_path / "iter_0000100" / "manifest.json" / "run"
    message = failure_of(lambda group: save_checkpoint(root, 1, own_row(group), {}, group))
    assert "rank 0" in message and f"Cannot write {root}" in message


def test_a_folder_that_nodes_do_not_share_is_named_as_the_cause(tmp_path, failure_of):
    def attempt(group):
        save_checkpoint(tmp_path / f"node{group.rank() // 2}", 1, own_row(group), {}, group)

    message = failure_of(attempt)
    assert "rank 2" in message and "every node shares" in message


def test_ranks_must_agree_on_the_iteration(tmp_path, failure_of):
    message = failure_of(lambda group: save_checkpoint(tmp_path, group.rank(), own_row(group), {}, group))
    assert "rank 1 and 1 more" in message and "saving iteration 0" in message


def test_an_error_in_one_ranks_generator_fails_every_rank(tmp_path, failure_of):
    def shards(group):
        yield from own_row(group)
        if group.rank() == 2:
            raise RuntimeError("out of memory")

    message = failure_of(lambda group: save_checkpoint(tmp_path, 200, shards(group), {}, group))
    assert "rank 2" in message and "out of memory" in message


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ([], "no chunk holds element [2, 0]"),
        ([rows(1, 3)], "[1, 0] is in rank_00001.safetensors and again in rank_00002.safetensors"),
        ([rows(1, 2)], "overlap"),
        ([rows(2, 3), rows(2, 3)], "overlap"),
        ([rows(2, 3, shape=(4, 2))], "float32[3, 2], then float32[4, 2] on rank 2"),
        ([rows(2, 3, dtype=torch.float16)], "float32[3, 2], then float16[3, 2] on rank 2"),
        ([rows(2, 4)], "outside its shape [3, 2]"),
        ([rows(2, 3, dtype=torch.complex64)], "complex64"),
        ([rows(2, 3, name="")], "printable characters"),
        ([Shard("w", (3, 2), Box((2, 0), (3, 2)), torch.zeros(2))], "has shape [2], but its box [1, 2]"),
        ([Shard("w", (3, 2), Box((2, 0), (3, 2)), torch.zeros(1, 2, device="meta"))], "meta device"),
    ],
)
def test_shards_that_do_not_make_whole_tensors_are_not_committed(tmp_path, failure_of, last, expected):
    def attempt(group):
        save_checkpoint(tmp_path, 100, last if group.rank() == 2 else own_row(group), {}, group)

    assert expected in failure_of(attempt)


def circular():
    metadata = {}
    metadata["self"] = metadata
    return metadata


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"run": [{"dtype": torch.float32}]}, "metadata['run'][0]['dtype'] is a"),
        ({"layers": {1: "moe"}}, "metadata['layers'] has a key that is not a string"),
        (circular(), "nests deeper"),
    ],
)
def test_metadata_that_json_would_change_is_refused(tmp_path, failure_of, metadata, expected):
    assert expected in failure_of(lambda group: save_checkpoint(tmp_path, 1, own_row(group), metadata, group))


@pytest.mark.parametrize(
    ("extras", "expected"),
    [
        (lambda folder: 1 / 0, "ZeroDivisionError"),
        (lambda folder: (folder / "manifest.json").touch(), "takes the name manifest.json"),
        (lambda folder: (folder / "rank_00001.safetensors").write_text("x"), "takes the name rank_00001.safetensors"),
        (lambda folder: (folder / "catalog.bin").touch(), "takes the name catalog.bin"),
        (lambda folder: (folder / "tokenizer").symlink_to(folder.parent), "tokenizer is a link"),
    ],
)
def test_extras_that_fail_or_harm_the_checkpoint_stop_the_commit(tmp_path, failure_of, extras, expected):
    def attempt(group):
        save_checkpoint(tmp_path, 100, own_row(group), {}, group, extras=extras)

    assert expected in failure_of(attempt)


def test_an_interrupted_save_removes_the_folders_that_it_made(tmp_path):
    def shards():
        yield rows(0, 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(tmp_path / "a" / "b", 1, shards(), {}, FakeProcessGroup())
    with CheckpointWriter(tmp_path / "c", 1) as writer:
        writer.write_file(0, [rows(0, 3)])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("iteration", [100, 200])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_checkpoint(tmp_path, monkeypatch, save, weight, iteration):
    root, moments = tmp_path / "run", []
    save(root, 100, shift=0)

    def copying_first(call):
        def wrapper(*arguments, **options):
            moments.append(shutil.copytree(root, tmp_path / str(len(moments))))
            return call(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in "fsync", "rename", "unlink", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(root, iteration, shift=1)

    shifts = []
    for moment in moments:
        checkpoint = Checkpoint(moment)
        checkpoint.verify()
        shifts.append(checkpoint.metadata["shift"])
        assert torch.equal(checkpoint.read("weight"), weight + shifts[-1])
        Checkpoint(moment / "iter_0000100").verify()
        save(moment, iteration, shift=2)
        assert set(os.listdir(moment)) == {"iter_0000100", f"iter_{iteration:07d}"}
        assert Checkpoint(moment).metadata == {"shift": 2}
    assert shifts == sorted(shifts) and set(shifts) == {0, 1}


def test_everything_is_synced_before_the_rename_and_the_root_after_it(tmp_path, monkeypatch, save):
    events, rename = [], os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", lambda *paths: events.append("rename") or rename(*paths))
    path = save(tmp_path)
    assert set(events[:-2]) == {item.stat().st_ino for item in (path, *path.rglob("*"))}
    assert events[-2:] == ["rename", tmp_path.stat().st_ino]


def test_permissions_follow_the_umask(tmp_path, save):
    previous = os.umask(0o027)
    try:
        path = save(tmp_path)
    finally:
        os.umask(previous)
    for item in (path, *path.rglob("*")):
        assert stat.S_IMODE(item.stat().st_mode) & 0o777 == (0o750 if item.is_dir() else 0o640)


def test_replacing_a_linked_checkpoint_spares_its_target(tmp_path, save):
    archived = save(tmp_path / "archive")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / archived.name).symlink_to(archived)
    save(tmp_path / "run", shift=1)
    assert os.listdir(tmp_path / "run") == [archived.name]
    assert Checkpoint(archived).metadata == {"shift": 0}
