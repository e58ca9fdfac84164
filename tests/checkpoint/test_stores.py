"""Saving, pruning and tidying where there is no rename. fsspec's store in memory is quick; S3's tests use a server."""

import itertools
import os
import secrets
import time

import pytest
import safetensors.torch
import torch

from megatron_lite import storage
from megatron_lite.checkpoint import (
    Checkpoint,
    CheckpointWriter,
    DamagedCheckpointError,
    Saver,
    Shard,
    clear_all_leftovers,
    find_checkpoint,
    list_checkpoints,
    list_incomplete,
    save_checkpoint,
)
from megatron_lite.checkpoint.folders import prune_checkpoints
from megatron_lite.checkpoint.merging import have_arrived
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.storage import remote
from megatron_lite.testing import run_ranks


@pytest.fixture
def store():
    top = storage.locate(f"memory://{secrets.token_hex(4)}")
    yield top
    storage.delete_tree(top)


def own_row(group, shift=0):
    rank = group.rank()
    return [Shard("w", (group.size(), 2), Box((rank, 0), (rank + 1, 2)), torch.full((1, 2), rank + shift))]


def before_each_change(patch, action):
    """A batch of deletions may stop anywhere, so each counts as one."""
    put, create, delete = remote.put, remote.create, remote.delete
    patch.setattr(remote, "put", lambda *args, **options: action() or put(*args, **options))
    patch.setattr(remote, "create", lambda file, **options: action() or create(file, **options))
    patch.setattr(remote, "delete", lambda urls: [action() or delete([url]) for url in urls])


def snapshots_during(monkeypatch, root, work):
    """What a kill at each moment of `work` would leave."""
    moments = []

    def snapshot():
        moments.append({name: storage.read(root / name) for name in storage.files(root)})

    with monkeypatch.context() as patch:
        before_each_change(patch, snapshot)
        work()
    snapshot()
    for files in moments:
        storage.delete_tree(root)
        for name, data in files.items():
            storage.put(root / name, data)
        yield


def assert_only_checkpoints_in(root):
    found = [Checkpoint(path) for path in list_checkpoints(root).values()]
    sizes = [size for name, size in storage.files(root).items() if not name.endswith("manifest.json")]
    assert sum(sizes) == sum(checkpoint.nbytes for checkpoint in found)
    assert top_names(root) == {checkpoint.path.name for checkpoint in found}


def top_names(root):
    return {name.partition("/")[0] for name in storage.files(root)}


def test_a_save_in_the_background_commits_while_no_rank_communicates(tmp_path):
    save_twice_and_prune(tmp_path)


def test_saving_in_the_background_and_pruning_work_on_s3(bucket):
    save_twice_and_prune(storage.locate(bucket))


def save_twice_and_prune(root):
    def run(group):
        saver = Saver(group)
        saver.save(str(root), 1, own_row(group), {})
        saver.save(
            str(root), 2, own_row(group, shift=10), {}, lambda folder: (folder / "note").write_text("tide"), True
        )
        group.barrier()  # Threaded ranks take turns, and each must have started.
        while saver.running:
            time.sleep(0.01)
        assert group.rank() or list(list_checkpoints(root)) == [1, 2]
        saver.prune(str(root), 1)
        saver.finish()

    run_ranks(run, 3)
    checkpoint = Checkpoint(str(root))
    checkpoint.verify()
    assert checkpoint.read("w")[:, 0].tolist() == [10, 11, 12]
    assert (checkpoint.local_extras() / "note").read_text() == "tide"
    assert top_names(root) == {"iter_0000002"}


