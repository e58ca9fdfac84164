import platform
import subprocess
import sys

import pytest

FAULTS_OF_A_SECOND_BLOCK = """
import resource
from megatron_lite.process import keep_large_blocks

keep_large_blocks()
b"x" * (SIZE := 64 << 20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * SIZE
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such options")
def test_a_training_process_reuses_the_pages_of_a_freed_tensor():
    assert int(subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_SECOND_BLOCK])) < 16


def test_flushing_subnormals_does_not_make_numpy_warn():
    program = """
import numpy as np
from megatron_lite.engine.hardware import tune_process

tune_process(deterministic=False)
np.finfo(np.float32), np.finfo(np.float64)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""
