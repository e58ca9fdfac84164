import json
import threading
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import storage
from megatron_lite.checkpoint.lock import confirm, locked
from megatron_lite.errors import CheckpointError
from megatron_lite.storage import lease, remote
from megatron_lite.storage.lease import Lease, LeaseHeldError


@pytest.fixture
def root(bucket, monkeypatch):
    """Each lease here takes the others for jobs on other machines."""
    monkeypatch.setattr(lease, "_machine", lambda: None)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    return storage.locate(bucket) / "run"


def test_of_jobs_that_start_at_once_one_gets_in(root):
    winners = []
    refusals = []

    def start():
        try:
            winners.append(Lease(root))
        except LeaseHeldError as error:
            refusals.append(error)

    jobs = [threading.Thread(target=start) for _ in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert (len(winners), len(refusals)) == (1, 2)
    with pytest.raises(CheckpointError, match=rf"Another live job \(process \d+ on .*\) is saving to {root}"):
        locked(root).__enter__()
    winners[0].release()
    with locked(root), locked(root):
        confirm(root)
    assert storage.files(root) == {}


def test_a_stalled_job_is_replaced_and_then_may_not_commit(root, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    monkeypatch.setattr(Lease, "_keep_renewing", lambda self: None)
    with locked(root):
        successor = Lease(root)
        with pytest.raises(CheckpointError, match="has lost its lease"):
            confirm(root)
    assert successor.is_held()
    successor.release()


def test_an_old_or_garbled_lease_is_not_waited_for(root, monkeypatch, capsys):
    storage.put(root / ".lease" / "7", b"\xff{")
    modified = remote.modified
    monkeypatch.setattr(remote, "modified", lambda file: modified(file) - timedelta(minutes=file.name == "7"))
    with locked(root):
        assert list(storage.files(root)) == [".lease/8"]
    assert "Waiting" not in capsys.readouterr().err


def test_a_job_that_died_on_this_machine_is_not_waited_for(bucket, capsys):
    root = storage.locate(bucket)
    record = {"process": 2**22 + 1, "machine": lease._machine(), "token": "gone"}
    storage.put(root / ".lease" / "1", json.dumps(record).encode())
    with locked(root):
        assert list(storage.files(root)) == [".lease/2"]
    assert "Waiting" not in capsys.readouterr().err


def test_a_live_job_on_another_machine_is_not_looked_up_by_its_process_id(monkeypatch):
    record = Lease._record
    root = storage.locate("memory://two-machines")
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(lease, "_machine", lambda: "here")
    monkeypatch.setattr(Lease, "_record", lambda self: record(self).replace(b'"here"', b'"there"'))
    holder = Lease(root)
    try:
        with pytest.raises(LeaseHeldError):
            Lease(root)
    finally:
        holder.release()


def test_a_claim_whose_reply_was_lost_still_counts(relay, root):
    verdicts = iter(["lose reply"])
    relay.verdict = lambda method, path: next(verdicts, None) if method == "PUT" else None
    with locked(root):
        confirm(root)
        assert list(storage.files(root)) == [".lease/1"]


def test_a_store_that_does_not_list_what_was_written_is_an_error_and_no_hang(monkeypatch):
    looks = iter(range(200))
    monkeypatch.setattr(remote, "names", lambda folder: [] * next(looks))
    with pytest.raises(CheckpointError, match="does not list"), locked(storage.locate("memory://lagging")):
        pass


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3)
RECORDS = st.fixed_dictionaries(
    {}, optional={"process": JSON, "holder": JSON, "token": JSON, "machine": st.just("here")}
)


@settings(max_examples=25)
@given(st.binary() | (JSON | RECORDS).map(lambda value: json.dumps(value).encode()), st.text("019²x", min_size=1))
def test_no_file_among_the_leases_keeps_a_job_out_for_good(content, name):
    root = storage.locate("memory://leases")
    storage.put(root / ".lease" / name, content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "_machine", lambda: "here")
        patch.setattr(lease, "EXPIRY_SECONDS", -1)
        with locked(root):
            confirm(root)
    assert storage.files(root) == {}
