"""Real processes that are killed, signalled, frozen or stalled."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks import faults, store_servers
from megatron_lite.checkpoint import list_checkpoints
from megatron_lite.data import IndexedDatasetWriter
from megatron_lite.errors import CheckpointError
from megatron_lite.training import train
from tests.jobs import GPT, ZERO_3, layout
from tests.processes import ROOT, read_metrics

RUN = f"{GPT} --mock-data --peak-tflops 1 --log-interval 1 --distributed-backend gloo --lr-decay-style constant"
PLANT = """
import os, signal, time
from megatron_lite.training import Engine

def step(self, batch, original=Engine.train_step):
    if self.context.rank == {rank} and self.iteration {when}:
        {action}
    return original(self, batch)

Engine.train_step = step
"""
STALL_IN_SET_UP = """
import os, time
from megatron_lite.training import launch

if os.environ["RANK"] == "1":
    launch.resolve_on_ranks = lambda *_, **__: time.sleep(1000)
"""


@pytest.fixture(scope="module")
def launcher():
    return faults.Launcher()


def start(launcher, tmp_path, flags, action="pass", when="== 2", ranks=4):
    """The ranks' processes. Rank 1 does `action` before a step."""
    script = PLANT.format(rank=1, when=when, action=action)
    words = f"{RUN} --train-iters 100000 {flags}".split()
    return launcher.start(ranks, words, tmp_path / "log", script=script)


def ends(workers, tmp_path, leave=()):
    try:
        for rank, worker in enumerate(workers):
            if rank not in leave:
                worker.join(120)
        return [worker.exitcode for worker in workers], (tmp_path / "log").read_text()
    finally:
        for worker in workers:
            worker.kill()


def test_kills_in_every_phase_of_a_save_change_no_bit(endpoint, bucket):
    assert set(faults.run(kills=len(faults.POINTS), jobs=2, seed=0, endpoint=endpoint)) > set(faults.POINTS)


def test_sigterm_to_one_rank_makes_all_save_the_same_step_and_leave(launcher, tmp_path):
    flags = f"{layout(pp=2)} --save {tmp_path}/run --async-save --save-interval 2"
    codes, log = ends(start(launcher, tmp_path, flags, "os.kill(os.getpid(), signal.SIGTERM)"), tmp_path)
    assert codes == [0] * 4, log
    assert "Stopping after iteration 3: 1 rank(s) got SIGTERM" in log
    assert sorted(os.listdir(tmp_path / "run")) == ["iter_0000002", "iter_0000003"]


@pytest.mark.parametrize(
    ("action", "report"),
    [
        ("1 / 0", r"after the all_reduce .* raised ZeroDivisionError"),
        ("time.sleep(1000)", r"has stalled after the all_reduce .*, at step"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "has died or is frozen"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "has died or is frozen"),
    ],
    ids=["raises", "stalls", "dies", "freezes"],
)
def test_a_failed_rank_ends_every_other_and_is_named(launcher, tmp_path, action, report):
    workers = start(launcher, tmp_path, f"{layout(pp=2)} --distributed-timeout-minutes 0.1", action)
    codes, log = ends(workers, tmp_path, leave=[1] if "SIGSTOP" in action else [])
    assert [code for rank, code in enumerate(codes) if rank != 1] == [1] * 3, log
    assert codes[1] != 0
    assert re.search(rf"rank 1 \(tp 0, cp 0, dp 1, pp 0\) .*{report}", log), log
    assert not re.search(r"rank [023] \(", log), log


@pytest.mark.parametrize(
    ("script", "stalled"),
    [
        (PLANT.format(rank="self.context.rank", when="== 2", action="time.sleep(1000)"), {"0", "1"}),
        (STALL_IN_SET_UP, {"1"}),
    ],
    ids=["all in training", "one in set-up"],
)
def test_stalls_outside_any_call_end_the_job_too(launcher, tmp_path, script, stalled):
    words = f"{RUN} --train-iters 9 --distributed-timeout-minutes 0.1".split()
    codes, log = ends(launcher.start(2, words, tmp_path / "log", script=script), tmp_path)
    assert codes == [1, 1], log
    assert set(re.findall(r"rank (\d) .* has stalled", log)) == stalled, log


