"""Weights & Biases, through its real client: offline, or against a server of the test's own."""

import http.server
import json
import sys
import threading

import pytest

from megatron_lite.config import parse_job
from megatron_lite.testing import run_ranks
from megatron_lite.training import train
from megatron_lite.training.logs.weights_and_biases import identify_run
from tests.jobs import GPT
from tests.processes import read_metrics

RUN = f"{GPT} --num-layers 1 --mock-data --peak-tflops 1 --log-interval 2 --wandb-project tests --wandb-exp-name a"
BLOCK = 32768


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "client"))
    client = pytest.importorskip("wandb")
    yield client
    client.teardown()


def read_starts(folder):
    """Each start's run and rows. W&B keeps them as protocol buffers in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("**/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, pending, records = path.read_bytes(), 7, b"", []
        while at < len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending += data[at + 7 : at + 7 + size]
            if kind in (1, 4):  # A whole record, or its last part.
                records.append(Record.FromString(pending))
                pending = b""
            at += 7 + size
            if -at % BLOCK < 7:
                at += -at % BLOCK
        histories = [record.history.item for record in records if record.HasField("history")]
        rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in histories]
        yield next(record.run for record in records if record.HasField("run")), rows


def curve(rows, tag):
    return {row["iteration"]: row[tag] for row in rows if tag in row}


def test_a_resume_continues_the_run_and_a_branch_starts_its_own(wandb, tmp_path):
    def start(flags, logs, world_size=1):
        flags = f"{RUN} --load {tmp_path}/trunk --save {tmp_path}/trunk --wandb-save-dir {tmp_path}/{logs} {flags}"
        run_ranks(lambda _: train(flags), world_size)
        (found,) = read_starts(tmp_path / logs)
        return found

    first, rows = start(f"--train-iters 2 --metrics-file {tmp_path}/metrics --eval-interval 2 --eval-iters 1", "1", 2)
    assert (first.project, first.display_name) == ("tests", "a")
    assert sum(curve(rows, "lm loss").values()) / 2 == pytest.approx(read_metrics(tmp_path / "metrics")[0]["lm_loss"])
    assert curve(rows, "samples vs steps") == {1: 4, 2: 8} and list(curve(rows, "lm loss validation")) == [2]
    second, rows = start("--train-iters 4 --log-norms-interval 4", "2")
    assert second.run_id == first.run_id
    assert list(curve(rows, "lm loss")) == [3, 4] and list(curve(rows, "update_norm/embedding")) == [4]
    branches = [start(f"--train-iters {end} --save {tmp_path}/branch", str(end))[0].run_id for end in (5, 6)]
    assert branches[0] == branches[1] != first.run_id


def test_only_another_name_starts_another_run_and_one_left_out_does_not():
    def identify(flags, stored):
        return identify_run(parse_job(f"--wandb-project p {flags}".split()).job, stored)

    first = identify("--wandb-entity team --wandb-exp-name a", None)
    assert identify("", first) == first
    assert identify("--wandb-exp-name b", first)["id"] != first["id"]


def test_a_server_that_refuses_costs_a_warning_and_no_points(wandb, tmp_path, monkeypatch, capsys):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        assert train(f"{RUN} --train-iters 2 --save {tmp_path}/run").iteration == 2
        server.shutdown()
    assert "W&B did not start" in capsys.readouterr().err
    ((_, rows),) = read_starts(tmp_path / "run/wandb")
    assert list(curve(rows, "lm loss")) == [1, 2]


def test_without_the_extra_a_script_with_the_flags_still_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert train(f"{RUN} --train-iters 1").iteration == 1
    assert capsys.readouterr().err.count('pip install "megatron-lite[wandb]"') == 1
