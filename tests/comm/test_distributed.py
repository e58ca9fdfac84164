import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_lite.comm.gloo_threads import patient_threads
from tests.processes import ROOT, launch


def test_real_groups_work_through_our_interface_and_through_torchs():
    assert launch(4, "tests/comm/collectives.py").stdout.count("checked") == 4


def test_the_check_of_every_call_passes_on_gloo():
    assert launch(2, "-m benchmarks.nccl_calls").stdout.count("all are right") == 2


def test_only_one_module_communicates_through_torch_distributed():
    pattern = re.compile(r"^\s*(import|from) torch\.distributed(?!\.checkpoint)", re.MULTILINE)
    users = [path.name for path in (ROOT / "megatron_lite").rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["distributed.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="the batch policy is Linux's")
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_only_gloos_threads_yield_to_the_rank(backend):
    before = os.sched_getscheduler(0)
    with ThreadPoolExecutor(1) as pool, patient_threads(backend):
        inherited = pool.submit(os.sched_getscheduler, 0).result()
    assert inherited == (os.SCHED_BATCH if backend == "gloo" and before == os.SCHED_OTHER else before)
    assert os.sched_getscheduler(0) == before
