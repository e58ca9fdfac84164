import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import store_servers
from megatron_lite.storage.client import forget_clients

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Test tensors are tiny, and the test workers already fill the cores.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
store_servers.go_offline()
# W&B's client would otherwise report to its makers, and look for a cloud's metadata.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_X_DISABLE_{probe}": "true" for probe in ("META", "STATS", "MACHINE_INFO")})


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's."""
    os.environ["MEGATRON_LITE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def subnormal_floats_come_back():
    """A command that runs in this process flushes them to zero, which hypothesis refuses to work under."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def reference_data():
    """Files written by other programs, kept outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference files are not beside this checkout")
    return folder


@pytest.fixture(scope="session", params=["moto", pytest.param("seaweedfs", marks=pytest.mark.download)])
def endpoint(request):
    """An S3 server on loopback. `make test-outside` runs each test that uses it again, on a real one."""
    if request.param == "moto":
        server = store_servers.moto()
    elif program := shutil.which("weed"):
        server = store_servers.seaweedfs(program)
    else:
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    import botocore.session

    with server as address, pytest.MonkeyPatch.context() as patch:
        # Each test has a client of its own, which would spend 0.15 s on reading the description of S3 again.
        patch.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        yield address


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    """The URL of a new bucket, with the environment set for it."""
    for name, value in store_servers.environment(endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MEGATRON_LITE_CACHE", str(tmp_path / "cache"))
    forget_clients()
    yield store_servers.new_bucket(endpoint)
    forget_clients()


@pytest.fixture
def relay(endpoint, bucket, monkeypatch):
    """Stands between the client and `bucket`. The client does not retry, so that a failure takes no time."""
    with store_servers.Relay(endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        forget_clients()
        yield server