@pytest.mark.parametrize("given_as", [list, iter])
def test_a_copy_of_a_stored_checkpoint_loads_from_a_folder(store, tmp_path, weight, given_as):
    with CheckpointWriter(store, 1, chunk_bytes=48) as writer:
        writer.write_file(0, given_as([Shard("w", (4, 6), Box.whole((4, 6)), weight)]))
        storage.copy_tree(writer.commit({}), tmp_path)
    Checkpoint(tmp_path).verify()
    (file,) = tmp_path.glob("data_*/rank_00000.safetensors")
    assert torch.equal(safetensors.torch.load_file(file)["w[2:4,0:6]"], weight[2:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("iteration", [100, 200])
@pytest.mark.parametrize("first", ["saved", "uploaded"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_checkpoint(store, tmp_path, monkeypatch, save, iteration, first):
    if first == "saved":
        save(store, 100)
    else:
        save(tmp_path, 100)
        storage.copy_tree(tmp_path, store)
    shifts = []
    for _ in snapshots_during(monkeypatch, store, lambda: save(store, iteration, shift=1)):
        shifts.append(Checkpoint(store).metadata["shift"])
        assert not list_incomplete(store)
        clear_all_leftovers(store)
        Checkpoint(store).verify()
        assert Checkpoint(store).read("weight")[0, 0] == shifts[-1]
        assert_only_checkpoints_in(store)
    assert shifts == sorted(shifts) and set(shifts) == {0, 1}


def test_a_kill_while_pruning_leaves_no_half_checkpoint(store, monkeypatch, save):
    save(store, 100)
    save(store, 200)
    held = set()
    for _ in snapshots_during(monkeypatch, store, lambda: prune_checkpoints(store, 1)):
        held.add(tuple(list_checkpoints(store)))
        assert not list_incomplete(store)
        clear_all_leftovers(store)
        for path in list_checkpoints(store).values():
            Checkpoint(path).verify()
        assert_only_checkpoints_in(store)
    assert held == {(100, 200), (200,)}


@pytest.mark.parametrize("arrives", [False, True])
def test_an_error_at_any_request_leaves_a_whole_checkpoint(store, monkeypatch, save, arrives):
    """A request may fail though the store has carried it out."""
    for failing in itertools.count():
        storage.delete_tree(store)
        save(store)
        count, put = itertools.count(), remote.put

        def fail_once(count=count, failing=failing):
            if next(count) == failing:
                raise storage.StoreError("the store does not answer")

        with monkeypatch.context() as patch:
            if arrives:
                patch.setattr(remote, "put", lambda *args, put=put, fail=fail_once, **kw: put(*args, **kw) or fail())
            else:
                before_each_change(patch, fail_once)
            try:
                save(store, shift=1)
                assert Checkpoint(store).metadata == {"shift": 1}
            except CheckpointError as error:
                assert "does not answer" in str(error)
        clear_all_leftovers(store)
        Checkpoint(store).verify()
        assert_only_checkpoints_in(store)
        if next(count) <= failing:
            break
    assert failing > 4


def test_a_checkpoint_that_lost_its_manifest_is_no_leftover(store, save):
    older, newer = save(store, 100), save(store, 200)
    storage.delete(newer / "manifest.json")
    clear_all_leftovers(store)
    assert list_incomplete(store) == {200: newer}
    with pytest.warns(UserWarning, match="iter_0000200"):
        assert find_checkpoint(store) == older


def test_a_save_that_another_job_cleared_away_is_not_committed(store, weight):
    shards = [Shard("w", (4, 6), Box.whole((4, 6)), weight)]
    with CheckpointWriter(store, 1) as writer:
        clear_all_leftovers(store)
        with pytest.raises(CheckpointError, match="cleared away"):
            writer.write_file(0, shards)
        assert not storage.files(store)
        with pytest.raises(CheckpointError, match="cleared away"):
            writer.commit({}, ranks=[])
    assert not storage.files(store)


def test_a_failure_on_one_rank_leaves_nothing_in_the_store(store):
    def run(group):
        with pytest.raises(CheckpointError, match=r"no chunk holds element \[3, 0\]"):
            save_checkpoint(store, 1, own_row(group) if group.rank() < 3 else [], {}, group)

    run_ranks(run, 4)
    assert not storage.files(store)


def test_a_store_that_does_not_answer_is_not_called_damage(store, monkeypatch, save):
    checkpoint = Checkpoint(save(store))

    def silence(*_):
        raise storage.StoreError("the store does not answer")

    monkeypatch.setattr(remote, "read", silence)
    for attempt in (lambda: checkpoint.read("weight"), lambda: Checkpoint(store)):
        with pytest.raises(CheckpointError, match="does not answer") as caught:
            attempt()
        assert not isinstance(caught.value, DamagedCheckpointError)


def test_a_wrong_answer_about_the_manifest_never_deletes_a_checkpoint(bucket, relay, save):
    """The "no such file" of a HEAD has no body, so a gateway's own looks just the same."""
    relay.verdict = lambda method, path: "404" if method == "HEAD" and path.endswith("manifest.json") else None
    path = save(storage.locate(bucket))
    relay.verdict = lambda method, path: None
    Checkpoint(path).verify()


def test_a_wait_for_other_ranks_never_asks_a_file_system_for_an_absent_folder(tmp_path, monkeypatch):
    """NFS would repeat its "no such folder" for up to a minute, and the commit would fail on it."""
    asked = []
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: asked.append(folder) or listdir(folder))
    receipt = tmp_path / "receipts_00001" / "00128.receipt"
    assert not have_arrived([receipt])
    assert asked == [tmp_path]
    receipt.parent.mkdir()
    receipt.touch()
    assert have_arrived([receipt])
