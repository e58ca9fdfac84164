"""Tests of the CUDA path, on the null GPU. `make test-cuda` runs them, and `make test` does not.

The test process itself has no GPU. A test puts its work in a top-level function, and asserts on what that returns:

    def launches_of_a_step(flags):
        engine = build_engine(flags)
        batch = batch_for(engine)
        return measure(lambda: engine.train_step(batch)).counts.launches

    def test_a_step_is_few_launches():
        assert run_as(Role(rank=1, world_size=2), launches_of_a_step, FLAGS) < 100
"""

import pytest

from null_gpu import build, processes

processes.import_in_server(["pytest", "null_gpu.engine"])


@pytest.fixture(scope="session", autouse=True)
def null_gpu_is_built():
    try:
        build.environment()
    except build.NullGpuError as error:
        pytest.exit(str(error), returncode=2)