def test_a_slow_rank_is_named(launcher, tmp_path):
    flags = "--train-iters 4 --log-interval 2 --log-straggler"
    codes, log = ends(start(launcher, tmp_path, flags, "time.sleep(0.5)", ">= 0", ranks=2), tmp_path)
    assert codes == [0, 0]
    assert "rank 1 (tp 0, cp 0, dp 1, pp 0) is slow" in log


def test_a_live_job_locks_its_folder_and_a_dead_one_does_not(launcher, tmp_path):
    folder = tmp_path / "run"
    flags = f"--save {folder} --load {folder} --save-interval 1 --keep-last 1"
    (worker,) = start(launcher, tmp_path, flags, ranks=1)
    try:
        while worker.is_alive() and not list_checkpoints(folder):
            time.sleep(0.05)
        with pytest.raises(CheckpointError, match=f"Another live job .process {worker.pid} "):
            train(f"{RUN} {flags} --train-iters 1".split())
    finally:
        worker.kill()
        worker.join()
    assert train(f"{RUN} {flags} --train-iters 1".split()).iteration == max(list_checkpoints(folder))


def losses(path):
    return {record["iteration"]: record["lm_loss"] for record in read_metrics(path)}


@pytest.fixture
def nodes():
    """For two nodes, a command's prefix, an address and an interface: in namespaces if allowed, or else loopback."""
    names = [f"megatron-lite-{os.getpid()}-{node}" for node in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
    for node, name in enumerate(names, 1):
        commands += [
            f"-n {name} addr add 192.0.2.{node}/24 dev eth0",
            *(f"-n {name} link set {n} up" for n in ("lo", "eth0")),
        ]

    def ip(command):
        return shutil.which("ip") and subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0

    if all(map(ip, commands)) and ip(f"netns exec {names[0]} true"):
        yield [(f"ip netns exec {name}", f"192.0.2.{node}", "eth0") for node, name in enumerate(names, 1)]
    else:
        yield [("", "127.0.0.1", "lo")] * 2
    for name in names:
        ip(f"netns delete {name}")


def test_an_elastic_pipeline_across_two_nodes_goes_on_alone_after_one_dies(tmp_path, nodes):
    flags = f"{RUN} --train-iters 8 --save-interval 2"
    train(f"{flags} --save {tmp_path}/alone --metrics-file {tmp_path}/expected".split())
    # The second node, which does not hold the store, loses its torchrun and its workers.
    action = "NODE and [os.kill(pid, signal.SIGKILL) for pid in VICTIMS]"
    script = PLANT.format(rank="self.context.rank", when="== 3", action=action)
    script += (
        "NODE, VICTIMS = int(os.environ['NODE']), [os.getppid()] * (os.environ['LOCAL_RANK'] == '0') + [os.getpid()]"
    )
    (tmp_path / "job.py").write_text(f"{script}\nfrom megatron_lite.cli import main\nraise SystemExit(main())")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def agent(node):
        prefix, address, interface = nodes[node]
        options = f"""--nnodes 1:2 --nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d --rdzv-id job
            --rdzv-endpoint {nodes[0][1]}:{port} --local-addr {address} {tmp_path}/job.py"""
        meeting = f"--rdzv-conf=is_host={1 - node},last_call_timeout=6,keep_alive_interval=2"
        job = f"train {flags} {layout(pp=2)} --save {tmp_path}/run --load {tmp_path}/run --metrics-file {tmp_path}/got"
        command = [*prefix.split(), sys.executable, "-m", "torch.distributed.run", meeting, *f"{options} {job}".split()]
        variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface}
        with (tmp_path / f"log{node}").open("w") as log:
            return subprocess.Popen(command, env=os.environ | variables | {"NODE": str(node)}, stdout=log, stderr=log)

    agents = [agent(0), agent(1)]
    try:
        codes = [process.wait(300) for process in agents]
    finally:
        for process in agents:
            process.terminate()
    logs = "".join((tmp_path / f"log{node}").read_text() for node in range(2))
    assert codes == [0, -signal.SIGKILL], logs
    assert set(re.findall(r"on (\d) CPU rank", logs)) == {"4", "2"}
    assert losses(tmp_path / "got") == pytest.approx(losses(tmp_path / "expected"), rel=1e-4)


# Run in the first node's namespace: it starts the store there, and uploads a dataset.
STORE = """
import sys, time
from moto.server import ThreadedMotoServer
from megatron_lite import storage
from megatron_lite.storage.client import calling

ThreadedMotoServer(sys.argv[1], 9000, verbose=False).start()
with calling(storage.locate("s3://bucket")) as client:
    client.mkdir("bucket")
storage.copy_tree(storage.locate(sys.argv[2]), storage.locate("s3://bucket/data"))
print("Serving", flush=True)
time.sleep(3600)
"""


@pytest.mark.download
def test_two_nodes_with_no_common_folder_are_killed_and_resume_from_the_store_in_another_layout(tmp_path, nodes):
    # Each node has its own process ids too, so the second job cannot look the first up, and must outwait its lease.
    alone = "unshare --mount --pid --fork --kill-child --mount-proc"
    if not nodes[0][0] or subprocess.run([*alone.split(), "true"], capture_output=True).returncode:
        pytest.skip("needs network, mount and process namespaces")
    address = nodes[0][1]
    disk = tmp_path / "disk"
    disk.mkdir()
    with IndexedDatasetWriter(tmp_path / "data" / "web", vocab_size=101) as writer:
        writer.add_document(np.random.default_rng(0).integers(101, size=50_000))
    flags = RUN.replace("--mock-data", "")
    variables = os.environ | store_servers.environment(f"http://{address}:9000")
    variables |= {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "eth0"}
    variables |= dict.fromkeys(("HOME", "TMPDIR", "MEGATRON_LITE_CACHE"), str(disk))
    log = tmp_path / "log"
    processes = []

    def spawn(node, *command):
        with log.open("a") as file:
            processes.append(
                subprocess.Popen([*nodes[node][0].split(), *command], env=variables, stdout=file, stderr=file)
            )
        return processes[-1]

    def start_nodes(ranks, port, settings):
        job = f"""{sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node {ranks} --node-rank $0
            --master-addr {address} --master-port {port} -m megatron_lite train {flags} {settings} --train-iters 9999
            --train-data-path s3://bucket/data/web --save s3://bucket/run --load s3://bucket/run --keep-last 1"""
        script = f"mount -t tmpfs none {disk} && cd {disk} && exec {' '.join(job.split())}"
        return [spawn(node, *alone.split(), "sh", "-c", script, str(node)) for node in range(2)]

    def wait_for(text):
        while text not in log.read_text():
            assert all(process.poll() is None for process in processes), log.read_text()
            time.sleep(0.1)

    try:
        spawn(0, sys.executable, "-c", STORE, address, str(tmp_path / "data"))
        wait_for("Serving")
        first = start_nodes(2, 29500, f"{layout(tp=2, pp=2)} --async-save --save-interval 2")
        wait_for("Saved s3://bucket/run/iter_0000004")
        for process in first:
            process.kill()
        second = start_nodes(1, 29501, f"{ZERO_3} --exit-interval 20")
        assert [process.wait(600) for process in second] == [0, 0], log.read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()

    before, resumed, after = log.read_text().partition("Resumed from s3://bucket/run/iter_")
    assert resumed and "on 4 CPU rank" in before and "on 2 CPU rank" in after and not list(disk.iterdir())
    got = {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", after)}
    assert min(got) == int(after[:7]) + 1 > 4
    local = f"--train-data-path {tmp_path}/data/web --train-iters {max(got)} --metrics-file {tmp_path}/expected"
    train(f"{flags} {local}".split())
    assert got == pytest.approx({step: losses(tmp_path / "expected")[step] for step in got}, rel=1e-4)
